// Sixteen floats in one AVX-512 register. portable.h says what each operation does.
#pragma once

#include <immintrin.h>

#include "cpu/backend.h"
#include "cpu/simd/compiler.h"

// CMake defines INT8_ISA for each file, so that no two sets of compiler flags share a type.
namespace int8::cpu::INT8_ISA {

struct Vec {
  __m512 v;

  static Vec from_bits(__m512i bits) { return {_mm512_castsi512_ps(bits)}; }
  [[nodiscard]] __m512i bits() const { return _mm512_castps_si512(v); }

  static Vec splat(float value) { return {_mm512_set1_ps(value)}; }
  static Vec load(const void* from) { return {_mm512_loadu_ps(from)}; }
  static Vec load_float16(const void* from) { return {_mm512_cvtph_ps(_mm256_loadu_epi16(from))}; }
  static Vec load_bfloat16(const void* from) {
    return from_bits(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(from)), 16));
  }
  static Vec load_int8(const void* from) {
    return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_epi8(from)))};
  }
  static Vec load_int32(const void* from) { return {_mm512_cvtepi32_ps(_mm512_loadu_si512(from))}; }
  void store(void* to) const { _mm512_storeu_ps(to, v); }
  void store_float16(void* to) const {
    _mm256_storeu_epi16(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
  void store_bfloat16(void* to) const {
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits(), 16), _mm512_set1_epi32(1));
    const __m512i sum = _mm512_add_epi32(_mm512_add_epi32(bits(), _mm512_set1_epi32(0x7FFF)), odd);
    const __mmask16 ordered = _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q);
    const __m512i upper = _mm512_mask_srli_epi32(_mm512_set1_epi32(0x7FC0), ordered, sum, 16);
    _mm256_storeu_epi16(to, _mm512_cvtepi32_epi16(upper));
  }
  void store_int8(void* to) const {
    _mm_storeu_epi8(to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(v)));
  }

  [[nodiscard]] float first() const { return _mm512_cvtss_f32(v); }
  template <int Distance>
  [[nodiscard]] Vec exchange() const {
    constexpr int kOrder = Distance == 1 || Distance == 4 ? 0xB1 : 0x4E;
    if constexpr (Distance < 4) return {_mm512_permute_ps(v, kOrder)};
    return {_mm512_shuffle_f32x4(v, v, kOrder)};
  }

  friend Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.v, b.v)}; }
  friend Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.v, b.v)}; }
  friend Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.v, b.v)}; }
  friend Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.v, b.v)}; }
  friend Vec fused(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
  friend Vec mul_add(Vec a, Vec b, Vec c) { return fused(a, b, c); }
  friend Vec min(Vec a, Vec b) { return {_mm512_min_ps(a.v, b.v)}; }
  friend Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.v, b.v)}; }
  friend Vec abs(Vec a) { return {_mm512_abs_ps(a.v)}; }
  friend Vec max_bits(Vec a, Vec b) { return from_bits(_mm512_max_epi32(a.bits(), b.bits())); }
  friend Vec low_bits_to_exponent(Vec a) { return from_bits(_mm512_slli_epi32(a.bits(), 23)); }
  // Each lane's four bytes are those lanes of a, b, c and d, rounded. Only INT8 attention needs it.
  friend Vec pack_quads(Vec a, Vec b, Vec c, Vec d) {
    const __m512i order = _mm512_setr4_epi32(0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703);
    const auto words = [](Vec low, Vec high) {
      return _mm512_packs_epi32(_mm512_cvtps_epi32(low.v), _mm512_cvtps_epi32(high.v));
    };
    return from_bits(_mm512_shuffle_epi8(_mm512_packs_epi16(words(a, b), words(c, d)), order));
  }

  // Four perfect shuffles transpose sixteen rows. Only moves bits, so it serves integers too.
  static INT8_INLINE void transpose(Vec (&rows)[kLanes]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    INT8_UNROLL
    for (int round = 0; round < 4; ++round) {
      Vec next[kLanes];
      INT8_UNROLL
      for (int64_t i = 0; i < 8; ++i) {
        next[2 * i].v = _mm512_permutex2var_ps(rows[i].v, low, rows[i + 8].v);
        next[2 * i + 1].v = _mm512_permutex2var_ps(rows[i].v, high, rows[i + 8].v);
      }
      INT8_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
    }
  }
};

}  // namespace int8::cpu::INT8_ISA
