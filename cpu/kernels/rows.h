// Work on one row of floats: the prologue, the rotation, the quantiser and their inverse.
#pragma once

#include <cmath>

#include "cpu/simd/math.h"
#include "cpu/simd/memory.h"

namespace int8::cpu {

// butterfly(), with the same roundings, among lanes that are Stride apart.
template <int Stride, class V>
INT8_INLINE V butterfly_lanes(const V& v) {
  const V other = v.template exchange<Stride>();
  return (v + other) + (v - other).template exchange<2 * Stride>();
}

// The stages of the rotation from stride 64 up, in place.
template <class V>
void rotate_far(float* row, int64_t k, int64_t group) {
  for (int64_t stride = 64; stride < group; stride *= 4) {
    for (float* run = row; run < row + k; run += 4 * stride) {
      for (float* at = run; at < run + stride; at += kLanes) {
        V v[4] = {V::load(at), V::load(at + stride), V::load(at + 2 * stride),
                  V::load(at + 3 * stride)};
        butterfly(v[0], v[1], v[2], v[3]);
        INT8_UNROLL
        for (int i = 0; i < 4; ++i) v[i].store(at + i * stride);
      }
    }
  }
}

// Writes value_at(column, left) for a row of k values, with each run of `group` multiplied by H,
// then zeros up to the padded length. The normalising factor comes first: it is a power of two, so
// it is exact, and the sums that follow then stay in range.
template <class V, class F>
INT8_INLINE void fill_rotated(float* out, int64_t k, int64_t group, F value_at) {
  const V factor = V::splat(1 / sqrtf(static_cast<float>(greater(group, 1))));
  const auto finish = [&](V(&v)[4], float* to) INT8_INLINE_LAMBDA {
    if (group >= 4) {
      INT8_UNROLL
      for (V& one : v) one = butterfly_lanes<1>(one * factor);
    }
    if (group >= 16) {
      INT8_UNROLL
      for (V& one : v) one = butterfly_lanes<4>(one);
    }
    if (group >= 64) butterfly(v[0], v[1], v[2], v[3]);
    INT8_UNROLL
    for (int i = 0; i < 4; ++i) v[i].store(to + i * kLanes);
  };
  int64_t at = 0;
  for (; at + kRowPadding <= k; at += kRowPadding) {
    V v[4];
    INT8_UNROLL
    for (int i = 0; i < 4; ++i) v[i] = value_at(at + i * kLanes, kLanes);
    finish(v, out + at);
  }
  if (at < k) {
    V v[4] = {V::splat(0), V::splat(0), V::splat(0), V::splat(0)};
    for (int64_t i = at; i < k; i += kLanes) v[(i - at) / kLanes] = value_at(i, k - i);
    finish(v, out + at);
  }
  if (group > 64) rotate_far<V>(out, k, group);
}

// The mean of k values, where add(column, left, sums) adds the next vector of them to `sums`.
template <class V, class F>
INT8_INLINE float mean_of(int64_t k, F add) {
  V even = V::splat(0);
  V odd = V::splat(0);
  int64_t at = 0;
  for (; at + 2 * kLanes <= k; at += 2 * kLanes) {
    even = add(at, kLanes, even);
    odd = add(at + kLanes, kLanes, odd);
  }
  if (at < k) even = add(at, k - at, even);
  if (at + kLanes < k) odd = add(at + kLanes, k - at - kLanes, odd);
  return sum_lanes(even + odd) / static_cast<float>(k);
}

// 1 / sqrt(mean(x^2) + eps) of the k values that value_at(column, left) gives.
template <class V, class F>
INT8_INLINE V inverse_rms(int64_t k, float eps, F value_at) {
  const float square =
      mean_of<V>(k, [&](int64_t at, int64_t left, const V& sums) INT8_INLINE_LAMBDA {
        const V v = value_at(at, left);
        return mul_add(v, v, sums);
      });
  return V::splat(1 / sqrtf(square + eps));
}

template <class V, DType Type>
void load_row_of(const Prologue& prologue, int64_t row, int64_t k, float* out) {
  const Matrix x = {address(prologue.x, row), Type, 0};
  // The next row is prefetched now, and arrives while this one is rotated and encoded.
  const int64_t ahead = prologue.x.row_bytes;
  const auto input = [x, ahead](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
    INT8_PREFETCH_L2(address(x, 0, at) + ahead);
    return load<V>(x, 0, at, left);
  };
  const Matrix weight = prologue.norm_weight;
  const auto fill = [&](auto value_at) { fill_rotated<V>(out, k, prologue.rotation, value_at); };
  switch (prologue.activation) {
    case Activation::kNone: return fill(input);
    case Activation::kRmsNorm:
      return fill([=, factor = inverse_rms<V>(k, prologue.norm_eps, input)](
                      int64_t at, int64_t left) INT8_INLINE_LAMBDA {
        return load<V>(x, 0, at, left) * factor * load<V>(weight, 0, at, left);
      });
    case Activation::kLayerNorm: {
      const V mean =
          V::splat(mean_of<V>(k, [=](int64_t at, int64_t left, const V& sums)
                                     INT8_INLINE_LAMBDA { return sums + input(at, left); }));
      const auto centred = [=](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
        return within(load<V>(x, 0, at, left) - mean, left);
      };
      return fill(
          [=, factor = inverse_rms<V>(k, prologue.norm_eps, centred)](int64_t at, int64_t left)
              INT8_INLINE_LAMBDA { return centred(at, left) * factor; });
    }
    case Activation::kDynamicTanh:
      return fill([=](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
        return dynamic_tanh(input(at, left), load<V>(weight, 0, at, left),
                            load<V>(weight, 1, at, left), load<V>(weight, 2, at, left));
      });
    case Activation::kGelu:
      return fill([=](int64_t at, int64_t left)
                      INT8_INLINE_LAMBDA { return gelu(input(at, left)); });
    case Activation::kGeluTanh:
      return fill([=](int64_t at, int64_t left)
                      INT8_INLINE_LAMBDA { return gelu_tanh(input(at, left)); });
    case Activation::kSwiGlu:
      return fill([=](int64_t at, int64_t left)
                      INT8_INLINE_LAMBDA { return silu(input(at, left)) * input(k + at, left); });
    case Activation::kGeGluTanh:
      return fill([=](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
        return gelu_tanh(input(at, left)) * input(k + at, left);
      });
  }
}

template <class V>
void load_row(const Prologue& prologue, int64_t row, int64_t k, float* out) {
  with_float_type(prologue.x.dtype,
                  [&](auto type) { load_row_of<V, type>(prologue, row, k, out); });
}

template <class V>
void modulate(const Modulate& problem, const ModulatedRows& rows, int64_t row,
              const float* values) {
  const int64_t run = problem.pairs_halves ? problem.width / 2 : problem.width;
  for (int64_t first = 0; first < problem.width; first += run) {
    for (int64_t at = first, left = run; left > 0; at += kLanes, left -= kLanes) {
      const V own = load<V>(values + at, DType::kFloat32, left);
      V y = rows.gain.data == nullptr ? own : own * load<V>(rows.gain, row, at, left);
      if (rows.partner_gain.data != nullptr) {
        const V partner = problem.pairs_halves ? load<V>(values + at + (first == 0 ? run : -run),
                                                         DType::kFloat32, left)
                                               : own.template exchange<1>();
        y = mul_add(partner, load<V>(rows.partner_gain, row, at, left), y);
      }
      if (rows.shift.data != nullptr) y = y + load<V>(rows.shift, row, at, left);
      store(y, rows.y, row, at, left);
    }
  }
}

// `values` is readable up to a multiple of 32, and zero past `count`.
template <class V>
float find_scale(const float* values, int64_t count) {
  V largest = V::splat(0);
  for (int64_t at = 0; at < count; at += 2 * kLanes) {
    const V pair = max_bits(abs(V::load(values + at)), abs(V::load(values + at + kLanes)));
    largest = max_bits(largest, pair);
  }
  return scale_for(reduce(largest, [](const V& a, const V& b) { return max_bits(a, b); }));
}

// A NaN scale gives codes of zero, and carries the fault into every result of its row.
template <class V>
void encode(const float* values, int64_t count, float scale, char* codes) {
  if (!(scale > 0)) {
    std::memset(codes, 0, count);
    return;
  }
  const V divisor = V::splat(scale);
  for (int64_t at = 0; at < count; at += kLanes) {
    store(V::load(values + at) / divisor, codes + at, DType::kInt8, count - at);
  }
}

template <class V>
void dither(float* values, const float* noise, int64_t count, float scale) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const V moved = fused(V::load(noise + at), V::splat(scale), V::load(values + at));
    min(V::splat(127 * scale), max(V::splat(-127 * scale), moved)).store(values + at);
  }
}

template <class V>
void decode_row(const Weight& weight, int64_t row, int64_t rotation, float* buffer,
                const MutableMatrix& out) {
  const int64_t k = weight.k;
  const int64_t run = k / weight.groups;
  const char* codes = address(weight.values, row);
  int64_t group = 0;
  V scale = V::splat(0);
  fill_rotated<V>(buffer, k, rotation, [&](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
    if (at == group * run) scale = V::splat(weight_scale(weight, row, group++));
    return load<V>(codes + at, DType::kInt8, left) * scale;
  });
  for (int64_t at = 0; at < k; at += kLanes) store(V::load(buffer + at), out, row, at, k - at);
}

}  // namespace int8::cpu
