// The packed form, where M repays transposing a task's weights: vectors run across weight rows.
#include <algorithm>

#include "cpu/forms/slab.h"

namespace int8::cpu {
namespace {

// Tuned on Zen 5 with benchmarks/linear.py.
constexpr int64_t kPackedSlabBytes = 8 << 20;  // large, since each slab packs the weights again
constexpr int64_t kTaskBytes = 256 << 10;      // stay in L2 beside the next task's
constexpr int64_t kBatchTiles = 16;
constexpr int64_t kBatchBytes = 384 << 10;  // stay in L2 beside the weights
constexpr int64_t kLongRow = 3072;  // the longer rows are, the less a panel's transposition costs

class Packed final : public Form {
 public:
  static bool suits(const Backend& backend, const Shape& shape, int64_t workers) {
    const PackedKernels& own = backend.packed;
    if (own.tile_tokens == 0 || backend.panel.max_tokens == 0) return own.tile_tokens > 0;
    const int64_t strips = ceil_div(shape.n, own.rows);
    const int64_t tokens =
        std::min({shape.m, shape.m * strips / workers, kPackedSlabBytes / greater(shape.k, 1)});
    const bool strips_are_full = strips * own.rows - shape.n < kBlockRows + shape.n / 32;
    return strips_are_full && tokens >= own.min_tokens &&
           (shape.groups > 1 || tokens * kLongRow >= own.min_tokens * shape.k);
  }
  static Tiling tiling(const Backend& backend, const Shape& shape) {
    const int64_t k = shape.padded_k();
    const int64_t tile = backend.packed.tile_tokens;
    return {kPackedSlabBytes / k, lesser(kBatchTiles * tile, kBatchBytes / k), tile, kTaskBytes / k,
            backend.packed.rows};
  }

  explicit Packed(const Call& call)
      : call_(call),
        kernels_(call.context.backend.packed),
        slab_(call, 1, kernels_.spills ? (call.shape.padded_k() + kRowPadding) * kSpillBytes : 0),
        workspaces_(call.scratch.arrays<char>(
            call.plan.workers,
            call.plan.task_rows * packed_row_bytes(call.shape.k, call.shape.groups))) {}

  int64_t prepare(int64_t first, int64_t count) override {
    slab_.take(first, count);
    slab_.for_each_run(kernels_.tile_tokens, [&](int64_t token, int64_t taken, int64_t worker) {
      for (int64_t i = token; i < token + taken; ++i) slab_.quantize(i, worker, slab_.row(i));
      kernels_.prepare(slab_.row(token), slab_.row_bytes(), taken, call_.shape.k,
                       call_.shape.groups, slab_.offsets(token), slab_.spills(token));
    });
    return slab_.batches();
  }

  void multiply(const Task& task) const override {
    kernels_.multiply(task.rows, slab_.batch(task.batch), call_.problem.epilogue,
                      workspaces_[task.worker], task.has_same_rows);
  }

 private:
  const Call& call_;
  const PackedKernels& kernels_;
  Slab slab_;
  Arrays<char> workspaces_;
};

}  // namespace

constexpr FormType kPackedForm = form_type<Packed>("packed");

}  // namespace int8::cpu
