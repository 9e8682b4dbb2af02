// Attention for one head of one token, straight from the keys and values where they lie: in a
// cache, or in a caller's tensors. The order of every sum depends only on the token's own position
// and window.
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
INT8_INLINE void score_keys(const float* query, Matrix keys, int64_t count, int64_t size,
                            float scale, float* scores) {
  for (int64_t j = 0; j < count; j += 4) {
    V acc[4] = {V::splat(0), V::splat(0), V::splat(0), V::splat(0)};
    const auto step = [&](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
      const V q = load<V>(query + at, DType::kFloat32, left);
      INT8_UNROLL
      for (int i = 0; i < 4; ++i) {
        const char* key = address(keys, lesser(j + i, count - 1), at);
        INT8_PREFETCH(key + 8 * keys.row_bytes);
        acc[i] = mul_add(q, load<V>(key, keys.dtype, left), acc[i]);
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= size; at += kLanes) step(at, kLanes);
    if (at < size) step(at, size - at);
    INT8_UNROLL
    for (int i = 0; i < 4; ++i) scores[j + i] = sum_lanes(acc[i]) * scale;
  }
}

// 0 for whole numbers from 0 up, and minus infinity for those below.
template <class V>
INT8_INLINE V hidden_if_negative(const V& x) {
  return min(x, V::splat(0)) * V::splat(FLT_MAX) * V::splat(2);
}

// What a mask, which may be absent, adds to a query's scores of the next `left` keys.
template <class V>
INT8_INLINE V mask_bias(const Matrix& mask, bool is_flat, int64_t query, int64_t key,
                        int64_t left) {
  if (mask.data == nullptr) return V::splat(0);
  const V entries =
      is_flat ? V::splat(load<V>(mask, query, 0, 1).first()) : load<V>(mask, query, key, left);
  return mask.dtype == DType::kInt8 ? hidden_if_negative(abs(entries) - V::splat(1)) : entries;
}

// Weights below e^-60 are zero: they change no float32 sum, and subnormal products are slow.
template <class V>
INT8_INLINE V softmax_weight(const V& score, const V& largest) {
  const V floor = V::splat(-60);
  return exponential(max(floor, score - largest)) - exponential(floor);
}

// Replaces the scores by e^(score - the largest), and returns their sum.
template <class V>
INT8_INLINE float exponentiate(float* scores, int64_t count) {
  V::splat(-INFINITY).store(scores + count);
  V top = V::splat(-FLT_MAX);
  for (int64_t at = 0; at < count; at += kLanes) top = max(top, V::load(scores + at));
  top = V::splat(largest_lane(top));
  V total = V::splat(0);
  for (int64_t at = 0; at < count; at += kLanes) {
    const V weight = softmax_weight(V::load(scores + at), top);
    weight.store(scores + at);
    total = total + weight;
  }
  return sum_lanes(total);
}

// The weighted sum of Vectors vectors of each value, from column `at`. `left` elements exist.
template <class V, int Vectors>
INT8_INLINE void mix_columns(const float* weights, Matrix values, int64_t count, int64_t at,
                             int64_t left, float total, const MutableMatrix& out) {
  V acc[Vectors];
  INT8_UNROLL
  for (int i = 0; i < Vectors; ++i) acc[i] = V::splat(0);
  for (int64_t j = 0; j < count; ++j) {
    INT8_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      const char* value = address(values, j, at + i * kLanes);
      INT8_PREFETCH(value + 8 * values.row_bytes);
      acc[i] = mul_add(V::splat(weights[j]), load<V>(value, values.dtype, left), acc[i]);
    }
  }
  INT8_UNROLL
  for (int i = 0; i < Vectors; ++i) store(acc[i] / V::splat(total), out, 0, at + i * kLanes, left);
}

// out = the softmax of the scores, times `count` values.
template <class V>
INT8_INLINE void mix_values(float* scores, Matrix values, int64_t count, int64_t size,
                            const MutableMatrix& out) {
  const float sum = exponentiate<V>(scores, count);
  const float total = sum == 0 ? 1 : sum;
  int64_t at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
    mix_columns<V, 4>(scores, values, count, at, kLanes, total, out);
  }
  for (; at < size; at += kLanes)
    mix_columns<V, 1>(scores, values, count, at, size - at, total, out);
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
  const auto part = [&, first = first](int64_t which) -> Matrix {
    return {reinterpret_cast<const char*>(cached(a, sequence, which, kv_head, first)),
            DType::kFloat32, 4 * size};
  };
  score_keys<V>(buffer, part(0), count, size, a.scale, scores);
  mix_values<V>(scores, part(1), count, size,
                {reinterpret_cast<char*>(a.y + (row * a.heads + head) * size), DType::kFloat32, 0});
}

template <class V>
void attend_query(const ScaledDotProduct& a, const AttentionHead& head, int64_t query,
                  float* buffer) {
  const int64_t count = a.is_causal ? lesser(query + 1, a.keys) : a.keys;
  float* scores = buffer + a.head_dim;
  for (int64_t at = 0, left = a.head_dim; left > 0; at += kLanes, left -= kLanes) {
    store(load<V>(head.q, query, at, left), buffer + at, DType::kFloat32, left);
  }
  with_float_type(head.k.dtype, [&](auto type) {
    score_keys<V>(buffer, {head.k.data, type, head.k.row_bytes}, count, a.head_dim, a.scale,
                  scores);
    for (int64_t at = 0, left = count; left > 0 && head.mask.data != nullptr;
         at += kLanes, left -= kLanes) {
      const V bias = mask_bias<V>(head.mask, a.mask_is_flat, query, at, left);
      (load<V>(scores + at, DType::kFloat32, left) + bias).store(scores + at);
    }
    mix_values<V>(scores, {head.v.data, type, head.v.row_bytes}, count, a.value_dim,
                  {address(head.y, query), type, 0});
  });
}

}  // namespace int8::cpu
