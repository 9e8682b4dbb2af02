// AVX2. vpmaddubsw saturates if a pair of products passes 16 bits, and both forms prevent that.
// The dot form gives it |w|, and the codes with w's sign. The packed form saves that instruction:
// it adds 128 to the weights, and splits the rare pair of codes that could saturate. Where such
// pairs are common, it multiplies as the dot form does.
#include "cpu/isa/avx2.h"

#include "cpu/kernels/make_backend.h"

namespace int8::cpu {
namespace {

struct Avx2 : INT8_ISA::Integers256 {
  // The tiles fill the 16 registers. The crossover was measured on Zen 5, by benchmarks/linear.py.
  static constexpr int64_t kMaxDotTokens = 8;
  static constexpr int64_t kMaxWideDotTokens = 8;
  static constexpr int kDotTokens = 2;
  static constexpr int kFloatRows = 2;
  static constexpr int kFloatTokens = 2;
  static constexpr int kConvRows = 6;
  static constexpr int kConvVectors = 1;
  static constexpr int kAttentionRows = 6;
  static constexpr int kInt8AttentionRows = 4;
  static constexpr int kAttentionVectors = 1;
  static constexpr int kPanelTokens = 0;
  static constexpr int64_t kMinPackedTokens = 0;
  static constexpr int kPackedTokens = 4;
  static constexpr int kPackedRows = 16;
  static constexpr bool kSigned = false;
  static constexpr bool kSaturates = true;

  static INT8_INLINE Sums unsigned_add(Sums sums, Bytes unsigned_bytes, Bytes signed_bytes) {
    const Bytes pairs = _mm256_maddubs_epi16(unsigned_bytes, signed_bytes);
    sums = Sums(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
    hide(sums);  // or GCC reorders the sums, and runs out of registers
    return sums;
  }
  // A bit for each quad with a pair whose sum, times 255, is more than 16 bits hold.
  static uint64_t large_quads(Bytes codes) {
    const Bytes pairs = _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), codes));
    const Bytes excess = _mm256_subs_epu16(pairs, _mm256_set1_epi16(128));
    return _mm256_movemask_ps(
        _mm256_castsi256_ps(_mm256_cmpgt_epi32(excess, _mm256_setzero_si256())));
  }

  struct Weights {
    Bytes sign;
    Bytes magnitude;
  };
  static Weights dot_weights(Bytes weights) { return {weights, _mm256_abs_epi8(weights)}; }
  static INT8_INLINE Sums dot_add(Sums sums, const Weights& weights, Bytes codes) {
    return unsigned_add(sums, weights.magnitude, _mm256_sign_epi8(codes, weights.sign));
  }
};

}  // namespace

Backend make_avx2() { return make_backend<Avx2>(); }

}  // namespace int8::cpu
