// The dot form on low-bit weights, which are unpacked in registers.
#pragma once

#include "cpu/kernels/dot.h"
#include "cpu/kernels/low_bits.h"

namespace int8::cpu {

// In a tile. With more it is faster to unpack once, into memory. Measured on Zen 3.
inline constexpr int kLowBitTokens = 4;

// Puts a token's groups in the order of LowBitLoader's lanes.
template <class Isa>
void prepare_low_bit_dot(char* codes, int64_t k, int64_t groups, int32_t* offsets,
                         char* /*spills*/) {
  dot_offsets<Isa>(codes, k, groups, offsets);
  for (char* at = codes; Isa::kBytes > kLeastGroup && at < codes + k; at += kLowBitColumns) {
    char second[kLeastGroup];
    std::memcpy(second, at + kLeastGroup, kLeastGroup);
    std::memcpy(at + kLeastGroup, at + 2 * kLeastGroup, kLeastGroup);
    std::memcpy(at + 2 * kLeastGroup, second, kLeastGroup);
  }
}

// What a tile reads besides its codes.
struct LowBitTile {
  const Weight& weight;
  LevelTable& table;
  const char* scales[kStripes];
  const char* x;
  int64_t x_bytes;
};

// sums[t][first + r] = the lanes of the product of token t and that stripe's row, for R stripes.
// Returns how far ahead it has prefetched.
template <class Isa, Format F, int R, int T>
INT8_NOINLINE int64_t low_bit_tile(const TileRows& all, int first, const LowBitTile& own,
                                   typename Isa::Sums (&sums)[T][kStripes]) {
  using Bytes = typename Isa::Bytes;
  using Loader = LowBitLoader<typename Isa::Lanes, F, R>;
  TileRows tile = all;
  tile.step = ceil_div(all.step * bits_of(F), 8);
  typename Isa::Sums acc[T][R];
  INT8_UNROLL
  for (int r = 0; r < R; ++r) {
    tile.rows[r] = all.rows[first + r];
    INT8_UNROLL
    for (int t = 0; t < T; ++t) acc[t][r] = Isa::sums_of(0);
  }
  const char* table = own.table.entries;
  const int64_t k = own.weight.k;
  Loader loader;
  const auto add = [&](int r, int64_t at, Bytes weights) INT8_INLINE_LAMBDA {
    INT8_UNROLL
    for (int t = 0; t < T; ++t) {
      const Bytes codes = Isa::load(own.x + t * own.x_bytes + at);
      // AVX2 takes one side's magnitudes. These weights are never -128, so that side can be the
      // codes, and the rows then share them.
      acc[t][r] = Isa::kSaturates && R > T
                      ? Isa::dot_add(acc[t][r], Isa::dot_weights(codes), weights)
                      : Isa::dot_add(acc[t][r], Isa::dot_weights(weights), codes);
    }
  };
  for (int64_t begin = 0; begin < k; begin += Loader::kRunColumns) {
    const int64_t blocks = lesser(k - begin, Loader::kRunColumns) / kLowBitColumns;
    loader.start(own.weight, own.table, own.scales + first, begin, begin + blocks * kLowBitColumns);
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t at = begin + block * kLowBitColumns;
      look_ahead<R>(tile);
      INT8_UNROLL
      for (int64_t within = 0; within < kLowBitColumns; within += 2 * Isa::kBytes) {
        // Each row is unpacked one turn early, so that its products do not wait for it.
        auto next = loader.step(table, tile.rows[0], 0, k, at, block, within);
        INT8_UNROLL
        for (int r = 0; r < R; ++r) {
          const auto step = next;
          if (r + 1 < R) {
            next = loader.step(table, tile.rows[r + 1], r + 1, k, at, block, within);
            Isa::hide(next.weights[0]);
            Isa::hide(next.weights[1]);
          }
          add(r, at + within, Bytes(step.weights[0]));
          add(r, at + within + Isa::kBytes, Bytes(step.weights[1]));
        }
      }
    }
  }
  INT8_UNROLL
  for (int i = 0; i < T * R; ++i) sums[i / R][first + i % R] = acc[i / R][i % R];
  return tile.ahead;
}

template <class Isa, Format F, int T>
void low_bit_rows(TileRows& from, const LowBitTile& own, const int32_t* offsets, int64_t row,
                  TileResults<int32_t>* results) {
  constexpr int kRows = T <= 3 ? 4 : 2;  // as the registers allow
  typename Isa::Sums sums[T][kStripes];
  int64_t ahead = 0;
  for (int first = 0; first < kStripes; first += kRows) {
    ahead = low_bit_tile<Isa, F, kRows, T>(from, first, own, sums);
  }
  from.ahead = ahead;
  INT8_UNROLL
  for (int t = 0; t < T; ++t) Isa::sum_four(sums[t], offsets[t], results[t][row]);
}

template <class Isa>
void low_bit_dot(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue) {
  using V = typename Isa::Vec;
  const Weight& weight = *rows.weight;
  LowBitTile own = {weight, level_table(weight), {}, nullptr, tokens.row_bytes};
  const auto tile = [&](TileRows& from, int64_t row, auto size, int64_t token, const auto& blocks,
                        auto* results) {
    for (int r = 0; r < kStripes; ++r) own.scales[r] = blocks[r].group_scales(row);
    own.x = tokens.data + token * tokens.row_bytes;
    with_low_bit_format(weight.format, [&](auto format) {
      low_bit_rows<Isa, format, decltype(size)::value>(from, own, tokens.offsets + token, row,
                                                       results);
    });
  };
  for_each_tile<V, kLowBitTokens, int32_t>(rows, tokens, epilogue, tile, final_scales<V>(tokens));
}

template <class Isa>
LowBitKernels low_bit_kernels() {
  return {{kLowBitTokens, kLowBitTokens, prepare_low_bit_dot<Isa>, low_bit_dot<Isa>},
          unpack_rows<typename Isa::Lanes>};
}

}  // namespace int8::cpu
