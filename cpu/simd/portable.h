// Sixteen floats in plain C++, written so that compilers vectorise it. This is also the statement
// of what the other vector types do, lane by lane.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/simd/compiler.h"

namespace int8::cpu::portable {

template <class To, class From>
INT8_INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float from_float16(uint16_t half) {
  const uint32_t magnitude = (half & 0x7FFFU) << 13U;
  const uint32_t bits = magnitude >= 0x0F800000U
                            ? magnitude | 0x7F800000U
                            : same_bits<uint32_t>(same_bits<float>(magnitude) * 0x1p112F);
  return same_bits<float>(bits | ((half & 0x8000U) << 16U));
}

inline uint16_t to_float16(float value) {
  const uint32_t sign = (same_bits<uint32_t>(value) >> 16U) & 0x8000U;
  const float magnitude = std::fabs(value);
  const auto bits = same_bits<uint32_t>(magnitude);
  uint32_t half = 0x7E00U;
  if (magnitude < 0x1p-14F) {
    // Next to 0.5, a float's last bit weighs as much as a subnormal half's.
    half = same_bits<uint32_t>(magnitude + 0.5F) - same_bits<uint32_t>(0.5F);
  } else if (magnitude < 65520.0F) {
    half = (bits - (112U << 23U) + 0xFFFU + ((bits >> 13U) & 1U)) >> 13U;
  } else if (!std::isnan(value)) {
    half = 0x7C00U;
  }
  return static_cast<uint16_t>(sign | half);
}

inline uint16_t to_bfloat16(float value) {
  const auto bits = same_bits<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  return static_cast<uint16_t>(std::isnan(value) ? 0x7FC0U : rounded);
}

struct Vec {
  float lane[kLanes];

  template <class F>
  static INT8_INLINE Vec each(F value_of) {
    Vec out;
    for (int i = 0; i < kLanes; ++i) out.lane[i] = value_of(i);
    return out;
  }
  template <class T, class F>
  static INT8_INLINE Vec read(const void* from, F convert) {
    T raw[kLanes];
    std::memcpy(raw, from, sizeof raw);
    return each([&](int i) { return static_cast<float>(convert(raw[i])); });
  }
  template <class T, class F>
  INT8_INLINE void write(void* to, F convert) const {
    T raw[kLanes];
    for (int i = 0; i < kLanes; ++i) raw[i] = static_cast<T>(convert(lane[i]));
    std::memcpy(to, raw, sizeof raw);
  }
  // Adding and subtracting 1.5 x 2^23 rounds half to even, for magnitudes below 2^22.
  static INT8_INLINE float nearest(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

  static Vec splat(float value) {
    return each([=](int) { return value; });
  }
  static Vec load(const void* from) {
    return read<float>(from, [](float value) { return value; });
  }
  static Vec load_float16(const void* from) { return read<uint16_t>(from, from_float16); }
  static Vec load_bfloat16(const void* from) {
    return read<uint16_t>(from, [](uint32_t bits) { return same_bits<float>(bits << 16U); });
  }
  static Vec load_int8(const void* from) {
    return read<int8_t>(from, [](int8_t code) { return code; });
  }
  static Vec load_int32(const void* from) {
    return read<int32_t>(from, [](int32_t sum) { return sum; });
  }
  void store(void* to) const { std::memcpy(to, lane, sizeof lane); }
  void store_float16(void* to) const { write<uint16_t>(to, to_float16); }
  void store_bfloat16(void* to) const { write<uint16_t>(to, to_bfloat16); }
  // The lanes must be finite and round to at most 127 in magnitude.
  void store_int8(void* to) const { write<int8_t>(to, nearest); }

  [[nodiscard]] float first() const { return lane[0]; }
  // Lane i takes the value of lane i ^ Distance.
  template <int Distance>
  [[nodiscard]] Vec exchange() const {
    return each([&](int i) { return lane[i ^ Distance]; });
  }

  friend Vec operator+(const Vec& a, const Vec& b) {
    return each([&](int i) { return a.lane[i] + b.lane[i]; });
  }
  friend Vec operator-(const Vec& a, const Vec& b) {
    return each([&](int i) { return a.lane[i] - b.lane[i]; });
  }
  friend Vec operator*(const Vec& a, const Vec& b) {
    return each([&](int i) { return a.lane[i] * b.lane[i]; });
  }
  friend Vec operator/(const Vec& a, const Vec& b) {
    return each([&](int i) { return a.lane[i] / b.lane[i]; });
  }
  // a * b + c, rounded once.
  friend Vec fused(const Vec& a, const Vec& b, const Vec& c) {
    return each([&](int i) { return std::fma(a.lane[i], b.lane[i], c.lane[i]); });
  }
  // a * b + c, rounded once or twice, whichever is faster.
  friend Vec mul_add(const Vec& a, const Vec& b, const Vec& c) {
#ifdef FP_FAST_FMAF
    return fused(a, b, c);
#else
    return a * b + c;
#endif
  }
  // Both return b where either is NaN.
  friend Vec min(const Vec& a, const Vec& b) {
    return each([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
  }
  friend Vec max(const Vec& a, const Vec& b) {
    return each([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
  }
  friend Vec abs(const Vec& a) {
    return each([&](int i) { return std::fabs(a.lane[i]); });
  }
  // Compares bit patterns: among values without a sign bit, NaN beats infinity beats all others.
  friend Vec max_bits(const Vec& a, const Vec& b) {
    return each([&](int i) {
      const auto left = same_bits<int32_t>(a.lane[i]);
      const auto right = same_bits<int32_t>(b.lane[i]);
      return same_bits<float>(left > right ? left : right);
    });
  }
  // Moves each lane's low nine bits into the sign and exponent.
  friend Vec low_bits_to_exponent(const Vec& a) {
    return each([&](int i) { return same_bits<float>(same_bits<uint32_t>(a.lane[i]) << 23U); });
  }

  // Only moves bits, so it serves integers too.
  static void transpose(Vec (&rows)[kLanes]) {
    uint32_t bits[kLanes][kLanes];
    std::memcpy(bits, rows, sizeof bits);
    for (int i = 0; i < kLanes; ++i) {
      for (int j = 0; j < kLanes; ++j) std::memcpy(&rows[i].lane[j], &bits[j][i], sizeof(float));
    }
  }
};

}  // namespace int8::cpu::portable
