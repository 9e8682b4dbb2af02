#include "cpu/forms/slab.h"

#include <cstring>

namespace int8::cpu {

constexpr int64_t kPrepareGrain = 16 << 10;  // input values that repay waking a thread

Slab::Slab(const Call& call, int64_t value_bytes, int64_t spill_bytes)
    : call_(call),
      padded_k_(round_up(call.shape.k, kRowPadding)),
      // The extra line keeps rows off the same cache sets, and a kernel may read it.
      rows_(
          call.scratch.arrays<char>(call.plan.slab_tokens, padded_k_ * value_bytes + kRowPadding)),
      spills_(call.scratch.arrays<char>(call.plan.slab_tokens, spill_bytes)),
      scales_(call.scratch.arrays<float>(1, call.plan.slab_tokens)[0]),
      offsets_(call.scratch.arrays<int32_t>(1, call.plan.slab_tokens * call.shape.groups)[0]),
      buffers_(call.scratch.arrays<float>(call.context.pool.threads, padded_k_)) {}

int64_t Slab::workers() const {
  return call_.context.pool.workers_for(count_ * call_.shape.k, kPrepareGrain);
}

void Slab::load(int64_t token, float* values) const {
  call_.context.backend.load_row(call_.problem.prologue, first_ + token, call_.shape.k, values);
}

void Slab::quantize(int64_t token, int64_t worker, char* codes) const {
  const Backend& backend = call_.context.backend;
  load(token, buffers_[worker]);
  scales_[token] = backend.find_scale(buffers_[worker], padded_k_);
  backend.encode(buffers_[worker], padded_k_, scales_[token], codes);
}

void Slab::prepare_dot(const DotKernels& kernels, int64_t token, int64_t worker) const {
  quantize(token, worker, row(token));
  std::memset(row(token) + padded_k_, 0, kRowPadding);
  kernels.prepare(row(token), call_.shape.k, call_.shape.groups, offsets(token), spills(token));
}

}  // namespace int8::cpu
