// The dot form (GEMV), for small M and for all float weights: vectors run along K, over a few
// weight rows and tokens at a time.
#include "cpu/forms/slab.h"

namespace int8::cpu {
namespace {

// Tuned on Zen 5 with benchmarks/linear.py.
constexpr int64_t kTaskBytes = 128 << 10;  // a few microseconds of reading
constexpr int64_t kCodeBytes = 64 << 10;   // stay mostly in L1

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

  explicit FloatDot(const Call& call) : call_(call), slab_(call, sizeof(float)) {}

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

class Dot final : public Form {
 public:
  // It gives way sooner if it must sum its lanes for each group, or if its codes overflow L1.
  static bool suits(const Backend& backend, const Shape& shape, int64_t /*workers*/) {
    const bool is_wide = shape.groups > 1 || shape.m * shape.k > kCodeBytes;
    return shape.m <= (is_wide ? backend.dot.max_wide_tokens : backend.dot.max_tokens);
  }
  static Tiling tiling(const Backend& /*backend*/, const Shape& shape) {
    return in_stripes(shape, 1);
  }

  explicit Dot(const Call& call) : call_(call), slab_(call) {}

  int64_t prepare(int64_t first, int64_t count) override {
    slab_.take(first, count);
    slab_.for_each_run(
        1, [&](int64_t token, int64_t, int64_t worker) { slab_.prepare_dot(token, worker); });
    return slab_.batches();
  }

  void multiply(const Task& task) const override {
    call_.context.backend.dot.multiply(task.rows, slab_.batch(task.batch), call_.problem.epilogue);
  }

 private:
  const Call& call_;
  Slab slab_;
};

}  // namespace

constexpr FormType kFloatForm = form_type<FloatDot>("float");
constexpr FormType kDotForm = form_type<Dot>("dot");

}  // namespace int8::cpu
