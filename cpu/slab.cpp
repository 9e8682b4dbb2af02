#include "cpu/slab.h"

#include <cstring>

namespace int8::cpu {

constexpr int64_t kPrepareGrain = 16 << 10;  // input values that repay waking a thread
constexpr int64_t kStagesPerThread = 2;      // of kLanes tokens, on their way into a panel

Slab::Slab(const Context& context, const Linear& problem, const Plan& plan, Scratch& scratch)
    : context_(context),
      prologue_(problem.prologue),
      plan_(plan),
      k_(problem.weights[0].k),
      groups_(problem.weights[0].groups),
      padded_k_(round_up(k_, kRowPadding)),
      // The extra line keeps rows off the same cache sets, and is what a kernel may read past a
      // row.
      data_(scratch.arrays<char>(plan.slab_tokens,
                                 padded_k_ * (plan.form == Form::kFloat ? 4 : 1) + kRowPadding)),
      spills_(scratch.arrays<char>(
          plan.slab_tokens,
          plan.form == Form::kPacked && context.backend.spills ? data_.stride() * kSpillBytes : 0)),
      scales_(scratch.arrays<float>(1, plan.slab_tokens)[0]),
      offsets_(scratch.arrays<int32_t>(1, plan.slab_tokens * groups_)[0]),
      rows_(scratch.arrays<float>(context.pool.threads, padded_k_)),
      stages_(scratch.arrays<char>(
          plan.form == Form::kPanel ? kStagesPerThread * context.pool.threads * kLanes : 0,
          data_.stride())) {}

void Slab::prepare(int64_t first, int64_t count) {
  first_ = first;
  count_ = count;
  const bool ragged = count > kLanes && count % kLanes <= plan_.max_leftover_tokens;
  batched_ = ragged ? count - count % kLanes : count;
  const ThreadPool& pool = context_.pool;
  const int64_t workers = pool.workers_for(count * k_, kPrepareGrain);
  // Few panels would leave threads idle, so their tokens are quantised singly, and interleaved
  // after.
  const bool singly = plan_.form == Form::kPanel && batched_ <= kStagesPerThread * workers * kLanes;
  const int64_t step = singly ? 1 : plan_.prepared_together;
  for_each_task(pool, workers, ceil_div(count, step), [&](int64_t task, int64_t worker) {
    const int64_t token = task * step;
    const int64_t taken = lesser(step, count - token);
    if (plan_.form == Form::kFloat) {
      void* row = data_[token];
      context_.backend.load_row(prologue_, first + token, k_, static_cast<float*>(row));
    } else if (plan_.form == Form::kDot || token >= batched_) {
      for (int64_t i = 0; i < taken; ++i) prepare_dot(token + i, worker);
    } else if (plan_.form == Form::kPacked) {
      prepare_packed(token, taken, worker);
    } else {
      const int64_t stage = singly ? token : worker * kLanes;
      for (int64_t i = 0; i < taken; ++i) quantize(token + i, worker, stages_[stage + i]);
      if (!singly) interleave(token, stage);
    }
  });
  if (singly) {
    for_each_task(pool, workers, ceil_div(batched_, kLanes),
                  [&](int64_t task, int64_t) { interleave(task * kLanes, task * kLanes); });
  }
}

void Slab::quantize(int64_t token, int64_t worker, char* codes) const {
  const Backend& backend = context_.backend;
  backend.load_row(prologue_, first_ + token, k_, rows_[worker]);
  scales_[token] = backend.find_scale(rows_[worker], padded_k_);
  backend.encode(rows_[worker], padded_k_, scales_[token], codes);
}

void Slab::prepare_dot(int64_t token, int64_t worker) const {
  quantize(token, worker, data_[token]);
  std::memset(data_[token] + padded_k_, 0, kRowPadding);
  context_.backend.dot_offsets(data_[token], k_, groups_, offsets_ + token * groups_);
}

void Slab::interleave(int64_t token, int64_t stage) const {
  char* codes = stages_[stage];
  const int64_t stride = stages_.stride();
  const int64_t count = lesser(kLanes, batched_ - token);
  std::memset(codes + count * stride, 0, (kLanes - count) * stride);
  const int64_t lane = token % plan_.batch_tokens;
  const int64_t width = round_up(batch(token / plan_.batch_tokens).count, kLanes);
  context_.backend.interleave(codes, stride, padded_k_, width, data_[token - lane] + 4 * lane);
}

void Slab::prepare_packed(int64_t token, int64_t count, int64_t worker) const {
  for (int64_t i = 0; i < count; ++i) quantize(token + i, worker, data_[token + i]);
  context_.backend.prepare_packed(data_[token], data_.stride(), count, k_, groups_,
                                  offsets_ + token * groups_, spills_[token]);
}

}  // namespace int8::cpu
