// Some of a product's tokens, quantised, in the layout that the plan's form reads.
#pragma once

#include "cpu/operators.h"
#include "cpu/plan.h"
#include "cpu/scratch.h"

namespace int8::cpu {

class Slab {
 public:
  Slab(const Context& context, const Linear& problem, const Plan& plan, Scratch& scratch);

  // Takes tokens [first, first + count) of the call.
  void prepare(int64_t first, int64_t count);

  [[nodiscard]] int64_t batches() const { return ceil_div(batched_, plan_.batch_tokens); }
  [[nodiscard]] Tokens batch(int64_t index) const {
    const int64_t token = index * plan_.batch_tokens;
    return tokens(token, lesser(plan_.batch_tokens, batched_ - token));
  }
  // The last few tokens, in the dot form, if they would leave most of a panel's vector empty.
  [[nodiscard]] Tokens leftovers() const { return tokens(batched_, count_ - batched_); }

 private:
  [[nodiscard]] Tokens tokens(int64_t token, int64_t count) const {
    return {
        data_[token],   data_.stride(), scales_ + token, offsets_ + token * groups_, spills_[token],
        first_ + token, count};
  }
  void quantize(int64_t token, int64_t worker, char* codes) const;
  void prepare_dot(int64_t token, int64_t worker) const;
  void interleave(int64_t token, int64_t stage) const;
  void prepare_packed(int64_t token, int64_t count, int64_t worker) const;

  const Context& context_;
  const Prologue& prologue_;
  const Plan& plan_;
  int64_t k_;
  int64_t groups_;
  int64_t padded_k_;
  Arrays<char> data_;
  Arrays<char> spills_;
  float* scales_;
  int32_t* offsets_;
  Arrays<float> rows_;  // for each worker
  Arrays<char> stages_;
  int64_t first_ = 0;
  int64_t count_ = 0;
  int64_t batched_ = 0;
};

}  // namespace int8::cpu
