// The panel form of the product. A panel holds the codes of a few dozen tokens as
// [K / 4][token][4], so one vector spans tokens and meets four broadcast bytes of a weight row.
// The weights need no packing; the price is a transposition of the sums before the epilogue.
#pragma once

#include "cpu/kernels/block.h"

namespace int8::cpu {

template <class Isa>
void interleave(const char* codes, int64_t padded_k, int64_t width, char* panel) {
  using V = typename Isa::Vec;
  for (int64_t at = 0; at < padded_k; at += 4 * kLanes) {
    V quads[kLanes];
    INT8_UNROLL
    for (int t = 0; t < kLanes; ++t) quads[t] = V::load(codes + t * padded_k + at);
    V::transpose(quads);
    INT8_UNROLL
    for (int64_t q = 0; q < kLanes; ++q) {
      Isa::panel_codes(quads[q]).store(panel + (at + 4 * q) * width);
    }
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
  constexpr int64_t kStride = 32 / R;  // columns: with few rows, the loop's own cost would show
  const char* rows[R];
  typename Isa::Sums acc[R][kVectors];
  INT8_UNROLL
  for (int r = 0; r < R; ++r) {
    rows[r] = block_rows[r];
    INT8_UNROLL
    for (int v = 0; v < kVectors; ++v) acc[r][v] = Isa::sums_of(offsets[r]);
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
      int32_t quad = 0;
      std::memcpy(&quad, rows[r] + at, sizeof quad);
      const auto w = Isa::panel_weights(quad);
      INT8_UNROLL
      for (int v = 0; v < kVectors; ++v) acc[r][v] = Isa::panel_add(acc[r][v], w, codes[v]);
    }
  };
  int64_t at = begin;
  for (; at + kStride <= end; at += kStride) {
    // A wide panel streams through L1, and would push the weights out again.
    Width == kLanes ? INT8_PREFETCH(next + at * R) : INT8_PREFETCH_L2(next + at * R);
    if (at < requests_end) {
      INT8_PREFETCH_L2(line);
      line += line_step;
    }
    INT8_UNROLL
    for (int64_t i = 0; i < kStride; i += 4) step(at + i);
  }
  for (; kStride > 4 && at < end; at += 4) step(at);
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
      Isa::store(Isa::panel_add(before, Isa::panel_weights(quad), codes), sums[r] + t);
    }
  }
}

// Where the panel's codes are stored with an offset, each sum must start from minus the product of
// that offset and the weight row. Fills offsets[group * kBlockRows + row] for R rows.
template <class Isa, int R>
INT8_INLINE void panel_offsets(const char* const* rows, int64_t run, int64_t groups,
                               int32_t* offsets) {
  for (int64_t group = 0; group < groups; ++group, offsets += kBlockRows) {
    if constexpr (Isa::kPanelOffset == 0) {
      for (int r = 0; r < R; ++r) offsets[r] = 0;
    } else {
      typename Isa::Sums acc[R / 4][4];
      INT8_UNROLL
      for (int r = 0; r < R; ++r) acc[r / 4][r % 4] = Isa::sums_of(0);
      const auto step = [&](int64_t at, auto read) INT8_INLINE_LAMBDA {
        INT8_UNROLL
        for (int r = 0; r < R; ++r) {
          acc[r / 4][r % 4] = Isa::add_bytes(acc[r / 4][r % 4], read(rows[r] + at));
        }
      };
      const int64_t end = (group + 1) * run;
      int64_t at = group * run;
      for (; at + Isa::kBytes <= end; at += Isa::kBytes) {
        step(at, [](const char* from) { return Isa::load(from); });
      }
      if (at < end) step(at, [&](const char* from) { return Isa::load_first(from, end - at); });
      INT8_UNROLL
      for (int64_t r = 0; r < R; r += 4) Isa::sum_four(acc[r / 4], 0, offsets + r);
      // The product wraps only for a row of kMaxK times -128, where the sums wrap back.
      for (int r = 0; r < R; ++r) {
        offsets[r] = static_cast<int32_t>(int64_t{offsets[r]} * -Isa::kPanelOffset);
      }
    }
  }
}

// A block's results as [row][token]: integer sums with one scale a row, scaled floats with more.
template <int Width>
struct PanelResults {
  alignas(64) int32_t sums[kBlockRows][Width];
  alignas(64) float totals[kBlockRows][Width];
};

template <class Isa, int Width>
void panel_block(const Block<typename Isa::Vec>& block, const Weight& weight, const char* panel,
                 int32_t* offsets, bool have_offsets, Lines (&lines)[2],
                 PanelResults<Width>& results) {
  using V = typename Isa::Vec;
  constexpr int kRows = Isa::panel_rows(Width);
  const int64_t groups = weight.groups;
  const int64_t run = weight.k / groups;
  for (int64_t row = 0; row < kBlockRows; row += kRows) {
    const char* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = block.row(row + r);
    if (!have_offsets) panel_offsets<Isa, kRows>(rows, run, groups, offsets + row);
    // Short rows look more than one tile ahead, to cover the latency of memory.
    const char* next = *rows + greater(kRows * weight.values.row_bytes, 12 << 10);
    for (int64_t group = 0; group < groups; ++group) {
      panel_tile<Isa, kRows, Width>(rows, panel, group * run, (group + 1) * run - run % 4,
                                    offsets + group * kBlockRows + row, next,
                                    lines[lines[0].count > 0 ? 0 : 1], results.sums + row);
      if (groups == 1) break;
      INT8_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const V scale = V::splat(block.scale(row + r, group));
        INT8_UNROLL
        for (int t = 0; t < Width; t += kLanes) {
          float* total = &results.totals[row + r][t];
          const V before = group == 0 ? V::splat(0) : V::load(total);
          fused(V::load_int32(&results.sums[row + r][t]), scale, before).store(total);
        }
      }
    }
    if (run % 4 != 0) panel_tail<Isa, kRows, Width>(rows, panel, run, results.sums + row);
  }
}

template <class Isa, int Width>
void panel_of_width(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue,
                    int32_t* offsets, bool have_offsets) {
  using V = typename Isa::Vec;
  const bool grouped = rows.weight->groups > 1;
  PanelResults<Width> results;
  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const Block<V> block(rows, first, rows.end);
    const V scales = block.final_scales();
    Lines lines[2] = {block.lines(epilogue.y, tokens.first, tokens.count),
                      block.lines(epilogue.residual, tokens.first, tokens.count)};
    panel_block<Isa, Width>(block, *rows.weight, tokens.data, offsets, have_offsets, lines,
                            results);
    offsets += kBlockRows * rows.weight->groups;
    for (int64_t token = 0; token < tokens.count; token += kLanes) {
      V turned[kLanes];
      INT8_UNROLL
      for (int r = 0; r < kBlockRows; ++r) {
        turned[r] =
            grouped ? V::load(&results.totals[r][token]) : V::load_int32(&results.sums[r][token]);
      }
      V::transpose(turned);
      const float* token_scales = tokens.scales + token;
      block.finish(epilogue, tokens.first + token, lesser(kLanes, tokens.count - token),
                   [&](int64_t t) { return turned[t] * (V::splat(token_scales[t]) * scales); });
    }
  }
}

template <class Isa>
void panel(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue, int32_t* offsets,
           bool have_offsets) {
  with_constant<Isa::kPanelTokens / kLanes>(ceil_div(tokens.count, kLanes), [&](auto vectors) {
    panel_of_width<Isa, vectors * kLanes>(rows, tokens, epilogue, offsets, have_offsets);
  });
}

}  // namespace int8::cpu
