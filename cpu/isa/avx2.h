// The integer steps that AVX2 and AVX-VNNI share.
#pragma once

#include <cstring>

#include "cpu/simd/avx2.h"

namespace int8::cpu::INT8_ISA {

struct Integers256 {
  using Vec = INT8_ISA::Vec;
  using Bytes = __m256i;
  // Under the 64-bit lanes of __m256i, GCC would copy each accumulator around every use.
  using Sums = int32_t __attribute__((vector_size(32)));
  static constexpr int kBytes = 32;

  static Bytes load(const char* from) { return load_256(from); }
  static Bytes load_first(const char* from, int64_t count) {
    char bytes[kBytes] = {};
    std::memcpy(bytes, from, count);
    return load(bytes);
  }
  static Bytes broadcast(int32_t quad) { return _mm256_set1_epi32(quad); }
  static Sums sums_of(int32_t value) { return Sums(broadcast(value)); }
  static Sums load_sums(const int32_t* from) { return Sums(load_256(from)); }
  static void store(Sums sums, int32_t* to) { store_256(to, __m256i(sums)); }
  template <class T>
  static void hide(T& value) {
    asm volatile("" : "+x"(value));
  }

  static Bytes add_128(Bytes bytes) { return _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)); }
  static Vec add_128(Vec quads) {
    return Vec::each([&](int i) { return as_floats(add_128(as_bits(quads.half[i]))); });
  }
  static INT8_INLINE void sum_four(const Sums (&sums)[4], int32_t offset, int32_t* out) {
    const auto pairs = [](Sums a, Sums b) { return _mm256_hadd_epi32(__m256i(a), __m256i(b)); };
    const __m256i all = _mm256_hadd_epi32(pairs(sums[0], sums[1]), pairs(sums[2], sums[3]));
    const __m128i total =
        _mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    const __m128i exact = _mm_sub_epi32(total, _mm_set1_epi32(offset));
    std::memcpy(out, &exact, sizeof exact);
  }
};

}  // namespace int8::cpu::INT8_ISA
