#include "cpu/plan.h"

#include <algorithm>

#include "cpu/threads.h"

namespace int8::cpu {
namespace {

// Tuned on Zen 5 with benchmarks/linear.py.
constexpr int64_t kSlabBytes = 2 << 20;       // prepared tokens stay in the last-level cache
constexpr int64_t kDotTaskBytes = 128 << 10;  // a few microseconds of reading
constexpr int64_t kDotCodeBytes = 40 << 10;   // stay in L1 beside the weights
constexpr int64_t kPanelTaskRows = 128;       // repays bringing a panel into L2
constexpr int64_t kWorkerBytes = 48 << 10;    // of weights at M = 1: repays waking a thread
constexpr int64_t kTasksPerWorker = 8;        // so that the last task is a small part of the whole

Form choose_form(const Backend& backend, const Shape& shape) {
  if (shape.weight_dtype != DType::kInt8) return Form::kFloat;
  // The dot form gives way sooner if it must sum its lanes for each group, or if its codes overflow
  // L1.
  const bool burdened = shape.groups > 1 || shape.m * shape.k > kDotCodeBytes;
  return shape.m <= (burdened ? backend.max_burdened_dot_tokens : backend.max_dot_tokens)
             ? Form::kDot
             : Form::kPanel;
}

// The size of the fewest equal parts, each a multiple of `step`, that stay within about `most`.
int64_t even_part(int64_t total, int64_t most, int64_t step) {
  return round_up(ceil_div(total, ceil_div(total, greater(most, step))), step);
}

}  // namespace

Plan plan_linear(const Backend& backend, const Shape& shape, int64_t threads) {
  Plan plan;
  plan.form = choose_form(backend, shape);
  const int64_t k = round_up(greater(shape.k, 1), kRowPadding);
  const int64_t row_bytes = k * element_bytes(shape.weight_dtype);
  // Four more tokens cost about as much as reading the weights from cache does.
  const int64_t work = shape.n * row_bytes * lesser(1 + shape.m / 4, 1024);
  plan.workers = ThreadPool{threads}.workers_for(work, kWorkerBytes);

  const bool panels = plan.form == Form::kPanel;
  plan.batch_tokens =
      panels ? even_part(shape.m, backend.max_panel_tokens, kLanes) : even_part(shape.m, kLanes, 1);
  const int64_t token_bytes = plan.form == Form::kFloat ? 4 * k : k;
  plan.slab_tokens = even_part(shape.m, greater(kSlabBytes / token_bytes, 256), plan.batch_tokens);

  const int64_t batches = plan.slab_tokens / plan.batch_tokens;
  const int64_t wanted = plan.workers == 1 ? 1 : plan.workers * kTasksPerWorker;
  const int64_t n = plan.stripe_rows(shape.n);
  const int64_t dot_rows = greater(kBlockRows, kDotTaskBytes / kStripes / row_bytes);
  const int64_t rows =
      lesser(panels ? kPanelTaskRows : dot_rows, ceil_div(n, ceil_div(wanted, batches)));
  // The dot form takes part of a block where whole ones would leave threads idle.
  plan.task_rows = even_part(n, rows, panels || rows >= kBlockRows ? kBlockRows : 1);
  plan.task_batches = std::clamp<int64_t>(batches * plan.row_tasks(shape.n) / wanted, 1, batches);
  return plan;
}

}  // namespace int8::cpu
