// The one driver of every linear layer: it prepares the tokens, then hands out the tasks.
#include <cstring>

#include "cpu/operators.h"
#include "cpu/plan.h"
#include "cpu/scratch.h"

namespace int8::cpu {
namespace {

constexpr int64_t kPrepareGrain = 16 << 10;  // input values that repay waking a thread

// A slab of tokens, in the layout that the plan's form reads.
class Slab {
 public:
  Slab(const Context& context, const Linear& problem, const Plan& plan, Scratch& scratch)
      : context_(context),
        prologue_(problem.prologue),
        plan_(plan),
        k_(problem.weights[0].k),
        groups_(problem.weights[0].groups),
        padded_k_(round_up(k_, kRowPadding)),
        // The extra line keeps rows off the same cache sets, and is what dot() may read past a row.
        data_(scratch.arrays<char>(plan.slab_tokens,
                                   padded_k_ * (plan.form == Form::kFloat ? 4 : 1) + kRowPadding)),
        scales_(scratch.arrays<float>(1, plan.slab_tokens)[0]),
        offsets_(scratch.arrays<int32_t>(
            1, plan.form == Form::kDot ? plan.slab_tokens * groups_ : 0)[0]),
        rows_(scratch.arrays<float>(context.pool.threads, padded_k_)),
        codes_(scratch.arrays<char>(context.pool.threads,
                                    plan.form == Form::kPanel ? kLanes * padded_k_ : 0)) {}

  void prepare(int64_t first, int64_t count) {
    first_ = first;
    count_ = count;
    const int64_t workers = context_.pool.workers_for(count * k_, kPrepareGrain);
    const int64_t step = plan_.form == Form::kPanel ? kLanes : 1;
    for_each_task(context_.pool, workers, ceil_div(count, step), [&](int64_t task, int64_t worker) {
      switch (plan_.form) {
        case Form::kFloat: return prepare_floats(task);
        case Form::kDot: return prepare_codes(task, worker);
        case Form::kPanel: return prepare_lanes(task * kLanes, worker);
      }
    });
  }

  [[nodiscard]] int64_t batches() const { return ceil_div(count_, plan_.batch_tokens); }

  [[nodiscard]] Tokens batch(int64_t index) const {
    const int64_t token = index * plan_.batch_tokens;
    const int32_t* offsets = plan_.form == Form::kDot ? offsets_ + token * groups_ : nullptr;
    return {data_[token], data_.stride(), scales_ + token,
            offsets,      first_ + token, lesser(plan_.batch_tokens, count_ - token)};
  }

 private:
  void prepare_floats(int64_t token) const {
    void* row = data_[token];
    context_.backend.load_row(prologue_, first_ + token, k_, static_cast<float*>(row));
  }

  void quantize(int64_t token, int64_t worker, char* codes) const {
    const Backend& backend = context_.backend;
    backend.load_row(prologue_, first_ + token, k_, rows_[worker]);
    scales_[token] = backend.find_scale(rows_[worker], padded_k_);
    backend.encode(rows_[worker], padded_k_, scales_[token], codes);
  }

  void prepare_codes(int64_t token, int64_t worker) const {
    quantize(token, worker, data_[token]);
    std::memset(data_[token] + padded_k_, 0, kRowPadding);
    context_.backend.dot_offsets(data_[token], k_, groups_, offsets_ + token * groups_);
  }

  void prepare_lanes(int64_t token, int64_t worker) const {
    char* codes = codes_[worker];
    const int64_t filled = lesser(kLanes, count_ - token);
    for (int64_t i = 0; i < filled; ++i) quantize(token + i, worker, codes + i * padded_k_);
    std::memset(codes + filled * padded_k_, 0, (kLanes - filled) * padded_k_);
    const int64_t lane = token % plan_.batch_tokens;
    const int64_t width = round_up(batch(token / plan_.batch_tokens).count, kLanes);
    context_.backend.interleave(codes, padded_k_, width, data_[token - lane] + 4 * lane);
  }

  const Context& context_;
  const Prologue& prologue_;
  const Plan& plan_;
  int64_t k_;
  int64_t groups_;
  int64_t padded_k_;
  Arrays<char> data_;
  float* scales_;
  int32_t* offsets_;
  Arrays<float> rows_;  // for each worker
  Arrays<char> codes_;  // for each worker
  int64_t first_ = 0;
  int64_t count_ = 0;
};

// Each weight is cut into runs of rows; this finds run number `index` among them all.
WeightRows find_rows(const std::vector<Weight>& weights, const Plan& plan, int64_t index) {
  const Weight* weight = weights.data();
  int64_t column = 0;
  for (; index >= plan.row_tasks(weight->n); ++weight) {
    index -= plan.row_tasks(weight->n);
    column += weight->n;
  }
  const int64_t begin = index * plan.task_rows;
  return {weight, begin, lesser(plan.stripe_rows(weight->n), begin + plan.task_rows), column};
}

}  // namespace

void linear(const Context& context, const Linear& problem) {
  const Backend& backend = context.backend;
  const Weight& any = problem.weights[0];
  Shape shape = {problem.m, 0, any.k, any.groups, any.values.dtype};
  for (const Weight& weight : problem.weights) shape.n += weight.n;
  if (shape.m == 0 || shape.n == 0) return;

  const Plan plan = plan_linear(backend, shape, context.pool.threads);
  int64_t row_tasks = 0;
  for (const Weight& weight : problem.weights) row_tasks += plan.row_tasks(weight.n);
  Scratch scratch;
  Slab slab(context, problem, plan, scratch);
  const Arrays<int32_t> offsets = scratch.arrays<int32_t>(
      plan.workers, plan.form == Form::kPanel ? plan.task_rows * shape.groups : 0);

  for (int64_t first = 0; first < shape.m; first += plan.slab_tokens) {
    slab.prepare(first, lesser(plan.slab_tokens, shape.m - first));
    const int64_t token_tasks = ceil_div(slab.batches(), plan.task_batches);
    const auto multiply = [&](int64_t task, int64_t worker) {
      const WeightRows rows = find_rows(problem.weights, plan, task / token_tasks);
      const int64_t begin = task % token_tasks * plan.task_batches;
      for (int64_t i = begin; i < lesser(begin + plan.task_batches, slab.batches()); ++i) {
        if (plan.form == Form::kPanel) {
          backend.panel(rows, slab.batch(i), problem.epilogue, offsets[worker], i > begin);
        } else {
          (plan.form == Form::kDot ? backend.dot : backend.float_dot)(rows, slab.batch(i),
                                                                      problem.epilogue);
        }
      }
    };
    for_each_task(context.pool, plan.workers, row_tasks * token_tasks, multiply);
  }
}

}  // namespace int8::cpu
