// Attention for one head of one token, over a cache of keys and values. The order of every sum
// depends only on the token's own position and window.
#pragma once

#include "cpu/kernels/rows.h"

namespace int8::cpu {

// RoPE: rotates element i with element i + half. `angles` holds that many cosines, then as many
// sines.
template <class V>
INT8_INLINE void apply_rope(const float* head, const float* angles, int64_t half, float* out) {
  for (int64_t at = 0; at < half; at += kLanes) {
    const auto read = [&](const float* from) {
      return load<V>(from + at, DType::kFloat32, half - at);
    };
    const V front = read(head);
    const V back = read(head + half);
    const V cos = read(angles);
    const V sin = read(angles + half);
    store(front * cos - back * sin, out + at, DType::kFloat32, half - at);
    store(back * cos + front * sin, out + half + at, DType::kFloat32, half - at);
  }
}

// Normalises one head if there is a weight, then applies RoPE.
template <class V>
void prepare_head(const Attention& a, const float* head, const Matrix& norm, int64_t position,
                  float* out) {
  if (norm.data != nullptr) {
    const auto input = [head](int64_t at, int64_t left) {
      return load<V>(head + at, DType::kFloat32, left);
    };
    const V factor = inverse_rms<V>(a.head_dim, a.norm_eps, input);
    for (int64_t at = 0, left = a.head_dim; left > 0; at += kLanes, left -= kLanes) {
      store(input(at, left) * factor * load<V>(norm, 0, at, left), out + at, DType::kFloat32, left);
    }
    head = out;
  }
  apply_rope<V>(head, a.rope + position * a.head_dim, a.head_dim / 2, out);
}

template <class V>
void append_key_value(const Attention& a, int64_t index) {
  const int64_t head = index % a.kv_heads;
  const int64_t row = index / a.kv_heads;
  const int64_t sequence = row / a.tokens;
  const int64_t position = a.starts[sequence] + row % a.tokens;
  prepare_head<V>(a, projected(a, row, a.heads + head), a.k_norm, position,
                  cached(a, sequence, 0, head, position));
  std::memcpy(cached(a, sequence, 1, head, position),
              projected(a, row, a.heads + a.kv_heads + head), a.head_dim * sizeof(float));
}

// scores[j] = query . keys[j] * scale. Writes up to three scores past `count`.
template <class V>
INT8_INLINE void score_keys(const float* query, const float* keys, int64_t count, int64_t size,
                            float scale, float* scores) {
  for (int64_t j = 0; j < count; j += 4) {
    V acc[4] = {V::splat(0), V::splat(0), V::splat(0), V::splat(0)};
    const auto step = [&](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
      const V q = load<V>(query + at, DType::kFloat32, left);
      INT8_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* key = keys + lesser(j + i, count - 1) * size + at;
        INT8_PREFETCH(key + 8 * size);
        acc[i] = mul_add(q, load<V>(key, DType::kFloat32, left), acc[i]);
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= size; at += kLanes) step(at, kLanes);
    if (at < size) step(at, size - at);
    INT8_UNROLL
    for (int i = 0; i < 4; ++i) scores[j + i] = sum_lanes(acc[i]) * scale;
  }
}

// Weights below e^-60 change no float32 sum, and subnormal products are slow.
template <class V>
INT8_INLINE V softmax_weight(const V& score, const V& largest) {
  return exponential(max(V::splat(-60), score - largest));
}

// Replaces the scores by e^(score - the largest), and returns their sum.
template <class V>
INT8_INLINE float exponentiate(float* scores, int64_t count) {
  V::splat(-INFINITY).store(scores + count);
  V top = V::splat(-INFINITY);
  for (int64_t at = 0; at < count; at += kLanes) top = max(top, V::load(scores + at));
  top = V::splat(reduce(top, [](const V& a, const V& b) { return max(a, b); }));
  V total = V::splat(0);
  for (int64_t at = 0; at < count; at += kLanes) {
    const V weight = softmax_weight(V::load(scores + at), top);
    weight.store(scores + at);
    total = total + weight;
  }
  return sum_lanes(total);
}

// out = the weighted sum of Vectors vectors of each value, of which `left` elements exist.
template <class V, int Vectors>
INT8_INLINE void mix_values(const float* weights, const float* values, int64_t count, int64_t size,
                            int64_t left, float total, float* out) {
  V acc[Vectors];
  INT8_UNROLL
  for (int i = 0; i < Vectors; ++i) acc[i] = V::splat(0);
  for (int64_t j = 0; j < count; ++j, values += size) {
    INT8_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      INT8_PREFETCH(values + 8 * size + i * kLanes);
      const V value = load<V>(values + i * kLanes, DType::kFloat32, left);
      acc[i] = mul_add(V::splat(weights[j]), value, acc[i]);
    }
  }
  INT8_UNROLL
  for (int i = 0; i < Vectors; ++i) {
    store(acc[i] / V::splat(total), out + i * kLanes, DType::kFloat32, left);
  }
}

// `buffer` holds head_dim + capacity + kLanes floats.
template <class V>
void attend(const Attention& a, int64_t index, float* buffer) {
  const int64_t token = index % a.tokens;
  const int64_t head = index / a.tokens % a.heads;
  const int64_t sequence = index / a.tokens / a.heads;
  const int64_t row = sequence * a.tokens + token;
  const int64_t size = a.head_dim;
  const auto [position, first, count] = window_of(a, sequence, token);
  const int64_t kv_head = head / (a.heads / a.kv_heads);

  float* scores = buffer + size;
  prepare_head<V>(a, projected(a, row, head), a.q_norm, position, buffer);
  score_keys<V>(buffer, cached(a, sequence, 0, kv_head, first), count, size, a.scale, scores);
  const float total = exponentiate<V>(scores, count);

  const float* values = cached(a, sequence, 1, kv_head, first);
  float* out = a.y + (row * a.heads + head) * size;
  int64_t at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
    mix_values<V, 4>(scores, values + at, count, size, kLanes, total, out + at);
  }
  for (; at < size; at += kLanes) {
    mix_values<V, 1>(scores, values + at, count, size, size - at, total, out + at);
  }
}

}  // namespace int8::cpu
