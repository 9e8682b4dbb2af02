// AVX-512 VNNI. vpdpbusd multiplies unsigned by signed bytes, so 128 is added to one side: to the
// codes in the panel form, where that is done once for all rows, and otherwise to the weights.
#include "cpu/kernels/make_backend.h"
#include "cpu/simd/avx512.h"

namespace int8::cpu {
namespace {

struct Avx512Vnni {
  using Vec = INT8_ISA::Vec;
  using Bytes = __m512i;  // kBytes codes or weights
  // Accumulators. Under the 64-bit lanes of __m512i, GCC would copy each one around every use.
  using Sums = int32_t __attribute__((vector_size(64)));
  static constexpr int kBytes = 64;

  // The tiles fill the 32 registers. The crossover was measured on Zen 5, by benchmarks/linear.py.
  static constexpr int64_t kMaxDotTokens = 12;
  static constexpr int64_t kMaxWideDotTokens = 6;
  static constexpr int kDotTokens = 6;
  static constexpr int kFloatRows = 4;
  static constexpr int kFloatTokens = 6;
  static constexpr int kConvRows = 8;
  static constexpr int kConvVectors = 3;
  static constexpr int kAttentionRows = 6;
  static constexpr int kInt8AttentionRows = 6;
  static constexpr int kAttentionVectors = 4;
  static constexpr int kPanelTokens = 48;
  static constexpr int panel_rows(int /*width*/) { return 8; }
  static constexpr int64_t kMinPackedTokens = 128;
  static constexpr int kPackedTokens = 6;
  static constexpr int kPackedRows = 64;
  static constexpr bool kSigned = false;     // dot_add multiplies signed by signed bytes
  static constexpr bool kSaturates = false;  // unsigned_add needs large pairs of codes split

  static Bytes load(const char* from) { return _mm512_loadu_si512(from); }
  // Fewer than kBytes bytes, then zeros.
  static Bytes load_first(const char* from, int64_t count) {
    return _mm512_maskz_loadu_epi8((uint64_t{1} << static_cast<uint64_t>(count)) - 1, from);
  }
  static Sums sums_of(int32_t value) { return Sums(_mm512_set1_epi32(value)); }
  static Sums load_sums(const int32_t* from) { return Sums(_mm512_loadu_si512(from)); }
  static void store(Sums sums, int32_t* to) { _mm512_storeu_si512(to, __m512i(sums)); }
  // Makes the compiler forget what it knows of a register.
  template <class T>
  static void hide(T& value) {
    asm volatile("" : "+v"(value));
  }

  static INT8_INLINE Sums unsigned_add(Sums sums, Bytes unsigned_bytes, Bytes signed_bytes) {
    return Sums(_mm512_dpbusd_epi32(__m512i(sums), unsigned_bytes, signed_bytes));
  }
  static Bytes add_128(Bytes bytes) { return _mm512_xor_si512(bytes, _mm512_set1_epi8(-128)); }

  static Vec add_128(Vec quads) { return Vec::from_bits(add_128(quads.bits())); }
  static Bytes broadcast(int32_t quad) { return _mm512_set1_epi32(quad); }

  static Bytes dot_weights(Bytes weights) { return add_128(weights); }
  static Sums dot_add(Sums sums, Bytes weights, Bytes codes) {
    return unsigned_add(sums, weights, codes);
  }
  // out[i] = the sum of the lanes of sums[i], minus the offset, with wrap-around.
  static INT8_INLINE void sum_four(const Sums (&sums)[4], int32_t offset, int32_t* out) {
    const auto pairs = [](__m512i a, __m512i b) {
      return _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
    };
    const __m512i front = pairs(__m512i(sums[0]), __m512i(sums[1]));
    const __m512i back = pairs(__m512i(sums[2]), __m512i(sums[3]));
    const __m512i all =
        _mm512_add_epi32(_mm512_unpacklo_epi64(front, back), _mm512_unpackhi_epi64(front, back));
    const __m256i half =
        _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
    const __m128i total =
        _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    _mm_storeu_epi32(out, _mm_sub_epi32(total, _mm_set1_epi32(offset)));
  }
};

}  // namespace

Backend make_avx512_vnni() { return make_backend<Avx512Vnni>(avx512_low_bit_kernels()); }

}  // namespace int8::cpu
