// The packed form of the product, for many tokens. A task first turns its few weight rows into
// [K / 4][row][4], plus 128, in scratch memory. One vector then spans outputs and meets four
// broadcast codes of a token, so the sums need no transposition and any M fills the vectors.
#pragma once

#include "cpu/kernels/block.h"
#include "cpu/kernels/interleave.h"

namespace int8::cpu {

// Four codes that were taken out of their row, to be multiplied separately. Where an instruction
// saturates on a pair of large codes, moving one of the pair here keeps the sum exact. About one
// quad in sixty needs it. Each tile of tokens has one list, in which each 32 columns
// come before the next.
struct Spill {
  int32_t place;  // column * kLanes + token
  int32_t quad;
};
static_assert(sizeof(Spill) == kSpillBytes * 4);

// A spill costs about as much as this many quads lose in the dot form's slower step, which cannot
// saturate. A tile with more spills than that takes the step, and its list is only kSignedTile.
inline constexpr int64_t kQuadsPerSpill = 12;
inline constexpr Spill kSignedTile = {-1, 0};

template <class Isa>
bool spills_are_common(const char* codes, int64_t row_bytes, int64_t count, int64_t k) {
  int64_t spills = 0;
  for (int64_t t = 0; t < count; ++t) {
    for (int64_t at = 0; at < k; at += Isa::kBytes) {
      spills += __builtin_popcountll(Isa::large_quads(Isa::load(codes + t * row_bytes + at)));
    }
  }
  return spills * kQuadsPerSpill * 4 > count * k;
}

// Sets offsets[token][group] to minus what the weights' 128 adds to each sum, and lists the spills.
template <class Isa>
void prepare_packed(char* codes, int64_t row_bytes, int64_t count, int64_t k, int64_t groups,
                    int32_t* offsets, char* spills) {
  if constexpr (Isa::kSaturates) {
    if (spills_are_common<Isa>(codes, row_bytes, count, k)) {
      std::memset(offsets, 0, count * groups * sizeof *offsets);
      std::memcpy(spills, &kSignedTile, sizeof kSignedTile);
      return;
    }
  }
  const auto plus_128 = Isa::broadcast(INT32_MIN | 0x808080);
  const int64_t run = k / groups;
  for (int64_t i = 0; i < count * groups; ++i) {
    const char* from = codes + i / groups * row_bytes + i % groups * run;
    const typename Isa::Sums none = Isa::sums_of(0);
    typename Isa::Sums acc[4] = {none, none, none, none};
    int64_t at = 0;
    for (; at + Isa::kBytes <= run; at += Isa::kBytes) {
      acc[0] = Isa::unsigned_add(acc[0], plus_128, Isa::load(from + at));
    }
    if (at < run) acc[1] = Isa::unsigned_add(none, plus_128, Isa::load_first(from + at, run - at));
    int32_t out[4];
    Isa::sum_four(acc, 0, out);
    offsets[i] = -(out[0] + out[1]);
  }
  if constexpr (Isa::kSaturates) {
    const auto append = [&](Spill spill) {
      std::memcpy(spills, &spill, sizeof spill);
      spills += sizeof spill;
    };
    for (int64_t at = 0; at < k; at += Isa::kBytes) {
      uint64_t found = 0;
      for (int64_t t = 0; t < count; ++t) {
        found |= Isa::large_quads(Isa::load(codes + t * row_bytes + at)) << (t * Isa::kBytes / 4);
      }
      for (; found != 0; found &= found - 1) {
        const int64_t token = __builtin_ctzll(found) / (Isa::kBytes / 4);
        const int64_t column = at + int64_t{4} * (__builtin_ctzll(found) % (Isa::kBytes / 4));
        char* place = codes + token * row_bytes + column;
        append({static_cast<int32_t>(column * kLanes + token), quad_at(place) & ~0x00FF00FF});
        place[1] = place[3] = 0;
      }
    }
    append({INT32_MAX, 0});
  }
}

// What a tile reads, and what it prefetches meanwhile.
struct PackedTile {
  const char* weights;
  const char* codes;
  int64_t row_bytes;
  const int32_t* offsets;
  int64_t groups;
  const char* spills;
  const char* next_weights;
  const char* next_weights_end;
};

// sums[token][row] = the exact product over one group's columns. They may wrap around on the way.
template <class Isa, int T, bool Signed>
INT8_INLINE void packed_sums(PackedTile& tile, int64_t group, int64_t begin, int64_t end,
                             typename Isa::Sums (&acc)[T][Isa::kPackedRows * 4 / Isa::kBytes]) {
  constexpr int kVectors = Isa::kPackedRows * 4 / Isa::kBytes;
  const char* codes[T];
  INT8_UNROLL
  for (int t = 0; t < T; ++t) {
    codes[t] = tile.codes + t * tile.row_bytes;
    const auto start = Isa::sums_of(tile.offsets[t * tile.groups + group]);
    INT8_UNROLL
    for (int v = 0; v < kVectors; ++v) acc[t][v] = start;
  }
  const char* w = tile.weights + begin * Isa::kPackedRows;
  const char* next_codes = tile.codes + T * (tile.row_bytes + begin);
  const char* next = tile.next_weights;
  for (int64_t at = begin; at < end; at += 8) {
    INT8_PREFETCH_L2(next_codes);
    next_codes += int64_t{8} * T;
    if (next < tile.next_weights_end) {
      INT8_PREFETCH_L2(next);
      next += 64;
    }
    INT8_UNROLL
    for (int i = 0; i < 8; i += 4) {
      typename Isa::Bytes weights[kVectors];
      INT8_UNROLL
      for (int v = 0; v < kVectors; ++v, w += Isa::kBytes) weights[v] = Isa::load(w);
      INT8_UNROLL
      for (int t = 0; t < T; ++t) {
        const auto quad = Isa::broadcast(quad_at(codes[t] + at + i));
        INT8_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (Signed) {
            acc[t][v] = Isa::dot_add(acc[t][v], Isa::dot_weights(Isa::add_128(weights[v])), quad);
          } else {
            acc[t][v] = Isa::unsigned_add(acc[t][v], weights[v], quad);
          }
        }
      }
    }
  }
  tile.next_weights = next;
}

template <class Isa>
INT8_INLINE void add_spills(PackedTile& tile, int64_t end, int32_t (*sums)[Isa::kPackedRows]) {
  for (Spill spill = {}; std::memcpy(&spill, tile.spills, sizeof spill), spill.place < end * kLanes;
       tile.spills += sizeof spill) {
    const auto place = static_cast<uint32_t>(spill.place);
    const char* w = tile.weights + place / kLanes * Isa::kPackedRows;
    INT8_UNROLL
    for (int64_t r = 0; r < Isa::kPackedRows; r += Isa::kBytes / 4) {
      int32_t* to = sums[place % kLanes] + r;
      Isa::store(
          Isa::unsigned_add(Isa::load_sums(to), Isa::load(w + 4 * r), Isa::broadcast(spill.quad)),
          to);
    }
  }
}

// totals[token][row] = the sum as a float, or with groups the total of their scaled sums. It is a
// function of its own so that its loop has all the registers.
template <class Isa, int T, bool Grouped, bool Signed>
INT8_NOINLINE void packed_tile(PackedTile& shared, int64_t run, const float* scales,
                               float (*totals)[Isa::kPackedRows]) {
  using V = typename Isa::Vec;
  constexpr int kRows = Isa::kPackedRows;
  constexpr int kVectors = kRows * 4 / Isa::kBytes;
  PackedTile tile = shared;
  INT8_UNROLL
  for (int64_t i = 0; Grouped && i < int64_t{T} * kRows; i += kLanes)
    V::splat(0).store(totals[i / kRows] + i % kRows);
  for (int64_t group = 0; group < (Grouped ? tile.groups : 1); ++group, scales += kRows) {
    typename Isa::Sums acc[T][kVectors];
    packed_sums<Isa, T, Signed>(tile, group, group * run, (group + 1) * run, acc);
    INT8_REREAD(totals);  // or GCC keeps a second copy of them on the stack
    alignas(64) int32_t sums[T][kRows];
    INT8_UNROLL
    for (int i = 0; i < T * kVectors; ++i) {
      Isa::store(acc[i / kVectors][i % kVectors],
                 sums[i / kVectors] + i % kVectors * (Isa::kBytes / 4));
    }
    if constexpr (Isa::kSaturates && !Signed) add_spills<Isa>(tile, (group + 1) * run, sums);
    INT8_UNROLL
    for (int64_t r = 0; r < kRows; r += kLanes) {
      INT8_UNROLL
      for (int t = 0; t < T; ++t) {
        const V sum = V::load_int32(sums[t] + r);
        (Grouped ? fused(sum, V::load(scales + r), V::load(totals[t] + r)) : sum)
            .store(totals[t] + r);
      }
    }
  }
  shared.next_weights = tile.next_weights;
}

template <class Isa, int T, bool Grouped>
INT8_INLINE auto tile_kernel([[maybe_unused]] const PackedTile& tile) {
  if constexpr (Isa::kSaturates) {
    if (quad_at(tile.spills) == kSignedTile.place) return packed_tile<Isa, T, Grouped, true>;
  }
  return packed_tile<Isa, T, Grouped, false>;
}

// A strip of the workspace: kPackedRows rows of weights, then their scales as [group][row].
template <class Isa>
void pack_strip(const WeightRows& rows, int64_t first, char* strip) {
  using V = typename Isa::Vec;
  constexpr int64_t kRows = Isa::kPackedRows;
  const Weight& weight = *rows.weight;
  char* scales = strip + kRows * round_up(weight.k, kRowPadding);
  for (int64_t r = 0; r < kRows; r += kBlockRows) {
    const Block<V> block(rows, first + r, rows.end);
    interleave_rows<V>([&](int64_t i) { return block.row(i); }, weight.k, kRows, strip + 4 * r,
                       [](const V& quads) { return Isa::add_128(quads); });
    if (weight.groups > 1) {
      interleave_rows<V>([&](int64_t i) { return block.scales(i); }, 4 * weight.groups, kRows,
                         scales + 4 * r);
    }
  }
}

template <class Isa>
void multiply_strip(const WeightRows& rows, int64_t first, const Tokens& tokens,
                    const Epilogue& epilogue, PackedTile& tile) {
  using V = typename Isa::Vec;
  constexpr int kRows = Isa::kPackedRows;
  constexpr int kBlocks = kRows / kBlockRows;
  constexpr int kTokens = Isa::kPackedTokens;
  const Weight& weight = *rows.weight;
  const int64_t run = weight.k / weight.groups;
  const auto* group_scales =
      reinterpret_cast<const float*>(tile.weights + kRows * round_up(weight.k, kRowPadding));
  Output<V> outputs[kBlocks];
  V scales[kBlocks];
  for (int i = 0; i < kBlocks; ++i) {
    const Block<V> block(rows, first + i * kBlockRows, rows.end);
    outputs[i] = block.output(epilogue);
    scales[i] = block.final_scales();
  }
  for (int64_t token = 0; token < tokens.count; token += kTokens) {
    const int64_t count = lesser(kTokens, tokens.count - token);
    tile.codes = tokens.data + token * tokens.row_bytes;
    tile.offsets = tokens.offsets + token * weight.groups;
    if (Isa::kSaturates) tile.spills = tokens.spills + token * tokens.spill_bytes;
    outputs[0].template prefetch<kBlocks>(tokens.first + token, count);
    alignas(64) float totals[kTokens][kRows];
    with_constant<kTokens>(count, [&](auto size) {
      const auto kernel = weight.groups > 1 ? tile_kernel<Isa, size, true>(tile)
                                            : tile_kernel<Isa, size, false>(tile);
      kernel(tile, run, group_scales, totals);
    });
    const float* token_scales = tokens.scales + token;
    const auto finish = [&](int64_t size) INT8_INLINE_LAMBDA {
      for (int64_t i = 0; i < kBlocks; ++i) {
        outputs[i].write(tokens.first + token, size, [&, own = scales[i]](int64_t t) {
          return V::load(totals[t] + i * kBlockRows) * (V::splat(token_scales[t]) * own);
        });
      }
    };
    count == kTokens ? finish(kTokens) : finish(count);
  }
}

template <class Isa>
void packed(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue, char* workspace,
            bool is_filled) {
  constexpr int64_t kRows = Isa::kPackedRows;
  const Weight& weight = *rows.weight;
  PackedTile tile = {};
  tile.row_bytes = tokens.row_bytes;
  tile.groups = weight.groups;
  for (int64_t first = rows.begin; first < rows.end; first += kRows) {
    if (!is_filled) {
      pack_strip<Isa>(rows, first, workspace);
      tile.next_weights = address(weight.values, lesser(weight.n, first + kRows));
      tile.next_weights_end = address(weight.values, lesser(weight.n, first + 2 * kRows));
    }
    tile.weights = workspace;
    multiply_strip<Isa>(rows, first, tokens, epilogue, tile);
    workspace += kRows * packed_row_bytes(weight.k, weight.groups);
  }
}

template <class Isa>
PackedKernels packed_kernels() {
  return {Isa::kMinPackedTokens, Isa::kPackedTokens,  Isa::kPackedRows,
          Isa::kSaturates,       prepare_packed<Isa>, packed<Isa>};
}

}  // namespace int8::cpu
