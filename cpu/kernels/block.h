// What the forms of the product share: a block of kBlockRows weight rows, and its epilogue.
#pragma once

#include <type_traits>

#include "cpu/simd/memory.h"

namespace int8::cpu {

// Calls body(std::integral_constant<int, count>), for a count from 1 to Max.
template <int Max, class F>
static INT8_INLINE void with_constant(int64_t count, F body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

// Cache lines that are still to be prefetched.
struct Lines {
  const char* next = nullptr;
  int64_t step = 0;
  int64_t count = 0;
};

// The epilogue of up to kBlockRows columns.
template <class V>
class Output {
 public:
  Output() = default;
  INT8_INLINE Output(const Epilogue& e, int64_t column, int64_t count)
      // Adding -0 changes no value.
      : bias_(e.bias.data == nullptr ? V::splat(-0.0F) : load<V>(e.bias, 0, column, count)),
        gain_(e.residual_scale.data == nullptr ? V::splat(1)
                                               : load<V>(e.residual_scale, 0, column, count)),
        y_(from_column(e.y, column)),
        residual_(from_column(e.residual, column)),
        count_(count) {}

  // Takes product_of(t), the results for token first + t.
  template <class F>
  INT8_INLINE void write(int64_t first, int64_t tokens, F product_of) const {
    const auto store_all = [&](DType dtype, int64_t count) INT8_INLINE_LAMBDA {
      const V bias = bias_;
      const int64_t y_bytes = y_.row_bytes;
      char* y = y_.data + first * y_bytes;
      if (residual_.data == nullptr) {
        for (int64_t t = 0; t < tokens; ++t, y += y_bytes)
          store(product_of(t) + bias, y, dtype, count);
        return;
      }
      const V gain = gain_;
      const Matrix residual = residual_;
      const char* from = residual.data + first * residual.row_bytes;
      for (int64_t t = 0; t < tokens; ++t, y += y_bytes, from += residual.row_bytes) {
        store(load<V>(from, residual.dtype, count) + (product_of(t) + bias) * gain, y, dtype,
              count);
      }
    };
    // Constant arguments give each common case a loop without branches.
    if (count_ < kBlockRows) return store_all(y_.dtype, count_);
    with_float_type(y_.dtype, [&](auto type) INT8_INLINE_LAMBDA { store_all(type, kBlockRows); });
  }

  // Prefetches the lines that write() will touch, in this block and the Blocks - 1 after it.
  template <int Blocks>
  INT8_INLINE void prefetch(int64_t first, int64_t tokens) const {
    const auto ask = [&](const auto& matrix) INT8_INLINE_LAMBDA {
      const char* row = matrix.data + first * matrix.row_bytes;
      const int64_t step = kBlockRows * element_bytes(matrix.dtype);
      for (int64_t t = 0; t < tokens; ++t, row += matrix.row_bytes) {
        INT8_UNROLL
        for (int i = 0; i < Blocks; ++i) INT8_PREFETCH_L2(row + i * step);
      }
    };
    ask(y_);
    if (residual_.data != nullptr) ask(residual_);
  }

 private:
  template <class Byte>
  static BasicMatrix<Byte> from_column(const BasicMatrix<Byte>& matrix, int64_t column) {
    return {matrix.data == nullptr ? nullptr : address(matrix, 0, column), matrix.dtype,
            matrix.row_bytes};
  }

  V bias_;
  V gain_;
  MutableMatrix y_;
  Matrix residual_;
  int64_t count_ = 0;
};

template <class V>
class Block {
 public:
  // The rows from `first` up to `end` or the weight's own end, which may leave none.
  Block(const WeightRows& rows, int64_t first, int64_t end)
      : weight_(*rows.weight),
        first_(lesser(first, weight_.n - 1)),
        count_(greater(0, lesser(kBlockRows, lesser(end, weight_.n) - first))),
        column_(rows.column + first_) {}

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] const char* row(int64_t i) const { return address(weight_.values, row_index(i)); }
  [[nodiscard]] const char* scales(int64_t i) const { return address(weight_.scale, row_index(i)); }
  [[nodiscard]] const char* group_scales(int64_t i) const {
    return address(weight_.group_scale, row_index(i));
  }
  [[nodiscard]] float scale(int64_t i, int64_t group) const {
    return weight_scale(weight_, row_index(i), group);
  }

  // What is left to multiply by after the sums, one lane for each row. Group scales are spent.
  [[nodiscard]] V final_scales() const {
    if (weight_.groups > 1) return V::splat(1);
    if (weight_.scale.row_bytes == 0) return V::splat(scale(0, 0));
    return load<V>(address(weight_.scale, first_), DType::kFloat32, count_);
  }

  INT8_INLINE void prefetch_vectors(const Epilogue& epilogue) const {
    if (weight_.format != Format::kFloat) INT8_PREFETCH(scales(kBlockRows - 1));
    if (epilogue.bias.data != nullptr) INT8_PREFETCH(address(epilogue.bias, 0, column_ + count_));
  }

  // The lines of the output or the residual that the epilogue will touch: one a token, all far
  // apart.
  template <class Byte>
  [[nodiscard]] Lines lines(const BasicMatrix<Byte>& matrix, int64_t first, int64_t tokens) const {
    if (matrix.data == nullptr) return {};
    return {address(matrix, first, column_ + count_ - 1), matrix.row_bytes, tokens};
  }

  [[nodiscard]] INT8_INLINE Output<V> output(const Epilogue& epilogue) const {
    return {epilogue, column_, count_};
  }

 private:
  // Past the end a row is repeated, so that tiles need no tail; the output drops the repeats.
  [[nodiscard]] int64_t row_index(int64_t i) const { return lesser(first_ + i, weight_.n - 1); }

  const Weight& weight_;
  int64_t first_;
  int64_t count_;
  int64_t column_;
};

}  // namespace int8::cpu
