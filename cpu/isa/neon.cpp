// NEON with the dot-product extension. It has run only under emulation, so nothing here is tuned.
// sdot multiplies signed by signed bytes, so there is no offset.
#include "cpu/simd/neon.h"

#include "cpu/kernels/make_backend.h"

namespace int8::cpu {
namespace {

// portable.cpp says what each operation does.
struct OneLane {
  using U8 = uint8x16_t;
  using U16 = uint16x8_t;

  template <int Count>
  static INT8_INLINE U8 repeat(const char* from) {
    uint64_t word = 0;
    std::memcpy(&word, from, Count);
    return vreinterpretq_u8_u64(vdupq_n_u64(word));
  }
  static U8 lookup(U8 table, U8 index) { return vqtbl1q_u8(table, index & 0x8F); }
  static U8 interleave(U8 a, U8 b, int half) {
    return half == 0 ? vzip1q_u8(a, b) : vzip2q_u8(a, b);
  }
  static U8 with_sign(U8 a, U8 b) {
    const int8x16_t sign = vreinterpretq_s8_u8(b);
    return vmulq_u8(a, vsubq_u8(vcltzq_s8(sign), vcgtzq_s8(sign)));
  }
  static uint32x4_t weigh_pairs(U16 pairs, int first, int second) {
    const uint32x4_t both = vreinterpretq_u32_u16(pairs);
    return vmlaq_n_u32(vmulq_n_u32(both & 0xFFFF, first), both >> 16, second);
  }
  static void store_in_order(const U8 (&step)[2], char* to) { std::memcpy(to, step, sizeof step); }
};

struct Neon {
  using Lanes = OneLane;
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
  static constexpr bool kSaturates = false;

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

Backend make_neon() { return make_backend<Neon>(low_bit_kernels<Neon>()); }

}  // namespace int8::cpu
