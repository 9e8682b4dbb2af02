// A few megabytes of a product's tokens, a row for each. Every form keeps its tokens in one.
#pragma once

#include "cpu/forms/form.h"

namespace int8::cpu {

class Slab {
 public:
  // Each token has `spill_bytes` beside its row.
  Slab(const Call& call, int64_t value_bytes, int64_t spill_bytes);

  // From now on it holds tokens [first, first + count) of the call.
  void take(int64_t first, int64_t count) {
    first_ = first;
    count_ = count;
  }
  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t batches() const { return ceil_div(count_, call_.plan.batch_tokens); }
  [[nodiscard]] int64_t workers() const;

  // Calls body(token, count, worker) for each run of up to `step` tokens.
  template <class F>
  void for_each_run(int64_t step, const F& body) const {
    for_each_task(call_.context.pool, workers(), ceil_div(count_, step),
                  [&](int64_t task, int64_t worker) {
                    body(task * step, lesser(step, count_ - task * step), worker);
                  });
  }

  // The token after its prologue, as zero-padded floats.
  void load(int64_t token, float* values) const;
  // The same as codes. The slab keeps their scale.
  void quantize(int64_t token, int64_t worker, char* codes) const;
  // Fills the token's own row, offsets and spills, as these kernels read them.
  void prepare_dot(const DotKernels& kernels, int64_t token, int64_t worker) const;

  [[nodiscard]] char* row(int64_t token) const { return rows_[token]; }
  [[nodiscard]] int64_t row_bytes() const { return rows_.stride(); }
  [[nodiscard]] char* spills(int64_t token) const {
    return spills_.stride() > 0 ? spills_[token] : nullptr;
  }
  [[nodiscard]] int32_t* offsets(int64_t token) const {
    return offsets_ + token * call_.shape.groups;
  }
  // Up to `most` tokens from this one.
  [[nodiscard]] Tokens tokens(int64_t token, int64_t most) const {
    return {row(token),     row_bytes(),     scales_ + token,
            offsets(token), first_ + token,  lesser(most, count_ - token),
            spills(token),  spills_.stride()};
  }
  [[nodiscard]] Tokens batch(int64_t index) const {
    return tokens(index * call_.plan.batch_tokens, call_.plan.batch_tokens);
  }

 private:
  const Call& call_;
  int64_t padded_k_;
  Arrays<char> rows_;
  Arrays<char> spills_;
  float* scales_;
  int32_t* offsets_;
  Arrays<float> buffers_;  // for each worker
  int64_t first_ = 0;
  int64_t count_ = 0;
};

}  // namespace int8::cpu
