#include "cpu/plan.h"

#include <algorithm>
#include <array>

#include "cpu/forms/form.h"

namespace int8::cpu {
namespace {

// Tuned on Zen 5 with benchmarks/linear.py.
constexpr int64_t kWorkerBytes = 48 << 10;  // of weights at M = 1: repays waking a thread
constexpr int64_t kTasksPerWorker = 8;      // so that the last task is a small part of the whole

// The first that suits a product takes it.
constexpr std::array kForms = {&kFloatForm, &kLowBitForm, &kDotForm, &kPackedForm, &kPanelForm};

}  // namespace

Plan plan_linear(const Backend& backend, const Shape& shape, int64_t threads) {
  Plan plan;
  // Four more tokens cost about as much as reading the weights from cache does.
  const int64_t work =
      shape.n * greater(shape.padded_k(), shape.row_bytes) * lesser(1 + shape.m / 4, 1024);
  plan.workers = ThreadPool{threads}.workers_for(work, kWorkerBytes);
  plan.form = *std::find_if(kForms.begin(), kForms.end(), [&](const FormType* form) {
    return form->suits(backend, shape, plan.workers);
  });

  const Tiling tiling = plan.form->tiling(backend, shape);
  plan.stripes = tiling.stripes;
  plan.batch_tokens = even_part(shape.m, tiling.batch_tokens, tiling.token_step);
  plan.slab_tokens = even_part(shape.m, greater(tiling.slab_tokens, 256), plan.batch_tokens);

  const int64_t batches = plan.slab_tokens / plan.batch_tokens;
  const int64_t wanted = plan.workers == 1 ? 1 : plan.workers * kTasksPerWorker;
  const int64_t n = plan.stripe_rows(shape.n);
  const int64_t rows = lesser(tiling.task_rows, ceil_div(n, ceil_div(wanted, batches)));
  // Stripes take part of a block where whole ones would leave threads idle.
  plan.task_rows = even_part(n, rows, plan.stripes > 1 && rows < kBlockRows ? 1 : tiling.row_step);
  return plan;
}

}  // namespace int8::cpu
