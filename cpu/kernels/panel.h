// The panel form of the product. A panel holds the codes of a few dozen tokens, interleaved so that
// a vector or a tile spans tokens. The weights are read as stored; the price is a transposition of
// the sums before the epilogue.
//
// `Product` supplies the instructions: interleave(), and multiply() for tile_rows() of its kRows.
#pragma once

#include "cpu/kernels/block.h"
#include "cpu/kernels/interleave.h"

namespace int8::cpu {

// The arguments of Product::multiply, which sets sums[row][token] over columns [begin, end).
struct PanelTile {
  const char* const* rows;  // past the weight's end, its last row is repeated
  const char* panel;        // readable for 32 columns past the padded K
  int64_t begin;
  int64_t end;
  int32_t* offsets;  // one for each row, kept from the first visit to these weights
  bool is_first_visit;
  const char* next;  // weights to prefetch
  Lines* lines;      // and the epilogue's lines
};

// Integer sums with one scale a row, and scaled floats with more.
template <int Rows, int Width>
struct PanelResults {
  alignas(64) int32_t sums[Rows][Width];
  alignas(64) float totals[Rows][Width];
};

template <class V, int Width>
INT8_INLINE void add_scaled(const int32_t (&sums)[Width], float scale, bool is_first,
                            float (&totals)[Width]) {
  INT8_UNROLL
  for (int t = 0; t < Width; t += kLanes) {
    const V before = is_first ? V::splat(0) : V::load(totals + t);
    fused(V::load_int32(sums + t), V::splat(scale), before).store(totals + t);
  }
}

template <class Product, int Width>
void panel_strip(const Block<typename Product::Vec>& block, const Weight& weight, PanelTile tile,
                 Lines (&lines)[2], PanelResults<Product::kRows, Width>& results) {
  using V = typename Product::Vec;
  constexpr int kRows = Product::tile_rows(Width);
  const int64_t groups = weight.groups;
  const int64_t run = groups == 1 ? weight.k : weight.k / groups;
  for (int64_t row = 0; row < Product::kRows; row += kRows) {
    const char* rows[kRows];
    const char* scales[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = block.row(row + r);
    for (int r = 0; r < kRows && groups > 1; ++r) scales[r] = block.scales(row + r);
    tile.rows = rows;
    // Short rows look more than one tile ahead, to cover the latency of memory.
    tile.next = *rows + greater(kRows * weight.values.row_bytes, 12 << 10);
    for (int64_t group = 0; group < groups; ++group, tile.offsets += kRows) {
      tile.begin = group * run;
      tile.end = tile.begin + run;
      tile.lines = &lines[lines[0].count > 0 ? 0 : 1];
      Product::template multiply<Width>(tile, results.sums + row);
      if (groups == 1) continue;
      INT8_PREFETCH(*scales + (groups + group) * kRows * 4);
      INT8_UNROLL
      for (int r = 0; r < kRows; ++r) {
        add_scaled<V>(results.sums[row + r], float_at(scales[r] + 4 * group), group == 0,
                      results.totals[row + r]);
      }
    }
  }
}

template <class Product, int Width>
void panel_of_width(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue,
                    PanelTile tile) {
  using V = typename Product::Vec;
  const bool grouped = rows.weight->groups > 1;
  PanelResults<Product::kRows, Width> results;
  for (int64_t first = rows.begin; first < rows.end; first += Product::kRows) {
    const Block<V> front(rows, first, rows.end);
    Lines lines[2] = {front.lines(epilogue.y, tokens.first, tokens.count),
                      front.lines(epilogue.residual, tokens.first, tokens.count)};
    panel_strip<Product, Width>(front, *rows.weight, tile, lines, results);
    tile.offsets += Product::kRows * rows.weight->groups;
    for (int64_t row = 0; row < Product::kRows && first + row < rows.end; row += kBlockRows) {
      const Block<V> block(rows, first + row, rows.end);
      const V scales = block.final_scales();
      const Output<V> output = block.output(epilogue);
      for (int64_t token = 0; token < tokens.count; token += kLanes) {
        V transposed[kLanes];
        INT8_UNROLL
        for (int r = 0; r < kBlockRows; ++r) {
          transposed[r] = grouped ? V::load(&results.totals[row + r][token])
                                  : V::load_int32(&results.sums[row + r][token]);
        }
        V::transpose(transposed);
        const float* token_scales = tokens.scales + token;
        output.write(tokens.first + token, lesser(kLanes, tokens.count - token), [&](int64_t t) {
          return transposed[t] * (V::splat(token_scales[t]) * scales);
        });
      }
    }
  }
}

template <class Product>
void panel(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue, char* workspace,
           bool is_filled) {
  PanelTile tile = {};
  tile.panel = tokens.data;
  tile.offsets = reinterpret_cast<int32_t*>(workspace);
  tile.is_first_visit = !is_filled;
  with_constant<Product::kTokens / kLanes>(ceil_div(tokens.count, kLanes), [&](auto vectors) {
    panel_of_width<Product, vectors * kLanes>(rows, tokens, epilogue, tile);
  });
}

template <class Product>
PanelKernels panel_kernels(int64_t max_leftover_tokens) {
  return {Product::kTokens, max_leftover_tokens, Product::kRows, Product::interleave,
          panel<Product>};
}

}  // namespace int8::cpu
