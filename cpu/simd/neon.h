// Sixteen floats in four NEON registers. portable.h says what each operation does.
#pragma once

#include <arm_neon.h>

#include "cpu/backend.h"
#include "cpu/simd/compiler.h"

// CMake defines INT8_ISA for each file, so that no two sets of compiler flags share a type.
namespace int8::cpu::INT8_ISA {

// As bytes, which may have any alignment and alias anything.
INT8_INLINE uint8x16_t load_128(const void* from, int64_t index = 0) {
  return vld1q_u8(static_cast<const uint8_t*>(from) + 16 * index);
}
INT8_INLINE uint8x8_t load_64(const void* from, int64_t index) {
  return vld1_u8(static_cast<const uint8_t*>(from) + 8 * index);
}
INT8_INLINE void store_128(void* to, uint8x16_t bytes, int64_t index = 0) {
  vst1q_u8(static_cast<uint8_t*>(to) + 16 * index, bytes);
}

struct Vec {
  float32x4_t quarter[4];

  template <class F>
  static INT8_INLINE Vec each(F quarter_of) {
    return {{quarter_of(0), quarter_of(1), quarter_of(2), quarter_of(3)}};
  }
  template <class F>
  INT8_INLINE void store_halves(void* to, F narrow) const {
    INT8_UNROLL
    for (int64_t i = 0; i < 2; ++i) {
      store_128(
          to,
          vreinterpretq_u8_u16(vcombine_u16(narrow(quarter[2 * i]), narrow(quarter[2 * i + 1]))),
          i);
    }
  }

  static Vec splat(float value) {
    return each([=](int) { return vdupq_n_f32(value); });
  }
  static Vec load(const void* from) {
    return each([=](int i) { return vreinterpretq_f32_u8(load_128(from, i)); });
  }
  static Vec load_float16(const void* from) {
    return each([=](int i) { return vcvt_f32_f16(vreinterpret_f16_u8(load_64(from, i))); });
  }
  static Vec load_bfloat16(const void* from) {
    return each([=](int i) {
      return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(load_64(from, i)), 16));
    });
  }
  static Vec load_int8(const void* from) {
    return each([=](int i) {
      const int16x8_t words = vmovl_s8(vreinterpret_s8_u8(load_64(from, i / 2)));
      return vcvtq_f32_s32(i % 2 == 0 ? vmovl_s16(vget_low_s16(words)) : vmovl_high_s16(words));
    });
  }
  static Vec load_int32(const void* from) {
    return each([=](int i) { return vcvtq_f32_s32(vreinterpretq_s32_u8(load_128(from, i))); });
  }
  void store(void* to) const {
    INT8_UNROLL
    for (int i = 0; i < 4; ++i) store_128(to, vreinterpretq_u8_f32(quarter[i]), i);
  }
  void store_float16(void* to) const {
    store_halves(to, [](float32x4_t v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); });
  }
  void store_bfloat16(void* to) const {
    store_halves(to, [](float32x4_t v) {
      const uint32x4_t bits = vreinterpretq_u32_f32(v);
      const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
      const uint32x4_t sum = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7FFF)), odd);
      return vshrn_n_u32(vbslq_u32(vceqq_f32(v, v), sum, vdupq_n_u32(0x7FC00000)), 16);
    });
  }
  void store_int8(void* to) const {
    const auto words = [&](int i) {
      return vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(quarter[i])), vcvtnq_s32_f32(quarter[i + 1]));
    };
    store_128(to, vreinterpretq_u8_s8(vmovn_high_s16(vmovn_s16(words(0)), words(2))));
  }

  [[nodiscard]] float first() const { return vgetq_lane_f32(quarter[0], 0); }
  template <int Distance>
  [[nodiscard]] Vec exchange() const {
    return each([&](int i) {
      if constexpr (Distance == 1) return vrev64q_f32(quarter[i]);
      if constexpr (Distance == 2) return vextq_f32(quarter[i], quarter[i], 2);
      return quarter[i ^ (Distance / 4)];
    });
  }

  friend Vec operator+(Vec a, Vec b) {
    return each([&](int i) { return vaddq_f32(a.quarter[i], b.quarter[i]); });
  }
  friend Vec operator-(Vec a, Vec b) {
    return each([&](int i) { return vsubq_f32(a.quarter[i], b.quarter[i]); });
  }
  friend Vec operator*(Vec a, Vec b) {
    return each([&](int i) { return vmulq_f32(a.quarter[i], b.quarter[i]); });
  }
  friend Vec operator/(Vec a, Vec b) {
    return each([&](int i) { return vdivq_f32(a.quarter[i], b.quarter[i]); });
  }
  friend Vec fused(Vec a, Vec b, Vec c) {
    return each([&](int i) { return vfmaq_f32(c.quarter[i], a.quarter[i], b.quarter[i]); });
  }
  friend Vec mul_add(Vec a, Vec b, Vec c) { return fused(a, b, c); }
  // NEON's own minimum and maximum would return a NaN from either side.
  friend Vec min(Vec a, Vec b) {
    return each([&](int i) {
      return vbslq_f32(vcltq_f32(a.quarter[i], b.quarter[i]), a.quarter[i], b.quarter[i]);
    });
  }
  friend Vec max(Vec a, Vec b) {
    return each([&](int i) {
      return vbslq_f32(vcgtq_f32(a.quarter[i], b.quarter[i]), a.quarter[i], b.quarter[i]);
    });
  }
  friend Vec abs(Vec a) {
    return each([&](int i) { return vabsq_f32(a.quarter[i]); });
  }
  friend Vec max_bits(Vec a, Vec b) {
    return each([&](int i) {
      return vreinterpretq_f32_s32(
          vmaxq_s32(vreinterpretq_s32_f32(a.quarter[i]), vreinterpretq_s32_f32(b.quarter[i])));
    });
  }
  friend Vec low_bits_to_exponent(Vec a) {
    return each([&](int i) {
      return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.quarter[i]), 23));
    });
  }
  // Each lane's four bytes are those lanes of a, b, c and d, rounded. Only INT8 attention needs it.
  friend Vec pack_quads(Vec a, Vec b, Vec c, Vec d) {
    return each([&](int i) {
      const auto pair = [i](Vec low, Vec high) {
        return vsliq_n_s32(vcvtnq_s32_f32(low.quarter[i]), vcvtnq_s32_f32(high.quarter[i]), 8);
      };
      return vreinterpretq_f32_s32(vsliq_n_s32(pair(a, b), pair(c, d), 16));
    });
  }

  // As sixteen squares of 4 x 4. Only moves bits, so it serves integers too.
  static INT8_INLINE void transpose(Vec (&rows)[kLanes]) {
    Vec transposed[kLanes];
    INT8_UNROLL
    for (int64_t square = 0; square < 16; ++square) {
      const Vec* from = rows + square / 4 * 4;
      const int64_t column = square % 4;
      const float32x4x2_t even = vzipq_f32(from[0].quarter[column], from[2].quarter[column]);
      const float32x4x2_t odd = vzipq_f32(from[1].quarter[column], from[3].quarter[column]);
      INT8_UNROLL
      for (int i = 0; i < 4; ++i) {
        transposed[4 * column + i].quarter[square / 4] =
            vzipq_f32(even.val[i / 2], odd.val[i / 2]).val[i % 2];
      }
    }
    INT8_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = transposed[i];
  }
};

}  // namespace int8::cpu::INT8_ISA
