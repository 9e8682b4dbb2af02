// AVX2. vpmaddubsw saturates if either side is offset by 128, so it gets |w| and the codes with w's
// sign instead. A pair of products then stays within 2 x 128 x 127, which 16 bits hold.
#include "cpu/simd/avx2.h"
#include "cpu/kernels/make_backend.h"

namespace int8::cpu {
namespace {

struct Avx2 {
  using Vec = avx2::Vec;
  using Bytes = __m256i;
  using Sums = __m256i;
  static constexpr int kBytes = 32;

  // The tiles fill the 16 registers. The crossover was measured on Zen 5, by benchmarks/linear.py.
  static constexpr int64_t kMaxDotTokens = 14;
  static constexpr int64_t kMaxBurdenedDotTokens = 12;
  static constexpr int kDotTokens = 2;
  static constexpr int kFloatRows = 2;
  static constexpr int kFloatTokens = 2;
  static constexpr int kConvRows = 6;
  static constexpr int kConvVectors = 1;
  static constexpr int kWindowRows = 6;
  static constexpr int kWindowVectors = 1;
  static constexpr int kPanelTokens = 32;
  static constexpr int panel_rows(int width) { return width == 16 ? 4 : 2; }
  static constexpr int kPanelOffset = 0;

  struct Weights {
    Bytes sign;
    Bytes magnitude;
  };

  static Bytes load(const char* from) { return avx2::load_256(from); }
  static Bytes load_first(const char* from, int64_t count) {
    char bytes[kBytes] = {};
    std::memcpy(bytes, from, count);
    return load(bytes);
  }
  static Sums sums_of(int32_t value) { return _mm256_set1_epi32(value); }
  static Sums load_sums(const int32_t* from) { return avx2::load_256(from); }
  static void store(Sums sums, int32_t* to) { avx2::store_256(to, sums); }
  static void hide(__m256i& value) { asm volatile("" : "+x"(value)); }

  static Weights dot_weights(Bytes weights) { return {weights, _mm256_abs_epi8(weights)}; }
  static INT8_INLINE Sums dot_add(Sums sums, const Weights& weights, Bytes codes) {
    const Bytes pairs =
        _mm256_maddubs_epi16(weights.magnitude, _mm256_sign_epi8(codes, weights.sign));
    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    hide(sums);  // or GCC reorders the sums, and runs out of registers
    return sums;
  }
  static INT8_INLINE void sum_four(const Sums (&sums)[4], int32_t offset, int32_t* out) {
    const Sums all =
        _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
    const __m128i total =
        _mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    const __m128i exact = _mm_sub_epi32(total, _mm_set1_epi32(offset));
    std::memcpy(out, &exact, sizeof exact);
  }

  static Vec panel_codes(Vec quads) { return quads; }
  static Weights panel_weights(int32_t quad) { return dot_weights(_mm256_set1_epi32(quad)); }
  static Sums panel_add(Sums sums, const Weights& weights, Bytes codes) {
    return dot_add(sums, weights, codes);
  }
};

}  // namespace

constexpr Backend kAvx2 = make_backend<Avx2>("avx2");

}  // namespace int8::cpu
