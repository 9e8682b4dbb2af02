// The two products of tiled attention. Both broadcast 32-bit words of the left side against vectors
// of the right side. A step says what a word is: one float, or four INT8 codes.
#pragma once

#include "cpu/kernels/block.h"
#include "cpu/kernels/interleave.h"

namespace int8::cpu {

template <class Isa>
struct FloatStep {
  using Vec = typename Isa::Vec;
  using Operand = Vec;
  using Sums = Vec;
  static constexpr int kValuesInWord = 1;
  static constexpr int kRows = Isa::kAttentionRows;
  static constexpr int kVectors = Isa::kAttentionVectors;

  static INT8_INLINE Sums zero() { return Vec::splat(0); }
  static INT8_INLINE Operand load(const float* words) { return Vec::load(words); }
  static INT8_INLINE void add(Sums& sums, const float* word, const Operand& right) {
    sums = mul_add(Vec::splat(*word), right, sums);
  }
  static INT8_INLINE Vec to_floats(const Sums& sums) { return sums; }
};

// The left codes are 0 to 127, and the right ones -127 to 127. So the left side is valid both as
// signed and as unsigned bytes, and no pair of products saturates 16 bits.
template <class Isa>
struct Int8Step {
  static constexpr int kParts = 4 * kLanes / Isa::kBytes;
  using Vec = typename Isa::Vec;
  struct Operand {
    typename Isa::Bytes part[kParts];
  };
  struct Sums {
    typename Isa::Sums part[kParts];
  };
  static constexpr int kValuesInWord = 4;
  static constexpr int kRows = Isa::kInt8AttentionRows;
  static constexpr int kVectors = Isa::kAttentionVectors;

  static INT8_INLINE Sums zero() {
    Sums sums;
    INT8_UNROLL
    for (auto& part : sums.part) part = Isa::sums_of(0);
    return sums;
  }
  static INT8_INLINE Operand load(const float* words) {
    Operand right;
    INT8_UNROLL
    for (int i = 0; i < kParts; ++i) {
      right.part[i] = Isa::load(reinterpret_cast<const char*>(words) + i * Isa::kBytes);
    }
    return right;
  }
  static INT8_INLINE void add(Sums& sums, const float* word, const Operand& right) {
    const auto left = Isa::broadcast(quad_at(reinterpret_cast<const char*>(word)));
    INT8_UNROLL
    for (int i = 0; i < kParts; ++i) {
      if constexpr (Isa::kSigned) {
        sums.part[i] = Isa::dot_add(sums.part[i], left, right.part[i]);
      } else {
        sums.part[i] = Isa::unsigned_add(sums.part[i], left, right.part[i]);
      }
    }
  }
  static INT8_INLINE Vec to_floats(const Sums& sums) {
    alignas(64) int32_t lanes[kLanes];
    INT8_UNROLL
    for (int i = 0; i < kParts; ++i) Isa::store(sums.part[i], lanes + i * (kLanes / kParts));
    return Vec::load_int32(lanes);
  }
};

// Words at data[i * row + j * column].
struct Strided {
  const float* data;
  int64_t row;
  int64_t column;
};

// What becomes of row i of a product: out = kept[i] out + gains[i] product.
enum class Finish : uint8_t { kStore, kScale, kAccumulate };
struct Factors {
  const float* kept;
  const float* gains;
};

// `count` rows, at most a tile's. It is a function of its own so as to have all the registers.
template <class Step, int Vectors, Finish kFinish>
INT8_NOINLINE void product_tile(Strided a, int64_t first, int64_t count, int64_t depth,
                                const float* b, int64_t b_row, float* out, int64_t columns,
                                Factors factors) {
  using V = typename Step::Vec;
  constexpr int kRows = Step::kRows;
  const float* rows[kRows];
  typename Step::Sums acc[kRows][Vectors];
  INT8_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = a.data + (first + lesser(r, count - 1)) * a.row;
    INT8_UNROLL
    for (int v = 0; v < Vectors; ++v) acc[r][v] = Step::zero();
  }
  for (int64_t at = 0; depth > 0; --depth, at += a.column, b += b_row) {
    typename Step::Operand right[Vectors];
    INT8_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = Step::load(b + v * kLanes);
    INT8_UNROLL
    for (int r = 0; r < kRows; ++r) {
      INT8_UNROLL
      for (int v = 0; v < Vectors; ++v) Step::add(acc[r][v], rows[r] + at, right[v]);
    }
  }
  INT8_UNROLL
  for (int i = 0; i < kRows * Vectors; ++i) {
    const int64_t row = first + i / Vectors;
    if (row >= first + count) break;
    float* to = out + row * columns + i % Vectors * kLanes;
    const V product = Step::to_floats(acc[i / Vectors][i % Vectors]);
    if constexpr (kFinish == Finish::kStore) {
      product.store(to);
    } else if constexpr (kFinish == Finish::kScale) {
      (product * V::splat(factors.gains[row])).store(to);
    } else {
      mul_add(V::load(to), V::splat(factors.kept[row]), product * V::splat(factors.gains[row]))
          .store(to);
    }
  }
}

// The product of a, [rows, depth], and b, [depth, columns], into out, [rows, columns]. The columns
// are a multiple of kLanes.
template <class Step, Finish kFinish>
void multiply_small(Strided a, int64_t rows, int64_t depth, const float* b, int64_t b_row,
                    int64_t columns, float* out, Factors factors = {}) {
  for (int64_t column = 0; column < columns; column += Step::kVectors * kLanes) {
    with_constant<Step::kVectors>((columns - column) / kLanes, [&](auto vectors) {
      for (int64_t row = 0; row < rows; row += Step::kRows) {
        product_tile<Step, vectors, kFinish>(a, row, rows - row, depth, b + column, b_row,
                                             out + column, columns, factors);
      }
    });
  }
}

}  // namespace int8::cpu
