// The one epilogue of every product. A thread holds some tokens' results for some pairs of adjacent
// weight rows, as tensor cores leave them.
#pragma once

#include "cuda/kernels/memory.cuh"

namespace int8::cuda {

// What the epilogue needs of one weight row.
struct Column {
  float scale = 1;
  float bias = -0.0F;  // adding -0 changes no value
  float residual_scale = 1;
};

INT8_DEVICE Column load_column(const Product& p, int64_t row) {
  const Epilogue& e = p.epilogue;
  Column column;
  if (row >= p.weight.n) return column;
  // Group scales are spent already.
  if (p.weight.format != Format::kFloat && p.weight.groups == 1)
    column.scale = as<float>(address(p.weight.scale, row));
  if (e.bias.data != nullptr) column.bias = load_one(e.bias, 0, p.column + row);
  if (e.residual_scale.data != nullptr)
    column.residual_scale = load_one(e.residual_scale, 0, p.column + row);
  return column;
}

// Stores the results of weight rows `row` and `row + 1`, as far as they exist.
INT8_DEVICE void store_pair(const Product& p, int64_t token, int64_t row,
                            const Column (&columns)[2], float (&y)[2]) {
  const Epilogue& e = p.epilogue;
  if (token >= p.codes.m || row >= p.weight.n) return;
  const bool both = row + 1 < p.weight.n;
  if (e.residual.data != nullptr) {
    y[0] = load_one(e.residual, token, p.column + row) + y[0] * columns[0].residual_scale;
    if (both)
      y[1] = load_one(e.residual, token, p.column + row + 1) + y[1] * columns[1].residual_scale;
  }
  char* to = address(e.y, token, p.column + row);
  if (both && e.y.dtype != DType::kFloat32 && is_aligned(to, 4)) {
    as<uint32_t>(to) = narrow(y[0], e.y.dtype) | (narrow(y[1], e.y.dtype) << 16U);
    return;
  }
  store_one(y[0], to, e.y.dtype);
  if (both) store_one(y[1], to + element_bytes(e.y.dtype), e.y.dtype);
}

// total(t, pair, j) is the unscaled product of token_of(t) and weight row row_of(pair) + j.
// Loads go in batches ahead of the stores, which the compiler may not move them past.
template <int Tokens, int Pairs, class Token, class Row, class Total>
INT8_DEVICE void finish(const Product& p, Token token_of, Row row_of, Total total) {
  constexpr int kBatch = Pairs < 4 ? Pairs : 4;
  static_assert(Pairs % kBatch == 0);
  float token_scales[Tokens];
  INT8_UNROLLED
  for (int t = 0; t < Tokens; ++t) {
    token_scales[t] =
        p.codes.scales != nullptr && token_of(t) < p.codes.m ? p.codes.scales[token_of(t)] : 1;
  }
  INT8_UNROLLED
  for (int first = 0; first < Pairs; first += kBatch) {
    Column columns[kBatch][2];
    INT8_UNROLLED
    for (int i = 0; i < 2 * kBatch; ++i)
      columns[i / 2][i % 2] = load_column(p, row_of(first + i / 2) + i % 2);
    INT8_UNROLLED
    for (int i = 0; i < Tokens * kBatch; ++i) {
      const int t = i / kBatch;
      const int pair = first + i % kBatch;
      const Column(&own)[2] = columns[i % kBatch];
      float y[2] = {total(t, pair, 0) * (token_scales[t] * own[0].scale) + own[0].bias,
                    total(t, pair, 1) * (token_scales[t] * own[1].scale) + own[1].bias};
      store_pair(p, token_of(t), row_of(pair), own, y);
    }
  }
}

}  // namespace int8::cuda
