// What one instruction set supplies to the drivers: its tile sizes and its single-threaded kernels.
// cpu/forms/ describes the forms of the product, which these kernels serve.
#pragma once

#include "core/problems.h"

namespace int8::cpu {

inline constexpr int64_t kLanes = 16;       // floats in a vector, on every instruction set
inline constexpr int64_t kBlockRows = 16;   // weight rows that share one epilogue
inline constexpr int64_t kRowPadding = 64;  // scratch rows are zero-filled to a multiple of this

// The dot form cuts a weight into this many stripes of rows, and a tile takes one row from each.
// Memory then sees a few long sequential streams, which is how it is read fastest.
inline constexpr int kStripes = 4;

// Room for the packed form's spills, in bytes for each code.
inline constexpr int64_t kSpillBytes = 2;

// In a token of the dot form. With more, they would cost more than they save.
static constexpr int64_t max_dot_spills(int64_t k) { return k / 80; }

// The size of the fewest equal parts, each a multiple of `step`, that stay within about `most`.
static constexpr int64_t even_part(int64_t total, int64_t most, int64_t step) {
  return round_up(ceil_div(total, ceil_div(total, greater(most, step))), step);
}

// The packed form's workspace, for each weight row.
static constexpr int64_t packed_row_bytes(int64_t k, int64_t groups) {
  return round_up(k, kRowPadding) + (groups > 1 ? round_up(4 * groups, kRowPadding) : 0);
}

// Prepared activations: tokens [first, first + count) of the call.
struct Tokens {
  const char* data = nullptr;  // rows of codes or floats, or one panel
  int64_t row_bytes = 0;
  const float* scales = nullptr;
  const int32_t* offsets = nullptr;  // [count, groups], from the dot or the packed form
  int64_t first = 0;
  int64_t count = 0;
  const char* spills = nullptr;
  int64_t spill_bytes = 0;  // for each token
};

// Rows [begin, end) of a weight and, in the dot form, those 1, 2 and 3 times `stripe` further on.
// The weight's first row gives output column `column`.
struct WeightRows {
  const Weight* weight = nullptr;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t column = 0;
  int64_t stripe = 0;
};

// Tiled attention takes up to this many queries at a time, and passes over the keys in blocks.
inline constexpr int64_t kTileQueries = 64;
inline constexpr int64_t kBlockKeys = 96;

// Rows of floats, each long enough for a head of any part.
static constexpr int64_t head_row_floats(int64_t head_dim, int64_t value_dim) {
  return round_up(greater(head_dim, value_dim), kRowPadding);
}
// A tile's queries and its sums, then rows in which to stage them.
static constexpr int64_t tile_buffer_floats(int64_t head_dim, int64_t value_dim) {
  return (2 * kTileQueries + kLanes + 1) * head_row_floats(head_dim, value_dim);
}
static constexpr int64_t window_buffer_floats(const WindowAttention& a) {
  return 2 * a.longest * a.head_dim + tile_buffer_floats(a.head_dim, a.head_dim);
}
// One head's keys and values, as either kind of TiledAttention lays them out.
static constexpr int64_t prepared_floats(const ScaledDotProduct& a) {
  return (round_up(a.keys, kLanes) + 1) *
         (round_up(a.head_dim, kLanes) + round_up(a.value_dim, kLanes));
}

// In both steps, `buffer` holds tile_buffer_floats().
struct TiledAttention {
  // Lays out the keys and values of the group that starts at `head`. Returns false if this
  // arithmetic is too coarse for them.
  bool (*prepare)(const ScaledDotProduct& attention, const AttentionHead* head, float* prepared,
                  float* buffer);
  // Up to kTileQueries queries, from `first`.
  void (*attend)(const ScaledDotProduct& attention, const AttentionHead& head,
                 const float* prepared, int64_t first, int64_t count, float* buffer);
};

// The dot form's kernels take at most kLanes tokens.
struct DotKernels {
  int64_t max_tokens;       // the largest M that takes this form
  int64_t max_wide_tokens;  // the same with group scales or long rows
  // Finds what an instruction set that offsets the weights adds to each group's sums for this
  // token, and may move some codes to `spills`, unless that is null. Reads up to kRowPadding bytes
  // past the padded row, as multiply does.
  void (*prepare)(char* codes, int64_t k, int64_t groups, int32_t* offsets, char* spills);
  void (*multiply)(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue);
};

struct LowBitKernels {
  DotKernels dot;  // on the codes themselves; its max_tokens may be 0
  // Writes `count` rows from `first` as INT8.
  void (*unpack)(const Weight& weight, int64_t first, int64_t count, const MutableMatrix& out);
};

// The workspace depends on the rows alone, so the first call fills it and later ones reuse it.
using WorkspaceKernel = void (*)(const WeightRows& rows, const Tokens& tokens,
                                 const Epilogue& epilogue, char* workspace, bool is_filled);

struct PanelKernels {
  int64_t max_tokens;           // in a panel: a multiple of kLanes; 0 without this form
  int64_t max_leftover_tokens;  // past a multiple of kLanes, that go faster in the dot form
  int64_t rows;                 // a multiple of kBlockRows
  // Writes kLanes padded rows of codes into their lanes of a panel `width` tokens wide.
  void (*interleave)(const char* codes, int64_t row_bytes, int64_t padded_k, int64_t width,
                     char* panel);
  WorkspaceKernel multiply;  // its workspace holds an offset for each row and group
};

struct PackedKernels {
  int64_t min_tokens;   // that repay the packing, beside a panel form
  int64_t tile_tokens;  // 0 without this form
  int64_t rows;
  bool spills;  // it needs room for them
  // Takes the codes of one tile of tokens, and may move some of them to `spills`.
  void (*prepare)(char* codes, int64_t row_bytes, int64_t count, int64_t k, int64_t groups,
                  int32_t* offsets, char* spills);
  WorkspaceKernel multiply;
};

struct Backend {
  const char* name;
  DotKernels dot;
  PanelKernels panel;
  PackedKernels packed;
  LowBitKernels low_bits;
  void (*float_dot)(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue);

  // Row `row` through the prologue, as zero-padded float32.
  void (*load_row)(const Prologue& prologue, int64_t row, int64_t k, float* out);
  // Finishes row `row`, whose prologue is in `values`.
  void (*modulate)(const Modulate& problem, const ModulatedRows& rows, int64_t row,
                   const float* values);
  // The scale that maps the largest magnitude to 127; NaN if any value is not finite.
  float (*find_scale)(const float* values, int64_t count);
  void (*encode)(const float* values, int64_t count, float scale, char* codes);
  // Adds noise * scale to the values, and keeps them within 127 * scale.
  void (*dither)(float* values, const float* noise, int64_t count, float scale);
  // Dequantises one weight row and undoes its rotation. `buffer` holds a padded row.
  void (*decode_row)(const Weight& weight, int64_t row, int64_t rotation, float* buffer,
                     const MutableMatrix& out);

  // `head` counts over [batch, tokens, kv_heads] for the first, [batch, heads, tokens] for the
  // second.
  void (*append_key_value)(const Attention& attention, int64_t head);
  void (*attend)(const Attention& attention, int64_t head, float* buffer);

  // One query, straight from the caller's keys. `buffer` holds head_dim + keys + kLanes floats.
  void (*attend_query)(const ScaledDotProduct& attention, const AttentionHead& head, int64_t query,
                       float* buffer);
  TiledAttention float_attention;
  TiledAttention int8_attention;  // null where floats are faster

  // `head` counts over [windows, heads]. `buffer` holds window_buffer_floats().
  void (*attend_window)(const WindowAttention& attention, int64_t head, float* buffer);

  // Weight rows [begin, end) over up to conv_columns columns from `time`. `buffer` holds, for each
  // input, that many floats and the history, rounded up to whole vectors.
  int64_t conv_columns;
  void (*conv)(const Conv& conv, int64_t time, int64_t begin, int64_t end, float* buffer);

  // Probes of the hardware's limits. The first returns a checksum, the others their operation
  // counts.
  float (*read_memory)(const char* data, int64_t bytes, int64_t streams);
  int64_t (*multiply_in_registers)(int64_t rounds);
  int64_t (*multiply_floats)(int64_t rounds, float& checksum);
};

// Each may be called only on a CPU that has its instructions. Those that take a back end replace
// some of its integer kernels.
Backend make_portable();
Backend make_avx2();
Backend make_avx512_vnni();
Backend make_neon();
Backend with_avx_vnni(Backend backend);
Backend with_amx(Backend backend);
Backend with_i8mm(Backend backend);
LowBitKernels avx512_low_bit_kernels();

}  // namespace int8::cpu
