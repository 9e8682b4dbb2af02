// The panel's product on instructions that add four byte products to each lane. One vector spans
// tokens, and meets four broadcast bytes of a weight row.
#pragma once

#include "cpu/kernels/panel.h"

namespace int8::cpu {

template <class Isa>
INT8_INLINE typename Isa::Sums panel_add(typename Isa::Sums sums, typename Isa::Bytes weights,
                                         typename Isa::Bytes codes) {
  if constexpr (Isa::kSigned) {
    return Isa::dot_add(sums, weights, codes);
  } else {
    return Isa::unsigned_add(sums, codes, weights);
  }
}

// sums[r][token] = the exact product with weight row r over columns [begin, end), for R rows.
// The sums may wrap around on the way, since they start from an offset, but the true sum fits.
// It is a function of its own so that its loop has all the registers.
template <class Isa, int R, int Width>
INT8_NOINLINE void panel_tile(const char* const* block_rows, const char* panel, int64_t begin,
                              int64_t end, const int32_t* offsets, const char* next, Lines& lines,
                              int32_t (*sums)[Width]) {
  constexpr int kVectors = Width * 4 / Isa::kBytes;
  constexpr int64_t kStride = 64 / R;  // columns: a cache line of weights
  const char* rows[R];
  typename Isa::Sums acc[R][kVectors];
  INT8_UNROLL
  for (int r = 0; r < R; ++r) {
    rows[r] = block_rows[r];
    INT8_UNROLL
    for (int v = 0; v < kVectors; ++v) acc[r][v] = Isa::sums_of(Isa::kSigned ? 0 : offsets[r]);
  }
  const char* x = panel + begin * Width;
  const char* line = lines.next;
  const int64_t line_step = lines.step;
  const int64_t requests = lesser(lines.count, (end - begin) / kStride);
  const int64_t requests_end = begin + kStride * requests;
  lines.next += requests * line_step;
  lines.count -= requests;
  const auto step = [&](int64_t at) INT8_INLINE_LAMBDA {
    typename Isa::Bytes codes[kVectors];
    INT8_UNROLL
    for (int v = 0; v < kVectors; ++v, x += Isa::kBytes) codes[v] = Isa::load(x);
    INT8_UNROLL
    for (int r = 0; r < R; ++r) {
      const auto w = Isa::broadcast(quad_at(rows[r] + at));
      INT8_UNROLL
      for (int v = 0; v < kVectors; ++v) acc[r][v] = panel_add<Isa>(acc[r][v], w, codes[v]);
    }
  };
  int64_t at = begin;
  for (; at + kStride <= end; at += kStride) {
    // A wide panel streams through L1, and would push the weights out again.
    Width <= 2 * kLanes ? INT8_PREFETCH(next + at * R) : INT8_PREFETCH_L2(next + at * R);
    if (at < requests_end) {
      INT8_PREFETCH_L2(line);
      line += line_step;
    }
    INT8_UNROLL
    for (int64_t i = 0; i < kStride; i += 4) step(at + i);
  }
  for (; at < end; at += 4) step(at);
  INT8_UNROLL
  for (int r = 0; r < R; ++r) {
    INT8_UNROLL
    for (int v = 0; v < kVectors; ++v) Isa::store(acc[r][v], sums[r] + v * (Isa::kBytes / 4));
  }
}

// Adds the last one to three columns, which the tile leaves out so as not to read past a row.
template <class Isa, int R, int Width>
void panel_tail(const char* const* rows, const char* panel, int64_t k, int32_t (*sums)[Width]) {
  const int64_t whole = k - k % 4;
  for (int r = 0; r < R; ++r) {
    int32_t quad = 0;
    std::memcpy(&quad, rows[r] + whole, k % 4);
    for (int64_t t = 0; t < Width; t += Isa::kBytes / 4) {
      const auto before = Isa::load_sums(sums[r] + t);
      const auto codes = Isa::load(panel + whole * Width + 4 * t);
      Isa::store(panel_add<Isa>(before, Isa::broadcast(quad), codes), sums[r] + t);
    }
  }
}

// Where the panel's codes are stored plus 128, each sum must start from minus 128 times the sum of
// its weights.
template <class Isa, int R>
INT8_INLINE void panel_offsets(const char* const* rows, int64_t begin, int64_t end,
                               int32_t* offsets) {
  constexpr int kFours = (R + 3) / 4;
  typename Isa::Sums acc[kFours][4];
  INT8_UNROLL
  for (int r = 0; r < 4 * kFours; ++r) acc[r / 4][r % 4] = Isa::sums_of(0);
  const auto step = [&](int64_t at, auto read) INT8_INLINE_LAMBDA {
    INT8_UNROLL
    for (int r = 0; r < R; ++r) {
      auto& sum = acc[r / 4][r % 4];
      sum = Isa::unsigned_add(sum, Isa::broadcast(0x01010101), read(rows[r] + at));
    }
  };
  int64_t at = begin;
  for (; at + Isa::kBytes <= end; at += Isa::kBytes) {
    step(at, [](const char* from) { return Isa::load(from); });
  }
  if (at < end) step(at, [&](const char* from) { return Isa::load_first(from, end - at); });
  int32_t totals[4 * kFours];
  INT8_UNROLL
  for (int64_t i = 0; i < kFours; ++i) Isa::sum_four(acc[i], 0, totals + 4 * i);
  // The product wraps only for a row of kMaxK times -128, where the sums wrap back.
  for (int r = 0; r < R; ++r)
    offsets[r] = static_cast<int32_t>(static_cast<uint32_t>(totals[r]) * -128U);
}

template <class Isa>
struct BroadcastPanel {
  using Vec = typename Isa::Vec;
  static constexpr int kTokens = Isa::kPanelTokens;
  static constexpr int kRows = kBlockRows;
  static constexpr int tile_rows(int width) { return Isa::panel_rows(width); }

  static void interleave(const char* codes, int64_t row_bytes, int64_t padded_k, int64_t width,
                         char* panel) {
    const auto change = [](const Vec& quads) {
      if constexpr (Isa::kSigned) {
        return quads;
      } else {
        return Isa::add_128(quads);
      }
    };
    interleave_rows<Vec>([=](int64_t token) { return codes + token * row_bytes; }, padded_k, width,
                         panel, change);
  }

  template <int Width>
  static INT8_INLINE void multiply(const PanelTile& tile, int32_t (*sums)[Width]) {
    constexpr int kTileRows = tile_rows(Width);
    const int64_t columns = tile.end - tile.begin;
    if constexpr (!Isa::kSigned) {
      if (tile.is_first_visit)
        panel_offsets<Isa, kTileRows>(tile.rows, tile.begin, tile.end, tile.offsets);
    }
    panel_tile<Isa, kTileRows, Width>(tile.rows, tile.panel, tile.begin, tile.end - columns % 4,
                                      tile.offsets, tile.next, *tile.lines, sums);
    if (columns % 4 != 0) panel_tail<Isa, kTileRows, Width>(tile.rows, tile.panel, columns, sums);
  }
};

}  // namespace int8::cpu
