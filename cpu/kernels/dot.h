// The dot form of the product, for INT8 and for float weights. Each result has accumulators of its
// own and one order of summation, so it depends on neither M nor the tile that it falls in.
#pragma once

#include "core/low_bits.h"
#include "cpu/kernels/block.h"
#include "cpu/kernels/dot_spills.h"
#include "cpu/simd/math.h"

namespace int8::cpu {

// How far ahead each stripe is prefetched. Measured on Zen 5, where twice as far is slower.
inline constexpr int64_t kLookaheadBytes = 1024;

// One row of each stripe. It prefetches what follows at an even pace, or memory would idle while
// the tile computes.
struct TileRows {
  const char* rows[kStripes];
  int64_t ahead;  // from the start of each row
  int64_t step;   // for each 64 bytes read
};

template <int Rows>
static INT8_INLINE void look_ahead(TileRows& tile) {
  INT8_UNROLL
  for (int r = 0; r < Rows; ++r) INT8_PREFETCH(tile.rows[r] + tile.ahead);
  tile.ahead += tile.step;
}

// From the row before to this one. A block that has ended repeats its last row.
template <class V>
INT8_INLINE void step_down(TileRows& tile, const Block<V> (&blocks)[kStripes], int64_t row,
                           int64_t row_bytes) {
  INT8_UNROLL
  for (int i = 0; i < kStripes; ++i)
    tile.rows[i] += row > 0 && row < blocks[i].count() ? row_bytes : 0;
}

template <class T>
using TileResults = T[kBlockRows][kStripes];  // of one token

// Walks a task in tiles of up to MaxTokens tokens. tile(rows, row, size, token, blocks, results)
// fills results[token][row] with values of type T, and scale_of(block)(token) gives their last
// factor.
template <class V, int MaxTokens, class T, class Tile, class Scale>
INT8_INLINE void for_each_tile(const WeightRows& rows, const Tokens& tokens,
                               const Epilogue& epilogue, Tile tile, Scale scale_of) {
  const int64_t passes = ceil_div(tokens.count, MaxTokens);
  const int64_t per_pass = ceil_div(tokens.count, passes);
  const int64_t step = ceil_div(64, passes);
  const int64_t stripe = rows.stripe;
  const int64_t row_bytes = rows.weight->values.row_bytes;
  const bool reads_in_order = passes == 1 && !has_two_planes(rows.weight->format);
  const int64_t ahead = greater(kLookaheadBytes, reads_in_order ? 0 : row_bytes);
  alignas(64) TileResults<T> results[kLanes];
  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const auto block = [&](int64_t i) {
      return Block<V>(rows, first + i * stripe, rows.end + i * stripe);
    };
    const Block<V> blocks[kStripes] = {block(0), block(1), block(2), block(3)};
    const int64_t count = blocks[0].count();
    for (const Block<V>& one : blocks) one.prefetch_vectors(epilogue);
    TileRows from = {
        {blocks[0].row(0), blocks[1].row(0), blocks[2].row(0), blocks[3].row(0)}, 0, step};
    for (int64_t row = 0; row < count; ++row) {
      from.ahead = ahead;
      step_down(from, blocks, row, row_bytes);
      for (int64_t token = 0; token < tokens.count; token += per_pass) {
        with_constant<MaxTokens>(lesser(per_pass, tokens.count - token),
                                 [&](auto size) INT8_INLINE_LAMBDA {
                                   tile(from, row, size, token, blocks, results + token);
                                 });
      }
    }
    for (int64_t t = 0; t < tokens.count && count < kBlockRows; ++t) {
      std::memset(results[t][count], 0, (kBlockRows - count) * sizeof results[t][0]);
    }
    for (int i = 0; i < kStripes; ++i) {
      const auto scale = scale_of(blocks[i]);
      blocks[i].output(epilogue).write(tokens.first, tokens.count, [&](int64_t t) {
        T own[kBlockRows];
        for (int row = 0; row < kBlockRows; ++row) own[row] = results[t][row][i];
        return (std::is_integral_v<T> ? V::load_int32(own) : V::load(own)) * scale(t);
      });
    }
  }
}

// The scale_of for quantised weights.
template <class V>
INT8_INLINE auto final_scales(const Tokens& tokens) {
  return [&tokens](const Block<V>& block) {
    return [&tokens, scales = block.final_scales()](int64_t t) {
      return V::splat(tokens.scales[t]) * scales;
    };
  };
}

// acc[t][r] = the lanes of the product of token t and row r, over columns [begin, end).
template <class Isa, int T>
INT8_INLINE void dot_tile(TileRows& tile, const char* x, int64_t x_bytes, int64_t begin,
                          int64_t end, typename Isa::Sums (&acc)[T][kStripes]) {
  INT8_UNROLL
  for (int i = 0; i < T * kStripes; ++i) acc[i / kStripes][i % kStripes] = Isa::sums_of(0);
  const auto step = [&](int64_t at, auto read) INT8_INLINE_LAMBDA {
    typename Isa::Bytes codes[T];
    INT8_UNROLL
    for (int t = 0; t < T; ++t) codes[t] = Isa::load(x + t * x_bytes + at);
    INT8_UNROLL
    for (int r = 0; r < kStripes; ++r) {
      const auto w = Isa::dot_weights(read(tile.rows[r] + at));
      INT8_UNROLL
      for (int t = 0; t < T; ++t) acc[t][r] = Isa::dot_add(acc[t][r], w, codes[t]);
    }
  };
  const auto whole = [](const char* from) { return Isa::load(from); };
  int64_t at = begin;
  for (; at + 64 <= end; at += 64) {
    look_ahead<kStripes>(tile);
    INT8_UNROLL
    for (int i = 0; i < 64; i += Isa::kBytes) step(at + i, whole);
  }
  for (; at + Isa::kBytes <= end; at += Isa::kBytes) step(at, whole);
  if (at < end) step(at, [&](const char* from) { return Isa::load_first(from, end - at); });
}

// The offset is the product with weights of zero.
template <class Isa>
void dot_offsets(const char* codes, int64_t k, int64_t groups, int32_t* offsets) {
  const auto zeros = Isa::dot_weights(Isa::load_first(codes, 0));
  const int64_t run = k / groups;
  for (int64_t group = 0; group < groups; ++group) {
    const typename Isa::Sums none = Isa::sums_of(0);
    typename Isa::Sums acc[kStripes] = {none, none, none, none};
    for (int64_t at = group * run; at < (group + 1) * run; at += Isa::kBytes) {
      acc[0] = Isa::dot_add(acc[0], zeros, Isa::load(codes + at));
    }
    int32_t out[kStripes];
    Isa::sum_four(acc, 0, out);
    offsets[group] = out[0];
  }
}

template <class Isa>
void prepare_dot(char* codes, int64_t k, int64_t groups, int32_t* offsets,
                 [[maybe_unused]] char* spills) {
  if constexpr (Isa::kSaturates) {
    if (spills != nullptr && take_spills<Isa>(codes, k, spills))
      return dot_offsets<Plus128<Isa>>(codes, k, 1, offsets);
  }
  dot_offsets<Isa>(codes, k, groups, offsets);
}

// These two are functions of their own so that their loops have all the registers.
template <class Isa, int T>
INT8_NOINLINE void dot_rows(TileRows& shared, int64_t k, const char* x, int64_t x_bytes,
                            const int32_t* offsets, int64_t row, TileResults<int32_t>* results) {
  TileRows tile = shared;
  typename Isa::Sums acc[T][kStripes];
  dot_tile<Isa, T>(tile, x, x_bytes, 0, k, acc);
  shared.ahead = tile.ahead;
  INT8_UNROLL
  for (int t = 0; t < T; ++t) Isa::sum_four(acc[t], offsets[t], results[t][row]);
}

template <class Isa, int T>
INT8_NOINLINE void dot_groups(TileRows& shared, const Weight& weight,
                              const char* const (&scales)[kStripes], const Tokens& tokens,
                              int64_t token, int64_t row, TileResults<float>* results) {
  TileRows tile = shared;
  const int64_t groups = weight.groups;
  const int64_t run = weight.k / groups;
  float totals[T][kStripes] = {};
  for (int64_t group = 0; group < groups; ++group) {
    typename Isa::Sums acc[T][kStripes];
    dot_tile<Isa, T>(tile, tokens.data + token * tokens.row_bytes, tokens.row_bytes, group * run,
                     (group + 1) * run, acc);
    float scale[kStripes];
    for (int r = 0; r < kStripes; ++r) std::memcpy(&scale[r], scales[r] + 4 * group, sizeof(float));
    INT8_UNROLL
    for (int t = 0; t < T; ++t) {
      int32_t sums[kStripes];
      Isa::sum_four(acc[t], tokens.offsets[(token + t) * groups + group], sums);
      INT8_KEEP_LOOP
      for (int r = 0; r < kStripes; ++r)
        totals[t][r] = fmaf(static_cast<float>(sums[r]), scale[r], totals[t][r]);
    }
  }
  shared.ahead = tile.ahead;
  for (int t = 0; t < T; ++t) std::memcpy(results[t][row], totals[t], sizeof totals[t]);
}

template <class Isa, int T>
INT8_INLINE void dot_rows_with_spills(TileRows& tile, int64_t k, const Tokens& tokens,
                                      int64_t token, int64_t row, TileResults<int32_t>* results) {
  const char* x = tokens.data + token * tokens.row_bytes;
  const int32_t* offsets = tokens.offsets + token;
  if constexpr (Isa::kSaturates) {
    if (tokens.spills != nullptr) {
      static constexpr int32_t kNone[T] = {};
      take_plus_128<T>(tokens, token)
          ? dot_rows<Plus128<Isa>, T>(tile, k, x, tokens.row_bytes, offsets, row, results)
          : dot_rows<Isa, T>(tile, k, x, tokens.row_bytes, kNone, row, results);
      for (int t = 0; t < T; ++t)
        add_spills<Isa>(spill_list(tokens, token + t), tile.rows, results[t][row]);
      return;
    }
  }
  dot_rows<Isa, T>(tile, k, x, tokens.row_bytes, offsets, row, results);
}

template <class Isa>
void dot(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue) {
  using V = typename Isa::Vec;
  const Weight& weight = *rows.weight;
  const auto scale_of = final_scales<V>(tokens);
  if (weight.groups == 1) {
    const auto tile = [&](TileRows& from, int64_t row, auto size, int64_t token, const auto&,
                          auto* results) {
      dot_rows_with_spills<Isa, size>(from, weight.k, tokens, token, row, results);
    };
    return for_each_tile<V, Isa::kDotTokens, int32_t>(rows, tokens, epilogue, tile, scale_of);
  }
  const auto tile = [&](TileRows& from, int64_t row, auto size, int64_t token, const auto& blocks,
                        auto* results) {
    const char* scales[kStripes];
    for (int r = 0; r < kStripes; ++r) {
      scales[r] = blocks[r].scales(row);
      INT8_PREFETCH(scales[r] + 2 * weight.scale.row_bytes);
    }
    dot_groups<Isa, size>(from, weight, scales, tokens, token, row, results);
  };
  for_each_tile<V, Isa::kDotTokens, float>(rows, tokens, epilogue, tile, scale_of);
}

// Takes R of the stripes, from `first`. Returns how far ahead it has asked.
template <class V, DType Type, int R, int T>
INT8_NOINLINE int64_t float_tile(const TileRows& all, int first, int64_t k, const Tokens& tokens,
                                 int64_t token, int64_t row, TileResults<float>* results) {
  constexpr int64_t kStep = 64 / element_bytes(Type);  // weights in a cache line
  TileRows tile = all;
  for (int r = 0; r < R; ++r) tile.rows[r] = all.rows[first + r];
  const int64_t x_bytes = tokens.row_bytes;
  const char* x = tokens.data + token * x_bytes;
  V acc[T][R];
  INT8_UNROLL
  for (int i = 0; i < T * R; ++i) acc[i / R][i % R] = V::splat(0);
  const auto step = [&](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
    V w[R];
    INT8_UNROLL
    for (int r = 0; r < R; ++r) w[r] = load<V>(tile.rows[r] + at * element_bytes(Type), Type, left);
    INT8_UNROLL
    for (int t = 0; t < T; ++t) {
      const V values = V::load(x + t * x_bytes + at * 4);
      INT8_UNROLL
      for (int r = 0; r < R; ++r) acc[t][r] = mul_add(w[r], values, acc[t][r]);
    }
  };
  int64_t at = 0;
  for (; at + kStep <= k; at += kStep) {
    look_ahead<R>(tile);
    INT8_UNROLL
    for (int64_t i = 0; i < kStep; i += kLanes) step(at + i, kLanes);
  }
  for (; at < k; at += kLanes) step(at, k - at);
  INT8_UNROLL
  for (int i = 0; i < T * R; ++i) results[i / R][row][first + i % R] = sum_lanes(acc[i / R][i % R]);
  return tile.ahead;
}

template <class Isa>
void float_dot(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue) {
  using V = typename Isa::Vec;
  const Weight& weight = *rows.weight;
  const auto tile = [&](TileRows& from, int64_t row, auto size, int64_t token, const auto&,
                        auto* results) {
    int64_t ahead = 0;
    for (int first = 0; first < kStripes; first += Isa::kFloatRows) {
      with_float_type(weight.values.dtype, [&](auto type) {
        ahead = float_tile<V, type, Isa::kFloatRows, decltype(size)::value>(
            from, first, weight.k, tokens, token, row, results);
      });
    }
    from.ahead = ahead;
  };
  const auto no_scale = [](const Block<V>&) { return [](int64_t) { return V::splat(1); }; };
  for_each_tile<V, Isa::kFloatTokens, float>(rows, tokens, epilogue, tile, no_scale);
}

}  // namespace int8::cpu
