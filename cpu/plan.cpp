#include "cpu/plan.h"

#include <algorithm>

#include "cpu/threads.h"

namespace int8::cpu {
namespace {

// Tuned on Zen 5 with benchmarks/linear.py.
constexpr int64_t kSlabBytes = 2 << 20;          // prepared tokens stay in the last-level cache
constexpr int64_t kPackedSlabBytes = 8 << 20;    // larger, since each slab packs the weights again
constexpr int64_t kDotTaskBytes = 128 << 10;     // a few microseconds of reading
constexpr int64_t kDotCodeBytes = 64 << 10;      // stay mostly in L1
constexpr int64_t kShortRow = 2560;              // lets more leftover tokens stay in L1
constexpr int64_t kPanelTaskRows = 128;          // repays bringing a panel into L2
constexpr int64_t kPackedTaskBytes = 256 << 10;  // stay in L2 beside the next task's
constexpr int64_t kPackedBatchTiles = 16;
constexpr int64_t kPackedBatchBytes = 384 << 10;  // stay in L2 beside the weights
constexpr int64_t kLongRow = 3072;  // the longer rows are, the less a panel's transposition costs
constexpr int64_t kWorkerBytes = 48 << 10;  // of weights at M = 1: repays waking a thread
constexpr int64_t kTasksPerWorker = 8;      // so that the last task is a small part of the whole

bool packing_pays(const Backend& backend, const Shape& shape, int64_t workers) {
  if (backend.packed_tokens == 0 || backend.max_panel_tokens == 0) return backend.packed_tokens > 0;
  const int64_t strips = ceil_div(shape.n, backend.packed_rows);
  const int64_t tokens =
      std::min({shape.m, shape.m * strips / workers, kPackedSlabBytes / greater(shape.k, 1)});
  const bool strips_are_full = strips * backend.packed_rows - shape.n < kBlockRows + shape.n / 32;
  return strips_are_full && tokens >= backend.min_packed_tokens &&
         (shape.groups > 1 || tokens * kLongRow >= backend.min_packed_tokens * shape.k);
}

Form choose_form(const Backend& backend, const Shape& shape, int64_t workers) {
  if (shape.weight_dtype != DType::kInt8) return Form::kFloat;
  // The dot form gives way sooner if it must sum its lanes for each group, or if its codes overflow
  // L1.
  const bool is_wide = shape.groups > 1 || shape.m * shape.k > kDotCodeBytes;
  if (shape.m <= (is_wide ? backend.max_wide_dot_tokens : backend.max_dot_tokens))
    return Form::kDot;
  return packing_pays(backend, shape, workers) ? Form::kPacked : Form::kPanel;
}

}  // namespace

Plan plan_linear(const Backend& backend, const Shape& shape, int64_t threads) {
  Plan plan;
  const int64_t k = round_up(greater(shape.k, 1), kRowPadding);
  const int64_t row_bytes = k * element_bytes(shape.weight_dtype);
  // Four more tokens cost about as much as reading the weights from cache does.
  const int64_t work = shape.n * row_bytes * lesser(1 + shape.m / 4, 1024);
  plan.workers = ThreadPool{threads}.workers_for(work, kWorkerBytes);
  plan.form = choose_form(backend, shape, plan.workers);

  int64_t most_tokens = kLanes;
  int64_t most_rows = greater(kBlockRows, kDotTaskBytes / kStripes / row_bytes);
  int64_t row_step = kBlockRows;
  int64_t slab_tokens = kSlabBytes / (plan.form == Form::kFloat ? 4 * k : k);
  int64_t workspace_row_bytes = 0;
  if (plan.form == Form::kPanel) {
    plan.prepared_together = kLanes;
    plan.max_leftover_tokens = backend.max_leftover_tokens;
    if (k <= kShortRow) plan.max_leftover_tokens += backend.max_leftover_tokens / 3;
    if (shape.groups > 1) plan.max_leftover_tokens /= 3;
    most_tokens = backend.max_panel_tokens;
    most_rows = kPanelTaskRows;
    row_step = backend.panel_rows;
    workspace_row_bytes = 4 * shape.groups;
  } else if (plan.form == Form::kPacked) {
    plan.prepared_together = backend.packed_tokens;
    most_tokens = lesser(kPackedBatchTiles * backend.packed_tokens, kPackedBatchBytes / k);
    most_rows = kPackedTaskBytes / k;
    row_step = backend.packed_rows;
    slab_tokens = kPackedSlabBytes / k;
    workspace_row_bytes = packed_row_bytes(shape.k, shape.groups);
  }
  plan.batch_tokens = even_part(shape.m, most_tokens, plan.prepared_together);
  plan.slab_tokens = even_part(shape.m, greater(slab_tokens, 256), plan.batch_tokens);

  const int64_t batches = plan.slab_tokens / plan.batch_tokens;
  const int64_t wanted = plan.workers == 1 ? 1 : plan.workers * kTasksPerWorker;
  const int64_t n = plan.stripe_rows(shape.n);
  const int64_t rows = lesser(most_rows, ceil_div(n, ceil_div(wanted, batches)));
  // The dot form takes part of a block where whole ones would leave threads idle.
  plan.task_rows = even_part(n, rows, plan.is_striped() && rows < kBlockRows ? 1 : row_step);
  plan.workspace_bytes = plan.task_rows * workspace_row_bytes;
  return plan;
}

}  // namespace int8::cpu
