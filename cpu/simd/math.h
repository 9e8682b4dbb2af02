// Reductions and activation functions, for every vector type V.
#pragma once

#include <cmath>

#include "cpu/simd/compiler.h"

namespace int8::cpu {

// Combines the lanes in one fixed order, so that every instruction set rounds alike.
template <class V, class F>
INT8_INLINE float reduce(V v, F combine) {
  v = combine(v, v.template exchange<8>());
  v = combine(v, v.template exchange<4>());
  v = combine(v, v.template exchange<2>());
  return combine(v, v.template exchange<1>()).first();
}

template <class V>
INT8_INLINE float sum_lanes(const V& v) {
  return reduce(v, [](const V& a, const V& b) { return a + b; });
}

template <class V>
INT8_INLINE float largest_lane(const V& v) {
  return reduce(v, [](const V& a, const V& b) { return max(a, b); });
}

template <class V, int Terms>
INT8_INLINE V polynomial(const V& x, const float (&highest_first)[Terms]) {
  V sum = V::splat(highest_first[0]);
  INT8_UNROLL
  for (int i = 1; i < Terms; ++i) sum = mul_add(sum, x, V::splat(highest_first[i]));
  return sum;
}

// e^x within 3e-7 relative, for x above -87. It is 0 from -88 down, infinite from 88.4 up, and
// keeps NaN.
template <class V>
INT8_INLINE V exponential(V x) {
  x = min(V::splat(89.0F), max(V::splat(-88.0F), x));
  // x = n ln 2 + r. Adding kShift rounds to a whole n and leaves n + 127 in the low bits.
  constexpr float kShift = 0x1.8p23F + 127;
  const V shifted = mul_add(x, V::splat(1.44269504F), V::splat(kShift));
  const V n = shifted - V::splat(kShift);
  const V r = mul_add(n, V::splat(2.12194440e-4F), mul_add(n, V::splat(-0.693359375F), x));
  constexpr float kTaylor[] = {1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1, 1};
  return polynomial(r, kTaylor) * low_bits_to_exponent(shifted);
}

// e^x within 1e-4 relative, for x from -87 to 0. It is 0 from -88 down, and keeps NaN.
template <class V>
INT8_INLINE V rough_exponential(V x) {
  x = max(V::splat(-88.0F), x);
  constexpr float kShift = 0x1.8p23F + 127;
  const V shifted = mul_add(x, V::splat(1.44269504F), V::splat(kShift));
  const V fraction = mul_add(x, V::splat(1.44269504F), V::splat(kShift) - shifted);
  constexpr float kPowerOfTwo[] = {0.0551717F, 0.2426111F, 0.6932610F, 0.9999281F};  // minimax
  return polynomial(fraction, kPowerOfTwo) * low_bits_to_exponent(shifted);
}

// Within 5e-7 for |x| up to 1e4. It has period pi, so x = n pi + r with |r| at most pi / 2.
template <class V>
INT8_INLINE V sine_squared(const V& x) {
  const V shift = V::splat(0x1.8p23F);
  const V n = mul_add(x, V::splat(0.318309886F), shift) - shift;
  V r = mul_add(n, V::splat(-3.140625F), x);
  r = mul_add(n, V::splat(-9.67502594e-4F), r);
  r = mul_add(n, V::splat(-1.50995799e-7F), r);
  constexpr float kTaylor[] = {-1 / 39916800.0F, 1 / 362880.0F, -1 / 5040.0F,
                               1 / 120.0F,       -1 / 6.0F,     1};
  const V sine = polynomial(r * r, kTaylor) * r;
  return min(V::splat(1), sine * sine);
}

template <class V>
INT8_INLINE V silu(const V& x) {
  return x / (V::splat(1) + exponential(V::splat(0) - x));
}

// gamma tanh(alpha x) + beta, with the tanh within 2e-7.
template <class V>
INT8_INLINE V dynamic_tanh(const V& x, const V& alpha, const V& gamma, const V& beta) {
  const V one = V::splat(1);
  return mul_add(one - V::splat(2) / (one + exponential((x + x) * alpha)), gamma, beta);
}

// 0.5 x (1 + tanh u) equals x / (1 + e^(-2u)).
template <class V>
INT8_INLINE V gelu_tanh(const V& x) {
  constexpr float kSlope = -1.59576912F;  // -2 sqrt(2 / pi)
  const V exponent = x * mul_add(x * x, V::splat(kSlope * 0.044715F), V::splat(kSlope));
  return x / (V::splat(1) + exponential(exponent));
}

// max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, with erfc from Abramowitz and Stegun, formula 7.1.26.
template <class V>
INT8_INLINE V gelu(const V& x) {
  constexpr float kErfc[] = {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F,
                             0.254829592F};
  const V t = V::splat(1) / mul_add(abs(x), V::splat(0.3275911F * 0.70710678F), V::splat(1));
  const V erfc = polynomial(t, kErfc) * t * exponential(x * x * V::splat(-0.5F));
  return max(V::splat(0), x) - abs(x) * V::splat(0.5F) * erfc;
}

}  // namespace int8::cpu
