// The INT8 product for whatever CUTLASS's kernels do not take: group scales, odd K, unaligned
// weights, and Turing. Operands come through the L1 cache, with no shared memory.
#include "cuda/kernels/warp_product.cuh"
#include "cuda/launches.h"

namespace int8::cuda {
namespace {

// A warp takes 32 tokens x 32 weight rows, and a block's warps stand two by four.
constexpr int64_t kWarpSide = 32;
constexpr int64_t kBlockTokens = 2 * kWarpSide;
constexpr int64_t kBlockRows = 4 * kWarpSide;

INT8_KERNEL void direct_kernel(Product p) {
  await_earlier_kernels();
  const int64_t across = ceil_div(p.codes.m, kBlockTokens);
  const int64_t token = block_index() % across * kBlockTokens + warp_index() % 2 * kWarpSide;
  const int64_t row = block_index() / across * kBlockRows + warp_index() / 2 * kWarpSide;
  if (token < p.codes.m && row < p.weight.n) WarpProduct<4, 4, 1>(p, token, row).run();
}

}  // namespace

void gemm_direct(const Context& context, const Product& product) {
  const int64_t blocks =
      ceil_div(product.codes.m, kBlockTokens) * ceil_div(product.weight.n, kBlockRows);
  launch(context, direct_kernel, blocks, 0, product);
}

}  // namespace int8::cuda
