// AVX2. vpmaddubsw saturates if a pair of products passes 16 bits. Both forms add 128 to the
// weights, and split the rare pair of codes that could then saturate. Where such pairs are common,
// or tokens few, they spend one more instruction to give it |w|, and the codes with w's sign.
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
  // Above zero for each pair whose sum, times 255, is more than 16 bits hold.
  static Bytes excess(Bytes codes) {
    const Bytes pairs = _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), codes));
    return _mm256_subs_epu16(pairs, _mm256_set1_epi16(128));
  }
  // A bit for the first code of each such pair.
  static uint64_t large_pairs(Bytes codes) {
    return static_cast<uint32_t>(
        _mm256_movemask_epi8(_mm256_cmpgt_epi8(excess(codes), _mm256_setzero_si256())));
  }
  // A bit for each quad with such a pair.
  static uint64_t large_quads(Bytes codes) {
    return _mm256_movemask_ps(
        _mm256_castsi256_ps(_mm256_cmpgt_epi32(excess(codes), _mm256_setzero_si256())));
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

Backend make_avx2() { return make_backend<Avx2>(low_bit_kernels<Avx2>()); }

}  // namespace int8::cpu
