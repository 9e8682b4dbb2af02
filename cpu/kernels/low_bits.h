// Reads low-bit weights as INT8, a vector at a time. Every kernel that takes them does so through
// LowBitLoader.
//
// `L` supplies a vector of bytes, in one or two lanes of 16; cpu/isa/portable.cpp describes it. A
// step takes two vectors' worth of columns. Each lane is one group of 16 columns, and lane i of
// vector j is group 2 i + j, which is the order in which bytes are interleaved.
#pragma once

#include "cpu/level_table.h"
#include "cpu/simd/memory.h"

namespace int8::cpu {

// Calls body(std::integral_constant<Format, format>).
template <class F>
static INT8_INLINE void with_low_bit_format(Format format, F body) {
  switch (format) {
    case Format::kW3: return body(std::integral_constant<Format, Format::kW3>{});
    case Format::kW4: return body(std::integral_constant<Format, Format::kW4>{});
    case Format::kW5: return body(std::integral_constant<Format, Format::kW5>{});
    default: return body(std::integral_constant<Format, Format::kW6>{});
  }
}

template <class L>
class BitPlanes {
 public:
  using U8 = typename L::U8;
  using U16 = typename L::U16;
  static constexpr int kBytes = sizeof(U8);

  // Of the even columns of a step, and of the odd ones.
  struct Codes {
    U8 even;
    U8 odd;
    INT8_INLINE Codes operator+(const Codes& other) const {
      return {even + other.even, odd + other.odd};
    }
  };

  static INT8_INLINE U8 load(const void* from) {
    U8 bytes;
    std::memcpy(&bytes, from, sizeof bytes);
    return bytes;
  }

  static INT8_INLINE Codes four_bits(const char* plane, int64_t at) {
    const U8 bytes = load(plane + at / 2);
    return {bytes & 15, U8(U16(bytes) >> 4) & 15};
  }

  // Each field times Weight, plus Bias.
  template <int Weight, int Bias>
  static INT8_INLINE Codes two_bits(const char* plane, int64_t at) {
    static constexpr Constant kWiden([](int i) { return i % 2 == 0 ? i / 2 : 128; });
    static constexpr Constant kEven([](int i) { return i % 4 * Weight + Bias; });
    static constexpr Constant kOdd([](int i) { return i / 4 % 4 * Weight + Bias; });
    const auto words =
        U16(L::lookup(L::template repeat<kBytes / 2>(plane + at / 4), load(&kWiden)));
    const U8 pairs = U8(words | words << 4) & 15;
    return {L::lookup(load(&kEven), pairs), L::lookup(load(&kOdd), pairs)};
  }

  // Weight where the bit equals Set, and otherwise 0.
  template <int Weight, bool Set>
  static INT8_INLINE Codes one_bit(const char* plane, int64_t at) {
    static constexpr Constant kSpread([](int i) { return i / 4; });
    static constexpr Constant kEven([](int i) { return 1 << (i % 4 * 2); });
    static constexpr Constant kOdd([](int i) { return 2 << (i % 4 * 2); });
    // A byte's top bit makes it negative.
    static constexpr Constant kOddWeight([](int i) { return i % 4 == 3 ? -Weight : Weight; });
    const U8 bytes = L::lookup(L::template repeat<kBytes / 4>(plane + at / 8), load(&kSpread));
    const U8 bits = Set ? bytes : ~bytes;
    return {L::with_sign(U8{} + static_cast<uint8_t>(Weight), bits & load(&kEven)),
            L::with_sign(load(&kOddWeight), bits & load(&kOdd))};
  }

 private:
  struct alignas(kBytes) Constant {
    uint8_t bytes[kBytes] = {};
    template <class F>
    constexpr explicit Constant(F byte_at) {
      for (int i = 0; i < kBytes; ++i) bytes[i] = static_cast<uint8_t>(byte_at(i));
    }
  };
};

// The unpacking function of each format. With 5 and 6 bits it gives the level itself.
template <class L, Format F>
INT8_INLINE auto codes_at(const char* row, int64_t k, int64_t at) {
  using P = BitPlanes<L>;
  if constexpr (F == Format::kW3) {
    return P::template two_bits<1, 0>(row, at) + P::template one_bit<4, true>(row + k / 4, at);
  } else if constexpr (F == Format::kW4) {
    return P::four_bits(row, at);
  } else if constexpr (F == Format::kW5) {
    return P::four_bits(row, at) + P::template one_bit<-16, false>(row + k / 2, at);
  } else {
    return P::four_bits(row, at) + P::template two_bits<16, -32>(row + k / 2, at);
  }
}

// Takes a few rows of a weight, and of those a run of up to kRunColumns columns at a time.
template <class L, Format F, int Rows>
class LowBitLoader {
 public:
  using U8 = typename L::U8;
  static constexpr int64_t kBytes = sizeof(U8);
  static constexpr int64_t kRunColumns = 4096;

  struct Step {
    U8 weights[2];
  };

  // Finds the table's entries for columns [begin, end).
  INT8_INLINE void start(const Weight& weight, LevelTable& table, const char* const* scales,
                         int64_t begin, int64_t end) {
    const int64_t count = (end - begin) / kLeastGroup;
    U8 lowest = U8{} + table.lowest;
    U8 highest = U8{} + table.highest;
    const char* runs[Rows];
    char copies[Rows][kRunColumns / kLeastGroup];
    INT8_UNROLL
    for (int r = 0; r < Rows; ++r) {
      runs[r] = scales[r] + begin / kLeastGroup;
      if (weight.group_size > kLeastGroup || count < kBytes) {
        runs[r] = spread(scales[r], weight.group_size, begin, count, copies[r]);
      }
    }
    for (int64_t i = 0; i < count; i += kBytes) {
      const int64_t at = greater(0, lesser(i, count - kBytes));
      INT8_UNROLL
      for (int r = 0; r < Rows; ++r) {
        INT8_PREFETCH(runs[r] + at + greater(kScaleLookahead, weight.group_scale.row_bytes));
        const U8 bytes = BitPlanes<L>::load(runs[r] + at);
        lowest = bytes < lowest ? bytes : lowest;
        highest = bytes > highest ? bytes : highest;
        store_entries(typename L::U16(bytes) & 255, &entries_[r][0][at / 4]);
        store_entries(typename L::U16(bytes) >> 8, &entries_[r][1][at / 4]);
      }
    }
    if (is_zero((lowest ^ table.lowest) | (highest ^ table.highest))) return;
    for (int r = 0; r < Rows; ++r) cover(table, runs[r], count);
  }

  // The INT8 weights from column `at`, which is in the run's block of 64 columns number `block`.
  INT8_INLINE Step step(const char* table, const char* row, int r, int64_t k, int64_t at,
                        int64_t block, int64_t within) const {
    const auto codes = codes_at<L, F>(row, k, at + within);
    const auto half = [&](int j) INT8_INLINE_LAMBDA {
      return levels(L::interleave(codes.even, codes.odd, j),
                    table + entries_[r][j][block] + within / 2);
    };
    return {{half(0), half(1)}};
  }

 private:
  static constexpr int64_t kScaleLookahead = 256;
  static constexpr int kEntryBytes = table_entry_bytes(F);

  // A scale for each 16 columns, filling at least a vector.
  static INT8_NOINLINE const char* spread(const char* scales, int64_t group_size, int64_t begin,
                                          int64_t count, char* out) {
    const int shift = __builtin_ctzll(group_size);
    for (int64_t i = 0; i < greater(count, kBytes); ++i) {
      out[i] = scales[(begin + lesser(i, count - 1) * kLeastGroup) >> shift];
    }
    return out;
  }

  static INT8_INLINE void store_entries(typename L::U16 pairs, uint32_t* to) {
    const auto places = L::weigh_pairs(pairs, kEntryBytes, kEntryBytes * kTablePitch);
    std::memcpy(to, &places, sizeof places);
  }

  static INT8_INLINE bool is_zero(U8 bytes) {
    uint64_t words[kBytes / 8];
    std::memcpy(words, &bytes, sizeof words);
    uint64_t any = 0;
    INT8_UNROLL
    for (const uint64_t word : words) any |= word;
    return any == 0;
  }

  static INT8_INLINE U8 levels(U8 codes, const char* entry) {
    const U8 first = BitPlanes<L>::load(entry);
    if constexpr (bits_of(F) <= 4) return L::lookup(first, codes);
    const U8 distance = L::with_sign(codes, codes);
    const U8 found = L::lookup(first, distance);
    if constexpr (F == Format::kW5) return L::with_sign(found, codes);
    // From a distance of 17, this index has its top bit set.
    return L::with_sign(found ^ L::lookup(BitPlanes<L>::load(entry + 32), distance + 111), codes);
  }

  // For each row, vector of a step, and block: the place of its entry in the table.
  alignas(64) uint32_t entries_[Rows][2][kRunColumns / kLowBitColumns];
};

template <class L, Format F>
void unpack_rows_of(const Weight& weight, int64_t first, int64_t count, const MutableMatrix& out) {
  using Loader = LowBitLoader<L, F, 1>;
  LevelTable& table = level_table(weight);
  const char* entries = table.entries;
  const int64_t k = weight.k;
  const int64_t ahead = greater(weight.values.row_bytes, 2048);
  Loader loader;
  for (int64_t i = 0; i < count; ++i) {
    const char* row = address(weight.values, first + i);
    const char* scales = address(weight.group_scale, first + i);
    char* to = address(out, i);
    for (int64_t begin = 0; begin < k; begin += Loader::kRunColumns) {
      const int64_t blocks = lesser(k - begin, Loader::kRunColumns) / kLowBitColumns;
      loader.start(weight, table, &scales, begin, begin + blocks * kLowBitColumns);
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t at = begin + block * kLowBitColumns;
        INT8_PREFETCH(row + ahead + at / 8 * bits_of(F));
        INT8_UNROLL
        for (int64_t within = 0; within < kLowBitColumns; within += 2 * Loader::kBytes) {
          L::store_in_order(loader.step(entries, row, 0, k, at, block, within).weights,
                            to + at + within);
        }
      }
    }
  }
}

// Writes `count` rows from `first` as INT8.
template <class L>
void unpack_rows(const Weight& weight, int64_t first, int64_t count, const MutableMatrix& out) {
  with_low_bit_format(weight.format,
                      [&](auto format) { unpack_rows_of<L, format>(weight, first, count, out); });
}

}  // namespace int8::cpu
