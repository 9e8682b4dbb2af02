// The integer steps that every instruction set with vectors of 256 bits shares.
#pragma once

#include <cstring>

#include "cpu/simd/avx2.h"

namespace int8::cpu::INT8_ISA {

// portable.cpp says what each operation does.
struct TwoLanes {
  using U8 = uint8_t __attribute__((vector_size(32)));
  using U16 = uint16_t __attribute__((vector_size(32)));

  template <int Count>
  static INT8_INLINE U8 repeat(const char* from) {
    if constexpr (Count == 16) return U8(_mm256_broadcastsi128_si256(load_128(from, 0)));
    int64_t word = 0;
    std::memcpy(&word, from, sizeof word);
    return U8(_mm256_set1_epi64x(word));
  }
  static U8 lookup(U8 table, U8 index) {
    return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
  }
  static U8 interleave(U8 a, U8 b, int half) {
    return U8(half == 0 ? _mm256_unpacklo_epi8(__m256i(a), __m256i(b))
                        : _mm256_unpackhi_epi8(__m256i(a), __m256i(b)));
  }
  static U8 with_sign(U8 a, U8 b) { return U8(_mm256_sign_epi8(__m256i(a), __m256i(b))); }
  static __m256i weigh_pairs(U16 pairs, int first, int second) {
    return _mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi32(first | second << 16));
  }
  static void store_in_order(const U8 (&step)[2], char* to) {
    store_256(to, _mm256_permute2x128_si256(__m256i(step[0]), __m256i(step[1]), 0x20), 0);
    store_256(to, _mm256_permute2x128_si256(__m256i(step[0]), __m256i(step[1]), 0x31), 1);
  }
};

struct Integers256 {
  using Lanes = TwoLanes;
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

#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)
struct Vnni256 : Integers256 {
  static constexpr bool kSigned = false;
  static constexpr bool kSaturates = false;

  static INT8_INLINE Sums unsigned_add(Sums sums, Bytes unsigned_bytes, Bytes signed_bytes) {
#ifdef __AVX512VNNI__
    return Sums(_mm256_dpbusd_epi32(__m256i(sums), unsigned_bytes, signed_bytes));
#else
    return Sums(_mm256_dpbusd_avx_epi32(__m256i(sums), unsigned_bytes, signed_bytes));
#endif
  }
  static Bytes dot_weights(Bytes weights) { return add_128(weights); }
  static Sums dot_add(Sums sums, Bytes weights, Bytes codes) {
    return unsigned_add(sums, weights, codes);
  }
};
#endif

}  // namespace int8::cpu::INT8_ISA
