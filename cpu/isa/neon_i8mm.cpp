// NEON with i8mm. It has run only under emulation, so nothing here is tuned.
//
// smmla multiplies two rows by two tokens over eight columns. A panel is therefore
// [K / 8][token][8], and pairs of weight rows are zipped as they are read.
#include "cpu/kernels/panel.h"
#include "cpu/simd/neon.h"

namespace int8::cpu {
namespace {

using INT8_ISA::load_128;
using INT8_ISA::store_128;

// The first or the second eight bytes of a, then those of b.
INT8_INLINE uint8x16_t zip_halves(uint8x16_t a, uint8x16_t b, int64_t half) {
  const uint64x2_t left = vreinterpretq_u64_u8(a);
  const uint64x2_t right = vreinterpretq_u64_u8(b);
  return vreinterpretq_u8_u64(half == 0 ? vzip1q_u64(left, right) : vzip2q_u64(left, right));
}

INT8_INLINE int32x4_t multiply_add(int32x4_t sums, uint8x16_t rows, uint8x16_t tokens) {
  return vmmlaq_s32(sums, vreinterpretq_s8_u8(rows), vreinterpretq_s8_u8(tokens));
}

struct I8mm {
  using Vec = INT8_ISA::Vec;
  static constexpr int kTokens = kLanes;
  static constexpr int kRows = kBlockRows;
  static constexpr int kTileRows = 4;
  static constexpr int tile_rows(int /*width*/) { return kTileRows; }

  static void interleave(const char* codes, int64_t row_bytes, int64_t padded_k, int64_t width,
                         char* panel) {
    interleave_rows<Vec>([=](int64_t token) { return codes + token * row_bytes; }, padded_k, width,
                         panel);
    for (char* at = panel; at < panel + padded_k * kTokens; at += 8 * kLanes) {
      const Vec front = Vec::load(at);
      const Vec back = Vec::load(at + 4 * kLanes);
      for (int64_t i = 0; i < 8; ++i) {
        const float32x4x2_t zipped = vzipq_f32(front.quarter[i / 2], back.quarter[i / 2]);
        store_128(at, vreinterpretq_u8_f32(zipped.val[i % 2]), i);
      }
    }
  }

  template <int Width>
  static INT8_NOINLINE void multiply(const PanelTile& tile, int32_t (*sums)[Width]) {
    const char* rows[kTileRows] = {tile.rows[0], tile.rows[1], tile.rows[2], tile.rows[3]};
    int32x4_t acc[kTileRows / 2][kTokens / 2] = {};
    const auto step = [&](int64_t at, auto read) INT8_INLINE_LAMBDA {
      const uint8x16_t w[kTileRows] = {read(0), read(1), read(2), read(3)};
      INT8_UNROLL
      for (int64_t i = 0; i < kTokens; ++i) {
        const uint8x16_t pair = load_128(tile.panel + at * kTokens, i);
        acc[0][i % 8] = multiply_add(acc[0][i % 8], zip_halves(w[0], w[1], i / 8), pair);
        acc[1][i % 8] = multiply_add(acc[1][i % 8], zip_halves(w[2], w[3], i / 8), pair);
      }
    };
    int64_t at = tile.begin;
    for (; at + 16 <= tile.end; at += 16) {
      INT8_PREFETCH_L2(tile.next + at * kTileRows);
      step(at, [&](int r) { return load_128(rows[r] + at); });
    }
    if (at < tile.end) {
      char tails[kTileRows][16] = {};
      for (int r = 0; r < kTileRows; ++r) std::memcpy(tails[r], rows[r] + at, tile.end - at);
      step(at, [&](int r) { return load_128(tails[r]); });
    }
    INT8_UNROLL
    for (int64_t i = 0; i < 16; ++i) {
      const int32x4_t* four_tokens = acc[i / 8] + i % 4 * 2;
      store_128(sums[i / 4],
                zip_halves(vreinterpretq_u8_s32(four_tokens[0]),
                           vreinterpretq_u8_s32(four_tokens[1]), i / 4 % 2),
                i % 4);
    }
  }
};

int64_t multiply_matrices(int64_t rounds) {
  constexpr int kCount = 16;
  const uint8x16_t bytes = vdupq_n_u8(1);
  int32x4_t acc[kCount] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    INT8_UNROLL
    for (int32x4_t& sums : acc) {
      sums = multiply_add(sums, bytes, bytes);
      asm volatile("" : "+w"(sums));
    }
  }
  return rounds * kCount * 2 * 2 * 8 * 2;
}

}  // namespace

Backend with_i8mm(Backend backend) {
  backend.dot.max_tokens = backend.dot.max_wide_tokens = 8;
  backend.panel = panel_kernels<I8mm>(backend.dot.max_tokens);
  backend.multiply_in_registers = multiply_matrices;
  return backend;
}

}  // namespace int8::cpu
