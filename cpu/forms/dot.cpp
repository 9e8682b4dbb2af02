// The dot form (GEMV), for small M and for all float weights: vectors run along K, over a few
// weight rows and tokens at a time.
#include <utility>

#include "core/low_bits.h"
#include "cpu/forms/slab.h"

namespace int8::cpu {
namespace {

// Tuned on Zen 5 with benchmarks/linear.py.
constexpr int64_t kTaskBytes = 128 << 10;  // a few microseconds of reading
constexpr int64_t kCodeBytes = 64 << 10;   // stay mostly in L1

// On Zen 3, spilling pays only where the product is not bound by memory, and its rows are long.
int64_t spill_bytes(const Shape& shape) {
  const bool pays = shape.m >= 4 && shape.k >= 2048 && shape.groups == 1;
  return pays ? 4 * (1 + max_dot_spills(shape.k)) : 0;
}

Tiling in_stripes(const Shape& shape, int64_t value_bytes) {
  const int64_t rows = kTaskBytes / kStripes / greater(shape.row_bytes, kRowPadding);
  return {kSlabBytes / (value_bytes * shape.padded_k()),
          kLanes,
          1,
          greater(kBlockRows, rows),
          kBlockRows,
          kStripes};
}

class FloatDot final : public Form {
 public:
  static bool suits(const Backend& /*backend*/, const Shape& shape, int64_t /*workers*/) {
    return shape.format == Format::kFloat;
  }
  static Tiling tiling(const Backend& /*backend*/, const Shape& shape) {
    return in_stripes(shape, sizeof(float));
  }

  explicit FloatDot(const Call& call) : call_(call), slab_(call, sizeof(float), 0) {}

  int64_t prepare(int64_t first, int64_t count) override {
    slab_.take(first, count);
    slab_.for_each_run(1, [&](int64_t token, int64_t, int64_t) {
      void* row = slab_.row(token);
      slab_.load(token, static_cast<float*>(row));
    });
    return slab_.batches();
  }

  void multiply(const Task& task) const override {
    call_.context.backend.float_dot(task.rows, slab_.batch(task.batch), call_.problem.epilogue);
  }

 private:
  const Call& call_;
  Slab slab_;
};

// On INT8 codes, or with OnLowBits on low-bit codes as they are stored.
template <bool OnLowBits>
class Dot final : public Form {
 public:
  // It gives way sooner if it must sum its lanes for each group, or if its codes overflow L1.
  static bool suits(const Backend& backend, const Shape& shape, int64_t /*workers*/) {
    const bool is_wide = shape.groups > 1 || shape.m * shape.k > kCodeBytes;
    return (!OnLowBits || is_low_bit(shape.format)) &&
           shape.m <= (is_wide ? kernels(backend).max_wide_tokens : kernels(backend).max_tokens);
  }
  static Tiling tiling(const Backend& /*backend*/, const Shape& shape) {
    Tiling tiling = in_stripes(shape, 1);
    // Weights are unpacked in consecutive rows.
    if (!OnLowBits && is_low_bit(shape.format))
      tiling.task_rows *= std::exchange(tiling.stripes, 1);
    return tiling;
  }

  explicit Dot(const Call& call)
      : call_(call),
        kernels_(kernels(call.context.backend)),
        slab_(call, 1, spill_bytes(call.shape)) {}

  int64_t prepare(int64_t first, int64_t count) override {
    slab_.take(first, count);
    slab_.for_each_run(1, [&](int64_t token, int64_t, int64_t worker) {
      slab_.prepare_dot(kernels_, token, worker);
    });
    return slab_.batches();
  }

  void multiply(const Task& task) const override {
    const WeightRows rows = call_.plan.stripes == 1 ? as_stripes(task.rows) : task.rows;
    kernels_.multiply(rows, slab_.batch(task.batch), call_.problem.epilogue);
  }

 private:
  static const DotKernels& kernels(const Backend& backend) {
    return OnLowBits ? backend.low_bits.dot : backend.dot;
  }

  const Call& call_;
  const DotKernels& kernels_;
  Slab slab_;
};

}  // namespace

constexpr FormType kFloatForm = form_type<FloatDot>("float");
constexpr FormType kLowBitForm = form_type<Dot<true>>("low-bit dot");
constexpr FormType kDotForm = form_type<Dot<false>>("dot");

}  // namespace int8::cpu
