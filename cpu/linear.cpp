// The one driver of every linear layer: it prepares the tokens, then hands out the tasks.
#include "cpu/operators.h"
#include "cpu/slab.h"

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

// A panel's rows, as the dot form takes them.
WeightRows as_stripes(WeightRows rows) {
  rows.stripe = ceil_div(rows.end - rows.begin, kStripes);
  rows.end = rows.begin + rows.stripe;
  return rows;
}

}  // namespace

void linear(const Context& context, const Linear& problem) {
  const Backend& backend = context.backend;
  const Epilogue& epilogue = problem.epilogue;
  const Weight& any = problem.weights[0];
  Shape shape = {problem.m, 0, any.k, any.groups, any.values.dtype};
  for (const Weight& weight : problem.weights) shape.n += weight.n;
  if (shape.m == 0 || shape.n == 0) return;

  const Plan plan = plan_linear(backend, shape, context.pool.threads);
  int64_t row_tasks = 0;
  for (const Weight& weight : problem.weights) row_tasks += plan.row_tasks(weight.n);
  Scratch scratch;
  Slab slab(context, problem, plan, scratch);
  const Arrays<char> workspaces = scratch.arrays<char>(plan.workers, plan.workspace_bytes);
  // The run of rows that each workspace was last filled for.
  const Arrays<int64_t> filled = scratch.arrays<int64_t>(plan.workers, 1);
  for (int64_t worker = 0; worker < plan.workers; ++worker) *filled[worker] = -1;

  for (int64_t first = 0; first < shape.m; first += plan.slab_tokens) {
    slab.prepare(first, lesser(plan.slab_tokens, shape.m - first));
    const int64_t batches = slab.batches();
    const auto multiply = [&](int64_t task, int64_t worker) {
      const int64_t run = task / batches;
      const WeightRows rows = find_rows(problem.weights, plan, run);
      const Tokens tokens = slab.batch(task % batches);
      const bool is_filled = *filled[worker] == run;
      *filled[worker] = run;
      switch (plan.form) {
        case Form::kFloat: return backend.float_dot(rows, tokens, epilogue);
        case Form::kDot: return backend.dot(rows, tokens, epilogue);
        case Form::kPacked:
          return backend.packed(rows, tokens, epilogue, workspaces[worker], is_filled);
        case Form::kPanel: backend.panel(rows, tokens, epilogue, workspaces[worker], is_filled);
      }
      if (task % batches == batches - 1 && slab.leftovers().count > 0) {
        backend.dot(as_stripes(rows), slab.leftovers(), epilogue);
      }
    };
    for_each_task(context.pool, plan.workers, row_tasks * batches, multiply);
  }
}

}  // namespace int8::cpu
