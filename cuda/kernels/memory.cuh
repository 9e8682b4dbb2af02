// Loads and stores of any dtype, and reductions over a warp. A lane works on a run of 16
// consecutive values, in 16-byte accesses where the address allows.
#pragma once

#include <cmath>

#include "cuda/platform.cuh"

namespace int8::cuda {

inline constexpr int kRun = 16;
inline constexpr int64_t kChunk = int64_t{32} * kRun;  // what a warp covers at once
using Run = float[kRun];

struct alignas(16) Words {
  uint32_t word[4];
};

INT8_DEVICE int lane_index() { return thread_index() % 32; }
INT8_DEVICE int warp_index() { return thread_index() / 32; }

INT8_DEVICE bool is_aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

template <class T>
INT8_DEVICE const T& as(const char* pointer) {
  return *reinterpret_cast<const T*>(pointer);
}

template <class T>
INT8_DEVICE T& as(char* pointer) {
  return *reinterpret_cast<T*>(pointer);
}

// In one fixed order, and every lane gets the same result.
INT8_DEVICE float warp_sum(float value) {
  INT8_UNROLLED
  for (int distance = 16; distance > 0; distance /= 2) value += exchange(value, distance);
  return value;
}

INT8_DEVICE uint32_t warp_max(uint32_t value) {
  INT8_UNROLLED
  for (int distance = 16; distance > 0; distance /= 2) {
    const uint32_t other = exchange(value, distance);
    value = other > value ? other : value;
  }
  return value;
}

// `bits` holds one element in its low end.
INT8_DEVICE float widen(uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat32) return float_from_bits(bits);
  if (dtype == DType::kBFloat16) return float_from_bits(bits << 16U);
  if (dtype == DType::kFloat16) return from_float16(static_cast<uint16_t>(bits));
  return static_cast<int8_t>(bits);
}

INT8_DEVICE uint32_t narrow(float value, DType dtype) {
  if (dtype == DType::kFloat32) return float_bits(value);
  return dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
}

INT8_DEVICE float load_one(const Matrix& matrix, int64_t row, int64_t column) {
  const char* from = address(matrix, row, column);
  if (matrix.dtype == DType::kFloat32) return as<float>(from);
  return widen(matrix.dtype == DType::kInt8 ? as<uint8_t>(from) : as<uint16_t>(from), matrix.dtype);
}

INT8_DEVICE void store_one(float value, char* to, DType dtype) {
  if (dtype == DType::kFloat32) {
    as<float>(to) = value;
  } else {
    as<uint16_t>(to) = static_cast<uint16_t>(narrow(value, dtype));
  }
}

// The 16 bytes from `from`, of which `left` exist. The others are zero.
INT8_DEVICE Words load_words(const char* from, int64_t left) {
  if (left >= 16 && is_aligned(from, 16)) return as<Words>(from);
  Words words = {};
  if (left <= 0) return words;
  INT8_UNROLLED
  for (int i = 0; i < 16; ++i) {
    if (i < left) words.word[i / 4] |= uint32_t{as<uint8_t>(from + i)} << (8U * (i % 4));
  }
  return words;
}

INT8_DEVICE void store_words(const Words& words, char* to, int64_t left) {
  if (left >= 16 && is_aligned(to, 16)) {
    as<Words>(to) = words;
    return;
  }
  INT8_UNROLLED
  for (int i = 0; i < 16; ++i) {
    if (i < left) as<uint8_t>(to + i) = static_cast<uint8_t>(words.word[i / 4] >> (8U * (i % 4)));
  }
}

template <DType Type, int Bytes = element_bytes(Type)>
INT8_DEVICE void load_run_of(const char* from, int64_t left, Run& values) {
  Words words[Bytes];
  INT8_UNROLLED
  for (int64_t i = 0; i < Bytes; ++i) words[i] = load_words(from + 16 * i, left * Bytes - 16 * i);
  INT8_UNROLLED
  for (int i = 0; i < kRun; ++i) {
    const int byte = i * Bytes;
    values[i] = widen(words[byte / 16].word[byte / 4 % 4] >> (8U * (byte % 4)), Type);
  }
}

// Values past the `left` that remain are zero. `left` may be negative.
INT8_DEVICE void load_run(const Matrix& matrix, int64_t row, int64_t column, int64_t left,
                          Run& values) {
  const char* from = address(matrix, row, column);
  switch (matrix.dtype) {
    case DType::kFloat32: return load_run_of<DType::kFloat32>(from, left, values);
    case DType::kFloat16: return load_run_of<DType::kFloat16>(from, left, values);
    case DType::kBFloat16: return load_run_of<DType::kBFloat16>(from, left, values);
    case DType::kInt8: return load_run_of<DType::kInt8>(from, left, values);
  }
}

template <DType Type, int Bytes = element_bytes(Type)>
INT8_DEVICE void store_run_of(const Run& values, char* to, int64_t left) {
  Words words[Bytes] = {};
  INT8_UNROLLED
  for (int i = 0; i < kRun; ++i) {
    const int byte = i * Bytes;
    words[byte / 16].word[byte / 4 % 4] |= narrow(values[i], Type) << (8U * (byte % 4));
  }
  INT8_UNROLLED
  for (int64_t i = 0; i < Bytes; ++i) store_words(words[i], to + 16 * i, left * Bytes - 16 * i);
}

INT8_DEVICE void store_run(const Run& values, const MutableMatrix& matrix, int64_t row,
                           int64_t column, int64_t left) {
  char* to = address(matrix, row, column);
  if (matrix.dtype == DType::kFloat32) return store_run_of<DType::kFloat32>(values, to, left);
  if (matrix.dtype == DType::kFloat16) return store_run_of<DType::kFloat16>(values, to, left);
  store_run_of<DType::kBFloat16>(values, to, left);
}

}  // namespace int8::cuda
