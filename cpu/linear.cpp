// The one driver of every linear layer: it prepares the tokens, then hands out the tasks.
#include <utility>

#include "cpu/weight_loader.h"

namespace int8::cpu {
namespace {

// Each weight is cut into runs of rows; this finds run number `index` among them all.
WeightRows find_rows(const std::vector<Weight>& weights, const Plan& plan, int64_t index) {
  const Weight* weight = weights.data();
  int64_t column = 0;
  for (; index >= plan.row_tasks(weight->n); ++weight) {
    index -= plan.row_tasks(weight->n);
    column += weight->n;
  }
  const int64_t begin = index * plan.task_rows;
  const int64_t stripe = plan.stripe_rows(weight->n);
  return {weight, begin, lesser(stripe, begin + plan.task_rows), column, stripe};
}

}  // namespace

void linear(const Context& context, const Linear& problem) {
  const Weight& any = problem.weights[0];
  Shape shape = {problem.m,  0,          any.k,
                 any.groups, any.format, stored_bytes(any.format, any.values.dtype, any.k)};
  for (const Weight& weight : problem.weights) shape.n += weight.n;
  if (shape.m == 0 || shape.n == 0) return;

  const Plan plan = plan_linear(context.backend, shape, context.pool.threads);
  int64_t runs = 0;
  for (const Weight& weight : problem.weights) runs += plan.row_tasks(weight.n);
  Scratch scratch;
  const Call call = {context, problem, shape, plan, scratch};
  const std::unique_ptr<Form> form = plan.form->make(call);
  const WeightLoader loader(call);
  const Arrays<int64_t> last_runs = scratch.arrays<int64_t>(plan.workers, 1);
  for (int64_t worker = 0; worker < plan.workers; ++worker) *last_runs[worker] = -1;

  for (int64_t first = 0; first < shape.m; first += plan.slab_tokens) {
    const int64_t batches = form->prepare(first, lesser(plan.slab_tokens, shape.m - first));
    for_each_task(context.pool, plan.workers, runs * batches, [&](int64_t index, int64_t worker) {
      const int64_t run = index / batches;
      Task task = {find_rows(problem.weights, plan, run), index % batches, worker,
                   std::exchange(*last_runs[worker], run) == run};
      Weight unpacked;
      task.rows = loader.load(task, unpacked);
      form->multiply(task);
    });
  }
}

}  // namespace int8::cpu
