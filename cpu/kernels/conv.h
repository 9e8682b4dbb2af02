// A causal float32 convolution over [channels, time]. Vectors run along time and the weights are
// broadcast as stored. A task first gathers its columns of every input channel into one dense
// buffer, applying the snake activation as it goes.
#pragma once

#include "cpu/kernels/block.h"
#include "cpu/simd/math.h"

namespace int8::cpu {

// buffer[channel][i] = column `time - reach + i` of the input, for `width + reach` columns.
template <class V>
void gather_columns(const Conv& c, int64_t time, int64_t width, int64_t stride, float* buffer) {
  const int64_t reach = (c.taps - 1) * c.dilation;
  const int64_t recalled = greater(0, reach - time);
  const int64_t fresh = lesser(time + width, c.length) - (time - reach + recalled);
  for (int64_t channel = 0; channel < c.inputs; ++channel, buffer += stride) {
    const float* from = c.x + channel * c.length + time - reach + recalled;
    for (int64_t i = 0; i < recalled; ++i) buffer[i] = c.history[channel * reach + time + i];
    for (int64_t i = 0; i < width; i += kLanes) INT8_PREFETCH_L2(from + fresh + i);
    const bool whole = recalled == 0 && time - reach + stride <= c.length;
    if (!whole) {
      std::memcpy(buffer + recalled, from, fresh * sizeof(float));
      std::memset(buffer + recalled + fresh, 0, (stride - recalled - fresh) * sizeof(float));
    }
    const float* source = whole ? from : buffer;
    for (int64_t i = 0; i < stride; i += kLanes) {
      const V v = V::load(source + i);
      if (c.snake == nullptr) {
        v.store(buffer + i);
      } else {
        const V wave = sine_squared(v * V::splat(c.snake[channel]));
        mul_add(wave, V::splat(c.snake[c.inputs + channel]), v).store(buffer + i);
      }
    }
  }
}

// sums[r] = weight row r over the buffer. It is a function of its own so as to have all the
// registers.
template <class V, int R, int Vectors>
INT8_NOINLINE void conv_tile(const Conv& c, const float* const (&weights)[R], const float* buffer,
                             int64_t stride, V (&sums)[R][Vectors]) {
  V acc[R][Vectors];
  const float* rows[R];
  INT8_UNROLL
  for (int r = 0; r < R; ++r) rows[r] = weights[r];
  INT8_UNROLL
  for (int i = 0; i < R * Vectors; ++i) acc[i / Vectors][i % Vectors] = V::splat(0);
  const int64_t taps = c.taps;
  const int64_t dilation = c.dilation;
  const int64_t count = c.inputs * taps;
  const float* next = rows[0] + R * count;
  for (int64_t at = 0; at < count; buffer += stride) {
    const float* x = buffer;
    for (const int64_t end = at + taps; at < end; ++at, x += dilation, next += R) {
      INT8_PREFETCH_L2(next);
      V values[Vectors];
      INT8_UNROLL
      for (int v = 0; v < Vectors; ++v) values[v] = V::load(x + v * kLanes);
      INT8_UNROLL
      for (int r = 0; r < R; ++r) {
        const V w = V::splat(rows[r][at]);
        INT8_UNROLL
        for (int v = 0; v < Vectors; ++v) acc[r][v] = mul_add(w, values[v], acc[r][v]);
      }
    }
  }
  INT8_UNROLL
  for (int i = 0; i < R * Vectors; ++i)
    sums[i / Vectors][i % Vectors] = acc[i / Vectors][i % Vectors];
}

template <class V, int Vectors>
INT8_INLINE void store_conv_row(const Conv& c, int64_t row, int64_t time,
                                const V (&sums)[Vectors]) {
  const int64_t channel = c.upsample == 1 ? row : row / c.upsample;
  const V bias = V::splat(c.bias[channel]);
  for (int v = 0; v < Vectors; ++v, time += kLanes) {
    const int64_t at = channel * c.length + time;
    const int64_t left = c.length - time;
    V y = sums[v] + bias;
    if (c.upsample == 1) {
      if (c.residual != nullptr) y = y + load<V>(c.residual + at, DType::kFloat32, left);
      store(y, c.y + at, DType::kFloat32, left);
    } else {
      float lanes[kLanes];
      y.store(lanes);
      float* to = c.y + at * c.upsample + (row - channel * c.upsample);
      for (int64_t i = 0; i < lesser(left, kLanes); ++i) to[i * c.upsample] = lanes[i];
    }
  }
}

template <class Isa>
void conv(const Conv& c, int64_t time, int64_t begin, int64_t end, float* buffer) {
  using V = typename Isa::Vec;
  constexpr int kRows = Isa::kConvRows;
  with_constant<Isa::kConvVectors>(ceil_div(c.length - time, kLanes), [&](auto vectors) {
    constexpr int kVectors = vectors;
    constexpr int64_t kWidth = kVectors * kLanes;
    const int64_t stride = round_up(kWidth + (c.taps - 1) * c.dilation, kLanes);
    gather_columns<V>(c, time, kWidth, stride, buffer);
    for (int64_t row = begin; row < end; row += kRows) {
      const float* weights[kRows];
      for (int r = 0; r < kRows; ++r) {
        weights[r] = c.weight + lesser(row + r, end - 1) * c.inputs * c.taps;
        for (int64_t i = 0; i < kWidth && c.upsample == 1; i += kLanes) {
          const int64_t at = (row + r) * c.length + time + i;
          INT8_PREFETCH_L2(c.y + at);
          if (c.residual != nullptr) INT8_PREFETCH_L2(c.residual + at);
        }
      }
      V sums[kRows][kVectors];
      conv_tile(c, weights, buffer, stride, sums);
      for (int r = 0; r < kRows && row + r < end; ++r) store_conv_row(c, row + r, time, sums[r]);
    }
  });
}

}  // namespace int8::cpu
