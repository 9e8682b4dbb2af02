// NEON with the dot-product extension. It has run only under emulation, so nothing here is tuned.
// sdot multiplies signed by signed bytes, so there is no offset.
#include "cpu/simd/neon.h"

#include "cpu/kernels/make_backend.h"

namespace int8::cpu {
namespace {

struct Neon {
  using Vec = INT8_ISA::Vec;
  using Bytes = int8x16_t;
  using Sums = int32x4_t;
  static constexpr int kBytes = 16;

  // The tiles fit the 32 registers, of which a Vec takes four.
  static constexpr int64_t kMaxDotTokens = 12;
  static constexpr int64_t kMaxWideDotTokens = 10;
  static constexpr int kDotTokens = 4;
  static constexpr int kFloatRows = 2;
  static constexpr int kFloatTokens = 2;
  static constexpr int kConvRows = 6;
  static constexpr int kConvVectors = 1;
  static constexpr int kAttentionRows = 6;
  static constexpr int kInt8AttentionRows = 6;
  static constexpr int kAttentionVectors = 1;
  static constexpr int kPanelTokens = 16;
  static constexpr int panel_rows(int /*width*/) { return 4; }
  static constexpr int kPackedTokens = 0;
  static constexpr bool kSigned = true;

  static Bytes load(const char* from) { return vreinterpretq_s8_u8(INT8_ISA::load_128(from)); }
  static Bytes load_first(const char* from, int64_t count) {
    char bytes[kBytes] = {};
    std::memcpy(bytes, from, count);
    return load(bytes);
  }
  static Bytes broadcast(int32_t quad) { return vreinterpretq_s8_s32(vdupq_n_s32(quad)); }
  static Sums sums_of(int32_t value) { return vdupq_n_s32(value); }
  static Sums load_sums(const int32_t* from) { return vld1q_s32(from); }
  static void store(Sums sums, int32_t* to) { vst1q_s32(to, sums); }
  template <class T>
  static void hide(T& value) {
    asm volatile("" : "+w"(value));
  }

  static Bytes dot_weights(Bytes weights) { return weights; }
  static Sums dot_add(Sums sums, Bytes weights, Bytes codes) {
    return vdotq_s32(sums, weights, codes);
  }
  static void sum_four(const Sums (&sums)[4], int32_t offset, int32_t* out) {
    const Sums totals = vpaddq_s32(vpaddq_s32(sums[0], sums[1]), vpaddq_s32(sums[2], sums[3]));
    store(vsubq_s32(totals, sums_of(offset)), out);
  }
};

}  // namespace

Backend make_neon() { return make_backend<Neon>(); }

}  // namespace int8::cpu
