// Sixteen floats in two AVX2 registers. portable.h says what each operation does.
#pragma once

#include <immintrin.h>

#include "cpu/backend.h"
#include "cpu/simd/compiler.h"

// CMake defines INT8_ISA for each file, so that no two sets of compiler flags share a type.
namespace int8::cpu::INT8_ISA {

INT8_INLINE __m256i as_bits(__m256 value) { return _mm256_castps_si256(value); }
INT8_INLINE __m256 as_floats(__m256i bits) { return _mm256_castsi256_ps(bits); }
INT8_INLINE __m128i load_128(const void* from, int index) {
  return _mm_loadu_si128(static_cast<const __m128i_u*>(from) + index);
}
INT8_INLINE __m256i load_256(const void* from, int index = 0) {
  return _mm256_loadu_si256(static_cast<const __m256i_u*>(from) + index);
}
INT8_INLINE void store_256(void* to, __m256i bits, int index = 0) {
  _mm256_storeu_si256(static_cast<__m256i_u*>(to) + index, bits);
}

// Each lane's bfloat16, in its low half.
INT8_INLINE __m256i to_bfloat16(__m256 value) {
  const __m256i bits = as_bits(value);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
  const __m256i is_nan = as_bits(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
  return _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(0x7FC0), is_nan);
}

INT8_INLINE void transpose_8x8(__m256 (&rows)[8]) {
  INT8_UNROLL
  for (int base = 0; base < 8; base += 4) {
    __m256* quad = rows + base;
    const __m256 a = _mm256_unpacklo_ps(quad[0], quad[1]);
    const __m256 b = _mm256_unpackhi_ps(quad[0], quad[1]);
    const __m256 c = _mm256_unpacklo_ps(quad[2], quad[3]);
    const __m256 d = _mm256_unpackhi_ps(quad[2], quad[3]);
    quad[0] = _mm256_shuffle_ps(a, c, 0x44);
    quad[1] = _mm256_shuffle_ps(a, c, 0xEE);
    quad[2] = _mm256_shuffle_ps(b, d, 0x44);
    quad[3] = _mm256_shuffle_ps(b, d, 0xEE);
  }
  INT8_UNROLL
  for (int i = 0; i < 4; ++i) {
    const __m256 left = _mm256_permute2f128_ps(rows[i], rows[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(rows[i], rows[i + 4], 0x31);
    rows[i] = left;
  }
}

struct Vec {
  __m256 half[2];

  template <class F>
  static INT8_INLINE Vec each(F half_of) {
    return {{half_of(0), half_of(1)}};
  }

  static Vec splat(float value) {
    return each([=](int) { return _mm256_set1_ps(value); });
  }
  static Vec load(const void* from) {
    return each([=](int i) { return as_floats(load_256(from, i)); });
  }
  static Vec load_float16(const void* from) {
    return each([=](int i) { return _mm256_cvtph_ps(load_128(from, i)); });
  }
  static Vec load_bfloat16(const void* from) {
    return each([=](int i) {
      return as_floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from, i)), 16));
    });
  }
  static Vec load_int8(const void* from) {
    const __m128i codes = load_128(from, 0);
    return {{_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes)),
             _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_srli_si128(codes, 8)))}};
  }
  static Vec load_int32(const void* from) {
    return each([=](int i) { return _mm256_cvtepi32_ps(load_256(from, i)); });
  }
  void store(void* to) const {
    store_256(to, as_bits(half[0]), 0);
    store_256(to, as_bits(half[1]), 1);
  }
  void store_float16(void* to) const {
    store_256(to, _mm256_setr_m128i(_mm256_cvtps_ph(half[0], _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph(half[1], _MM_FROUND_TO_NEAREST_INT)));
  }
  void store_bfloat16(void* to) const {
    const __m256i packed = _mm256_packus_epi32(to_bfloat16(half[0]), to_bfloat16(half[1]));
    store_256(to, _mm256_permute4x64_epi64(packed, 0xD8));
  }
  void store_int8(void* to) const {
    const __m256i words = _mm256_permute4x64_epi64(
        _mm256_packs_epi32(_mm256_cvtps_epi32(half[0]), _mm256_cvtps_epi32(half[1])), 0xD8);
    _mm_storeu_si128(
        static_cast<__m128i_u*>(to),
        _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }

  [[nodiscard]] float first() const { return _mm256_cvtss_f32(half[0]); }
  template <int Distance>
  [[nodiscard]] Vec exchange() const {
    return each([&](int i) {
      if constexpr (Distance == 1) return _mm256_permute_ps(half[i], 0xB1);
      if constexpr (Distance == 2) return _mm256_permute_ps(half[i], 0x4E);
      if constexpr (Distance == 4) return _mm256_permute2f128_ps(half[i], half[i], 1);
      return half[1 - i];
    });
  }

  friend Vec operator+(Vec a, Vec b) {
    return each([&](int i) { return _mm256_add_ps(a.half[i], b.half[i]); });
  }
  friend Vec operator-(Vec a, Vec b) {
    return each([&](int i) { return _mm256_sub_ps(a.half[i], b.half[i]); });
  }
  friend Vec operator*(Vec a, Vec b) {
    return each([&](int i) { return _mm256_mul_ps(a.half[i], b.half[i]); });
  }
  friend Vec operator/(Vec a, Vec b) {
    return each([&](int i) { return _mm256_div_ps(a.half[i], b.half[i]); });
  }
  friend Vec fused(Vec a, Vec b, Vec c) {
    return each([&](int i) { return _mm256_fmadd_ps(a.half[i], b.half[i], c.half[i]); });
  }
  friend Vec mul_add(Vec a, Vec b, Vec c) { return fused(a, b, c); }
  friend Vec min(Vec a, Vec b) {
    return each([&](int i) { return _mm256_min_ps(a.half[i], b.half[i]); });
  }
  friend Vec max(Vec a, Vec b) {
    return each([&](int i) { return _mm256_max_ps(a.half[i], b.half[i]); });
  }
  friend Vec abs(Vec a) {
    return each([&](int i) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0F), a.half[i]); });
  }
  friend Vec max_bits(Vec a, Vec b) {
    return each(
        [&](int i) { return as_floats(_mm256_max_epi32(as_bits(a.half[i]), as_bits(b.half[i]))); });
  }
  friend Vec low_bits_to_exponent(Vec a) {
    return each([&](int i) { return as_floats(_mm256_slli_epi32(as_bits(a.half[i]), 23)); });
  }
  // Each lane's four bytes are those lanes of a, b, c and d, rounded. Only INT8 attention needs it.
  friend Vec pack_quads(Vec a, Vec b, Vec c, Vec d) {
    const __m256i order =
        _mm256_broadcastsi128_si256(_mm_setr_epi32(0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703));
    return each([&](int i) {
      const auto words = [i](Vec low, Vec high) {
        return _mm256_packs_epi32(_mm256_cvtps_epi32(low.half[i]),
                                  _mm256_cvtps_epi32(high.half[i]));
      };
      return as_floats(_mm256_shuffle_epi8(_mm256_packs_epi16(words(a, b), words(c, d)), order));
    });
  }

  // Only moves bits, so it serves integers too.
  static INT8_INLINE void transpose(Vec (&rows)[kLanes]) {
    __m256 quarters[2][2][8];
    INT8_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      quarters[i / 8][0][i % 8] = rows[i].half[0];
      quarters[i / 8][1][i % 8] = rows[i].half[1];
    }
    INT8_UNROLL
    for (int i = 0; i < 4; ++i) transpose_8x8(quarters[i / 2][i % 2]);
    INT8_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = {{quarters[0][i / 8][i % 8], quarters[1][i / 8][i % 8]}};
    }
  }
};

}  // namespace int8::cpu::INT8_ISA
