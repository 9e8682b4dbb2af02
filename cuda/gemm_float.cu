// The product with float weights, read as stored and summed in float32. Each result is summed in
// one order whatever M is, so a row does not depend on the others.
#include "cuda/kernels/epilogue.cuh"
#include "cuda/launches.h"

namespace int8::cuda {
namespace {

struct FloatProduct {
  Matrix x;
  Product product;
};

// A warp takes Tokens tokens and Pairs pairs of weight rows.
template <int Tokens, int Pairs>
INT8_KERNEL void float_kernel(FloatProduct a) {
  await_earlier_kernels();
  const Product& p = a.product;
  const int64_t across = ceil_div(p.codes.m, Tokens);
  const int64_t token = block_index() % across * Tokens;
  const int64_t row = (block_index() / across * kWarps + warp_index()) * 2 * Pairs;
  if (row >= p.weight.n) return;
  float totals[Tokens][2 * Pairs] = {};
  for (int64_t at = int64_t{kRun} * lane_index(); at < p.weight.k; at += kChunk) {
    Run w[2 * Pairs];
    INT8_UNROLLED
    for (int r = 0; r < 2 * Pairs; ++r)
      load_run(p.weight.values, lesser(row + r, p.weight.n - 1), at, p.weight.k - at, w[r]);
    INT8_UNROLLED
    for (int t = 0; t < Tokens; ++t) {
      Run x;
      load_run_of<DType::kFloat32>(address(a.x, lesser(token + t, p.codes.m - 1), at),
                                   p.weight.k - at, x);
      INT8_UNROLLED
      for (int i = 0; i < 2 * Pairs * kRun; ++i) {
        totals[t][i / kRun] = fmaf(w[i / kRun][i % kRun], x[i % kRun], totals[t][i / kRun]);
      }
    }
  }
  INT8_UNROLLED
  for (int i = 0; i < Tokens * 2 * Pairs; ++i)
    totals[i % Tokens][i / Tokens] = warp_sum(totals[i % Tokens][i / Tokens]);
  if (lane_index() != 0) return;
  finish<Tokens, Pairs>(
      p, [&](int t) { return token + t; }, [&](int pair) { return row + int64_t{2} * pair; },
      [&](int t, int pair, int j) { return totals[t][2 * pair + j]; });
}

template <int Tokens, int Pairs>
void launch_float(const Context& context, const FloatProduct& a) {
  const int64_t blocks = ceil_div(a.product.codes.m, Tokens) *
                         ceil_div(a.product.weight.n, int64_t{2} * Pairs * kWarps);
  launch(context, float_kernel<Tokens, Pairs>, blocks, 0, a);
}

}  // namespace

void gemm_float(const Context& context, const Matrix& x, const Product& product) {
  (product.codes.m <= 2 ? launch_float<2, 1> : launch_float<8, 2>)(context, {x, product});
}

}  // namespace int8::cuda
