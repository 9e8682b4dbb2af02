// AVX-VNNI: the integer steps of avx512_vnni.cpp, in 16 registers of half the width.
#include "cpu/isa/avx2.h"
#include "cpu/kernels/make_backend.h"

namespace int8::cpu {
namespace {

struct AvxVnni : INT8_ISA::Vnni256 {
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
};

}  // namespace

Backend with_avx_vnni(Backend backend) {
  use_integer_kernels<AvxVnni>(backend);
  backend.low_bits = low_bit_kernels<AvxVnni>();
  return backend;
}

}  // namespace int8::cpu
