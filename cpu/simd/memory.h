// Loads and stores of any dtype and of partial vectors, for every vector type V.
#pragma once

#include <cstring>
#include <type_traits>

#include "cpu/backend.h"
#include "cpu/simd/compiler.h"

namespace int8::cpu {

// Calls body(std::integral_constant<DType, dtype>), so that its loops need not ask again.
template <class F>
static INT8_INLINE void with_float_type(DType dtype, F body) {
  if (dtype == DType::kFloat32) return body(std::integral_constant<DType, DType::kFloat32>{});
  if (dtype == DType::kFloat16) return body(std::integral_constant<DType, DType::kFloat16>{});
  body(std::integral_constant<DType, DType::kBFloat16>{});
}

template <class V>
INT8_INLINE V load_whole(const void* from, DType dtype) {
  if (dtype == DType::kFloat32) return V::load(from);
  if (dtype == DType::kBFloat16) return V::load_bfloat16(from);
  return dtype == DType::kFloat16 ? V::load_float16(from) : V::load_int8(from);
}

template <class V>
INT8_INLINE void store_whole(const V& value, void* to, DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return value.store(to);
    case DType::kBFloat16: return value.store_bfloat16(to);
    case DType::kFloat16: return value.store_float16(to);
    case DType::kInt8: return value.store_int8(to);
  }
}

// Reads the next vector of the `left` elements that remain. Lanes past the end are zero.
template <class V>
INT8_INLINE V load(const void* from, DType dtype, int64_t left) {
  if (left >= kLanes) return load_whole<V>(from, dtype);
  float tail[kLanes] = {};
  std::memcpy(tail, from, left * element_bytes(dtype));
  return load_whole<V>(tail, dtype);
}

template <class V>
INT8_INLINE void store(const V& value, void* to, DType dtype, int64_t left) {
  if (left >= kLanes) return store_whole(value, to, dtype);
  float tail[kLanes];
  store_whole(value, tail, dtype);
  std::memcpy(to, tail, left * element_bytes(dtype));
}

// The value in the lanes that a load of `left` elements fills, and zero in the others.
template <class V>
INT8_INLINE V within(const V& value, int64_t left) {
  if (left >= kLanes) return value;
  float lanes[kLanes];
  value.store(lanes);
  return load<V>(lanes, DType::kFloat32, left);
}

template <class V>
INT8_INLINE V load(const Matrix& matrix, int64_t row, int64_t column, int64_t left) {
  return load<V>(address(matrix, row, column), matrix.dtype, left);
}

template <class V>
INT8_INLINE void store(const V& value, const MutableMatrix& matrix, int64_t row, int64_t column,
                       int64_t left) {
  store(value, address(matrix, row, column), matrix.dtype, left);
}

static INT8_INLINE float float_at(const char* bytes) {
  float value = 0;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

static INT8_INLINE float weight_scale(const Weight& weight, int64_t row, int64_t group) {
  return float_at(weight.scale.data + row * weight.scale.row_bytes + group * 4);
}

}  // namespace int8::cpu
