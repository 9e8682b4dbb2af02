// The dot form of the product, for INT8 and for float weights. Each result has accumulators of its
// own and one order of summation, so it depends on neither M nor the tile that it falls in.
#pragma once

#include "cpu/kernels/block.h"
#include "cpu/simd/math.h"

namespace int8::cpu {

inline constexpr int kDotRows = 4;  // weight rows in an INT8 tile

// Calls tile(size, row, token, lookahead) over a block, in tiles of Rows weight rows and up to
// MaxTokens tokens. A tile makes one lookahead request for each 64 bytes of weights that it reads.
template <int Rows, int MaxTokens, class V, class F>
INT8_INLINE void for_each_tile(const Block<V>& block, const Weight& weight, int64_t tokens,
                               F tile) {
  const int64_t passes = ceil_div(tokens, MaxTokens);
  const int64_t per_pass = ceil_div(tokens, passes);
  // Short rows look several tiles ahead, to cover the latency of memory.
  const int64_t ahead = greater(Rows * weight.values.row_bytes, 8192);
  for (int64_t row = 0; row < block.count(); row += Rows) {
    Lookahead lookahead = {*block.rows(row) + ahead, ceil_div(64, passes)};
    for (int64_t token = 0; token < tokens; token += per_pass) {
      with_constant<MaxTokens>(lesser(per_pass, tokens - token),
                               [&](auto size) { tile(size, row, token, lookahead); });
    }
  }
}

// acc[t][r] = the lanes of the product of token t and weight row r, over columns [begin, end).
template <class Isa, int T>
INT8_INLINE void dot_tile(const char* const* rows, const char* x, int64_t x_bytes, int64_t begin,
                          int64_t end, Lookahead& lookahead,
                          typename Isa::Sums (&acc)[T][kDotRows]) {
  INT8_UNROLL
  for (int i = 0; i < T * kDotRows; ++i) acc[i / kDotRows][i % kDotRows] = Isa::sums_of(0);
  const auto step = [&](int64_t at, auto read) INT8_INLINE_LAMBDA {
    typename Isa::Bytes codes[T];
    INT8_UNROLL
    for (int t = 0; t < T; ++t) codes[t] = Isa::load(x + t * x_bytes + at);
    INT8_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      const auto w = Isa::dot_weights(read(rows[r] + at));
      INT8_UNROLL
      for (int t = 0; t < T; ++t) acc[t][r] = Isa::dot_add(acc[t][r], w, codes[t]);
    }
  };
  int64_t at = begin;
  for (; at + Isa::kBytes <= end; at += Isa::kBytes) {
    advance<kDotRows * Isa::kBytes / 64>(lookahead);
    step(at, [](const char* from) { return Isa::load(from); });
  }
  if (at < end) step(at, [&](const char* from) { return Isa::load_first(from, end - at); });
}

// The offset is the product with weights of zero.
template <class Isa>
void dot_offsets(const char* codes, int64_t k, int64_t groups, int32_t* offsets) {
  const auto zeros = Isa::dot_weights(Isa::load_first(codes, 0));
  const int64_t run = k / groups;
  for (int64_t group = 0; group < groups; ++group) {
    const typename Isa::Sums none = Isa::sums_of(0);
    typename Isa::Sums acc[kDotRows] = {none, none, none, none};
    for (int64_t at = group * run; at < (group + 1) * run; at += Isa::kBytes) {
      acc[0] = Isa::dot_add(acc[0], zeros, Isa::load(codes + at));
    }
    int32_t sums[kDotRows];
    Isa::sum_four(acc, 0, sums);
    offsets[group] = sums[0];
  }
}

template <class Isa, int T>
void dot_groups(const Block<typename Isa::Vec>& block, const Weight& weight, const Tokens& tokens,
                int64_t row, int64_t token, Lookahead& shared, float (*totals)[kBlockRows]) {
  const int64_t groups = weight.groups;
  const int64_t run = weight.k / groups;
  const char* const rows[kDotRows] = {block.rows(row)[0], block.rows(row)[1], block.rows(row)[2],
                                      block.rows(row)[3]};
  Lookahead lookahead = shared;
  float scaled[T][kDotRows] = {};
  for (int64_t group = 0; group < groups; ++group) {
    typename Isa::Sums acc[T][kDotRows];
    dot_tile<Isa, T>(rows, tokens.data + token * tokens.row_bytes, tokens.row_bytes, group * run,
                     (group + 1) * run, lookahead, acc);
    float scales[kDotRows] = {1, 1, 1, 1};
    for (int r = 0; groups > 1 && r < kDotRows; ++r) scales[r] = block.scale(row + r, group);
    INT8_UNROLL
    for (int t = 0; t < T; ++t) {
      int32_t sums[kDotRows];
      Isa::sum_four(acc[t], tokens.offsets[(token + t) * groups + group], sums);
      for (int r = 0; r < kDotRows; ++r) {
        scaled[t][r] = fmaf(static_cast<float>(sums[r]), scales[r], scaled[t][r]);
      }
    }
  }
  for (int t = 0; t < T; ++t) std::memcpy(&totals[token + t][row], scaled[t], sizeof scaled[t]);
  shared = lookahead;
}

template <class Isa>
void dot(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue) {
  using V = typename Isa::Vec;
  const Weight& weight = *rows.weight;
  alignas(64) float totals[kLanes][kBlockRows] = {};
  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const Block<V> block(rows, first);
    const V scales = block.final_scales();
    for_each_tile<kDotRows, Isa::kDotTokens>(
        block, weight, tokens.count, [&](auto size, int64_t r, int64_t t, Lookahead& lookahead) {
          dot_groups<Isa, size>(block, weight, tokens, r, t, lookahead, totals);
        });
    block.finish(epilogue, tokens.first, tokens.count, [&](int64_t t) {
      return V::load(totals[t]) * (V::splat(tokens.scales[t]) * scales);
    });
  }
}

template <class V, DType Type, int R, int T>
void float_tile(const char* const* rows, const char* x, int64_t x_bytes, int64_t k,
                Lookahead& shared, float* totals) {
  constexpr int64_t kStep = 64 / element_bytes(Type);  // weights in a cache line
  Lookahead lookahead = shared;
  V acc[T][R];
  INT8_UNROLL
  for (int i = 0; i < T * R; ++i) acc[i / R][i % R] = V::splat(0);
  const auto step = [&](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
    V w[R];
    INT8_UNROLL
    for (int r = 0; r < R; ++r) w[r] = load<V>(rows[r] + at * element_bytes(Type), Type, left);
    INT8_UNROLL
    for (int t = 0; t < T; ++t) {
      const V values = V::load(x + t * x_bytes + at * 4);
      INT8_UNROLL
      for (int r = 0; r < R; ++r) acc[t][r] = mul_add(w[r], values, acc[t][r]);
    }
  };
  int64_t at = 0;
  for (; at + kStep <= k; at += kStep) {
    advance<R>(lookahead);
    INT8_UNROLL
    for (int64_t i = 0; i < kStep; i += kLanes) step(at + i, kLanes);
  }
  for (; at < k; at += kLanes) step(at, k - at);
  INT8_UNROLL
  for (int i = 0; i < T * R; ++i) totals[i / R * kBlockRows + i % R] = sum_lanes(acc[i / R][i % R]);
  shared = lookahead;
}

template <class Isa>
void float_dot(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue) {
  using V = typename Isa::Vec;
  const Weight& weight = *rows.weight;
  alignas(64) float totals[kLanes * kBlockRows] = {};
  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const Block<V> block(rows, first);
    for_each_tile<Isa::kFloatRows, Isa::kFloatTokens>(
        block, weight, tokens.count, [&](auto size, int64_t r, int64_t t, Lookahead& lookahead) {
          with_float_type(weight.values.dtype, [&](auto type) {
            float_tile<V, type, Isa::kFloatRows, decltype(size)::value>(
                block.rows(r), tokens.data + t * tokens.row_bytes, tokens.row_bytes, weight.k,
                lookahead, totals + t * kBlockRows + r);
          });
        });
    block.finish(epilogue, tokens.first, tokens.count,
                 [&](int64_t t) { return V::load(totals + t * kBlockRows); });
  }
}

}  // namespace int8::cpu
