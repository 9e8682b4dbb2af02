// Weights of 3 to 6 bits, which ComfyUI calls W4A8 and its kin.
//
// A code picks a level, from a codebook or else from the integers around zero. The level times its
// group's float8 scale, rounded, is an INT8 weight, and from there on the product is INT8's. A row
// is one or two bit planes, the low bits first. Each plane fills its bytes from their lowest bit.
#pragma once

#include <cstring>

#include "core/problems.h"

namespace int8 {

inline constexpr Format kLowBitFormats[] = {Format::kW3, Format::kW4, Format::kW5, Format::kW6};
inline constexpr int64_t kLowBitColumns = 64;  // K is a multiple of this
inline constexpr int64_t kLeastGroup = 16;
inline constexpr int64_t kLargestGroup = 256;
inline constexpr int kMaxLevels = 64;

static constexpr int bits_of(Format format) { return static_cast<int>(format); }
static constexpr bool is_low_bit(Format format) {
  return format != Format::kFloat && format != Format::kInt8;
}
static constexpr int low_plane_bits(Format format) { return format == Format::kW3 ? 2 : 4; }
static constexpr bool has_two_planes(Format format) {
  return is_low_bit(format) && bits_of(format) > low_plane_bits(format);
}

// The bytes of a row of k values.
static constexpr int64_t stored_bytes(Format format, DType dtype, int64_t k) {
  return is_low_bit(format) ? k * bits_of(format) / 8 : k * element_bytes(dtype);
}

// Float8 e4m3. Its two NaNs, which no reader of files lets through, count as 480 and -480.
static inline float float8_value(int byte) {
  const int exponent = byte / 8 % 16;
  const int units = exponent == 0 ? byte % 8 : (8 + byte % 8) << (exponent - 1);
  return static_cast<float>(byte < 128 ? units : -units) * 0x1p-9F;
}

static inline float level_of(Format format, const Matrix& codebook, int code) {
  auto level = static_cast<float>(code - (1 << (bits_of(format) - 1)));
  if (codebook.data != nullptr) std::memcpy(&level, address(codebook, 0, code), sizeof level);
  return level;
}

static inline int int8_level(float level, int scale_byte) {
  return static_cast<int>(nearbyintf(fminf(fmaxf(level * float8_value(scale_byte), -127), 127)));
}

}  // namespace int8
