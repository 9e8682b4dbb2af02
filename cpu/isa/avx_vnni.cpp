// AVX-VNNI: the integer steps of avx512_vnni.cpp, in 16 registers of half the width.
#include "cpu/isa/avx2.h"
#include "cpu/kernels/make_backend.h"

namespace int8::cpu {
namespace {

struct AvxVnni : INT8_ISA::Integers256 {
  // The crossovers were measured on Zen 5, by benchmarks/linear.py.
  static constexpr int64_t kMaxDotTokens = 12;
  static constexpr int64_t kMaxWideDotTokens = 10;
  static constexpr int kDotTokens = 3;
  static constexpr int kInt8AttentionRows = 6;
  static constexpr int kAttentionVectors = 1;
  static constexpr int kPanelTokens = 16;
  static constexpr int panel_rows(int /*width*/) { return 4; }
  static constexpr int64_t kMinPackedTokens = 24;
  static constexpr int kPackedTokens = 6;
  static constexpr int kPackedRows = 16;
  static constexpr bool kSigned = false;
  static constexpr bool kSaturates = false;

  static INT8_INLINE Sums unsigned_add(Sums sums, Bytes unsigned_bytes, Bytes signed_bytes) {
    return Sums(_mm256_dpbusd_avx_epi32(__m256i(sums), unsigned_bytes, signed_bytes));
  }
  static Bytes dot_weights(Bytes weights) { return add_128(weights); }
  static Sums dot_add(Sums sums, Bytes weights, Bytes codes) {
    return unsigned_add(sums, weights, codes);
  }
};

}  // namespace

Backend with_avx_vnni(Backend backend) {
  use_integer_kernels<AvxVnni>(backend);
  return backend;
}

}  // namespace int8::cpu
