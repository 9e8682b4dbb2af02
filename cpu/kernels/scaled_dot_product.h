// Scaled dot-product attention on the tiled kernel, in float32 and in INT8.
//
// INT8 first takes the mean out of the keys, which the softmax ignores, and out of the values,
// which is added back. It then rotates all three parts, so that no channel stands out, and gives
// each token a scale. The keys have seven bits and 64 added, as the left side of an Int8Step needs.
#pragma once

#include "cpu/kernels/online_softmax.h"

namespace int8::cpu {

// A head goes to float32 if INT8 would move its typical score by more than this.
inline constexpr float kMaxScoreError = 0.1F;

static constexpr Visibility visibility(const ScaledDotProduct& a, const AttentionHead& head,
                                       int64_t first) {
  return {first, head.mask, a.mask_is_flat, a.is_causal};
}

// Row `row` as a function of (column, left). The row that will be needed soon is prefetched.
template <class V>
INT8_INLINE auto row_reader(const Matrix& rows, int64_t row) {
  return [=](int64_t at, int64_t left) INT8_INLINE_LAMBDA {
    INT8_PREFETCH(address(rows, row, at) + 8 * rows.row_bytes);
    return load<V>(rows, row, at, left);
  };
}

// Writes whole vectors, with zeros past `size`.
template <class V>
void widen_row(const Matrix& rows, int64_t row, int64_t size, float* out) {
  const auto read = row_reader<V>(rows, row);
  for (int64_t at = 0; at < size; at += kLanes) read(at, size - at).store(out + at);
}

// Stores value_at(column, left) as a query's result, or zeros if it sees no key.
template <class V, class F>
INT8_INLINE void store_result(const MutableMatrix& y, int64_t row, int64_t size, bool sees_nothing,
                              F value_at) {
  for (int64_t at = 0; at < size; at += kLanes) {
    store(sees_nothing ? V::splat(0) : value_at(at, size - at), y, row, at, size - at);
  }
}

template <class Isa>
struct FloatAttention {
  using V = typename Isa::Vec;

  // A copy does not repay itself if only one tile reads it.
  static bool reads_in_place(const ScaledDotProduct& a, const AttentionHead& head) {
    const auto places =
        reinterpret_cast<uintptr_t>(head.k.data) | reinterpret_cast<uintptr_t>(head.v.data);
    return a.queries <= kTileQueries && head.k.dtype == DType::kFloat32 &&
           a.value_dim % kLanes == 0 && places % sizeof(float) == 0;
  }

  static KeysAndValues operands(const ScaledDotProduct& a, const AttentionHead& head,
                                const float* prepared) {
    const int64_t key_row = round_up(a.head_dim, kLanes);
    const int64_t value_dim = round_up(a.value_dim, kLanes);
    if (!reads_in_place(a, head)) {
      return {prepared, prepared + a.keys * key_row, a.keys, a.head_dim, value_dim, key_row,
              value_dim};
    }
    return {reinterpret_cast<const float*>(head.k.data),
            reinterpret_cast<const float*>(head.v.data),
            a.keys,
            a.head_dim,
            value_dim,
            head.k.row_bytes / 4,
            head.v.row_bytes / 4};
  }

  static bool prepare(const ScaledDotProduct& a, const AttentionHead* head, float* prepared,
                      float* /*buffer*/) {
    if (reads_in_place(a, *head)) return true;
    const KeysAndValues kv = operands(a, *head, prepared);
    for (int64_t key = 0; key < a.keys; ++key) {
      widen_row<V>(head->k, key, a.head_dim, prepared + key * kv.key_row);
      widen_row<V>(head->v, key, a.value_dim, prepared + a.keys * kv.key_row + key * kv.value_row);
    }
    return true;
  }

  static void attend(const ScaledDotProduct& a, const AttentionHead& head, const float* prepared,
                     int64_t first, int64_t count, float* buffer) {
    const int64_t key_dim = round_up(a.head_dim, kLanes);
    const TileBuffer tile = tile_buffer(buffer, a.head_dim, a.value_dim);
    transpose_queries<V>(
        count, 4 * key_dim, tile.staging, tile.row_floats, tile.queries,
        [&](int64_t query, float* row) { widen_row<V>(head.q, first + query, a.head_dim, row); });
    float scales[kTileQueries];
    for (float& scale : scales) scale = a.scale;
    const OnlineSoftmax<FloatStep<Isa>> softmax({tile.queries, count, scales},
                                                operands(a, head, prepared),
                                                visibility(a, head, first), tile.sums);
    for (int64_t i = 0; i < count; ++i) {
      store_result<V>(head.y, first + i, a.value_dim, softmax.sees_nothing(i), softmax.result(i));
    }
  }
};

template <class Isa>
class Int8Attention {
  using V = typename Isa::Vec;

 public:
  static bool prepare(const ScaledDotProduct& a, const AttentionHead* head, float* prepared,
                      float* buffer) {
    const Layout<float> out = layout(a, prepared);
    const TileBuffer tile = tile_buffer(buffer, a.head_dim, a.value_dim);
    find_mean(a, *head, head->k, a.head_dim, tile.row);
    float squared_steps = 0;
    for (int64_t key = 0; key < a.keys; ++key) {
      const float scale =
          rotate_centred(head->k, key, a.head_dim, tile.row, tile.staging) * (127.0F / 63);
      encode_row(tile.staging, out.key_dim, scale, 64, out.keys + key * out.key_dim / 4);
      out.key_scales[key] = scale;
      squared_steps += scale * scale;
    }
    // Rounding errs by a step over sqrt(12), and the queries' finer steps add a quarter to that
    // variance.
    const float variance = a.scale * a.scale * largest_mean_square(a, head) * squared_steps /
                           static_cast<float>(a.keys) * (1.25F / 12);
    if (!(variance <= kMaxScoreError * kMaxScoreError)) return false;

    find_mean(a, *head, head->v, a.value_dim, out.value_mean);
    float all_scales = 0;
    for (int64_t key = 0; key < a.keys; key += 4) {
      V factors[4];
      for (int64_t i = 0; i < 4; ++i) {
        const float scale = rotate_centred(head->v, lesser(key + i, a.keys - 1), a.value_dim,
                                           out.value_mean, tile.staging + i * tile.row_floats);
        out.value_scales[key + i] = scale;
        factors[i] = V::splat(1 / scale);
        all_scales += scale;
      }
      for (int64_t at = 0; at < out.value_dim; at += kLanes) {
        const auto code = [&](int64_t i) {
          return V::load(tile.staging + i * tile.row_floats + at) * factors[i];
        };
        pack_quads(code(0), code(1), code(2), code(3))
            .store(out.values + key / 4 * out.value_dim + at);
      }
    }
    return all_scales <= FLT_MAX;  // or floats carry the NaN or infinity to where it belongs
  }

  static void attend(const ScaledDotProduct& a, const AttentionHead& head, const float* prepared,
                     int64_t first, int64_t count, float* buffer) {
    const Layout<const float> in = layout(a, prepared);
    const TileBuffer tile = tile_buffer(buffer, a.head_dim, a.value_dim);
    float scales[kTileQueries] = {};
    float offsets[kTileQueries] = {};
    const auto stage = [&](int64_t query, float* codes) {
      rotate(tile.row, a.head_dim, row_reader<V>(head.q, first + query));
      const float scale = find_scale<V>(tile.row, in.key_dim);
      encode_row(tile.row, in.key_dim, scale, 0, codes);
      V sum = V::splat(0);
      for (int64_t at = 0; at < in.key_dim / 4; at += kLanes / 4)
        sum = sum + V::load_int8(codes + at);
      scales[query] = scale * a.scale;
      offsets[query] = -64 * sum_lanes(sum) * scales[query];
    };
    transpose_queries<V>(count, in.key_dim, tile.staging, tile.row_floats, tile.queries, stage);
    const OnlineSoftmax<Int8Step<Isa>> softmax(
        {tile.queries, count, scales, offsets},
        {in.keys, in.values, a.keys, in.key_dim / 4, in.value_dim, in.key_dim / 4, in.value_dim,
         in.key_scales, in.value_scales},
        visibility(a, head, first), tile.sums);
    for (int64_t i = 0; i < count; ++i) {
      if (!softmax.sees_nothing(i)) rotate(tile.row, a.value_dim, softmax.result(i));
      store_result<V>(head.y, first + i, a.value_dim, softmax.sees_nothing(i),
                      [&](int64_t at, int64_t /*left*/) INT8_INLINE_LAMBDA {
                        return V::load(tile.row + at) + V::load(in.value_mean + at);
                      });
    }
  }

 private:
  template <class Word>
  struct Layout {
    int64_t key_dim;
    int64_t value_dim;
    Word* value_mean;
    Word* key_scales;
    Word* value_scales;
    Word* values;
    Word* keys;
  };

  template <class Word>
  static Layout<Word> layout(const ScaledDotProduct& a, Word* prepared) {
    const int64_t value_dim = round_up(a.value_dim, kLanes);
    const int64_t keys = round_up(a.keys, kLanes);
    Word* scales = prepared + value_dim;
    Word* values = scales + 2 * keys;
    return {round_up(a.head_dim, kLanes), value_dim, prepared, scales, scales + keys, values,
            values + keys / 4 * value_dim};
  }

  // The rotation is its own inverse. It spreads `size` values over a multiple of kLanes.
  template <class F>
  static INT8_INLINE void rotate(float* out, int64_t size, F value_at) {
    fill_rotated<V>(out, size, round_up(size, kLanes) % 64 == 0 ? 64 : 16, value_at);
  }

  // Returns the scale of the result.
  static float rotate_centred(const Matrix& rows, int64_t row, int64_t size, const float* mean,
                              float* out) {
    rotate(out, size,
           [mean, read = row_reader<V>(rows, row)](int64_t at, int64_t left)
               INT8_INLINE_LAMBDA { return read(at, left) - V::load(mean + at); });
    return find_scale<V>(out, round_up(size, kLanes));
  }

  static INT8_INLINE void encode_row(const float* values, int64_t size, float scale, float zero,
                                     float* words) {
    const V factor = V::splat(1 / scale);
    for (int64_t at = 0; at < size; at += kLanes) {
      mul_add(V::load(values + at), factor, V::splat(zero)).store_int8(words + at / 4);
    }
  }

  // Over the keys that the last query sees, so that padding has no say. Any mean is correct.
  static void find_mean(const ScaledDotProduct& a, const AttentionHead& head, const Matrix& rows,
                        int64_t size, float* mean) {
    for (int64_t at = 0; at < size; at += kLanes) V::splat(0).store(mean + at);
    int64_t seen = 0;
    float bias[kLanes];
    for (int64_t key = 0; key < (a.is_causal ? lesser(a.queries, a.keys) : a.keys); ++key) {
      if (key % kLanes == 0) {
        mask_bias<V>(head.mask, a.mask_is_flat, a.queries - 1, key, a.keys - key).store(bias);
      }
      if (bias[key % kLanes] < -1000) continue;
      ++seen;
      const auto read = row_reader<V>(rows, key);
      for (int64_t at = 0; at < size; at += kLanes) {
        (V::load(mean + at) + read(at, size - at)).store(mean + at);
      }
    }
    const V share = V::splat(1 / static_cast<float>(greater(seen, 1)));
    for (int64_t at = 0; at < size; at += kLanes) (V::load(mean + at) * share).store(mean + at);
  }

  // The mean squared length of a head's queries, for the group's head where it is largest. A
  // sample of the queries tells it well enough.
  static float largest_mean_square(const ScaledDotProduct& a, const AttentionHead* heads) {
    const int64_t step = ceil_div(a.queries, 128);
    float largest = 0;
    for (const AttentionHead* head = heads; head < heads + a.group; ++head) {
      V sum = V::splat(0);
      for (int64_t query = 0; query < a.queries; query += step) {
        for (int64_t at = 0; at < a.head_dim; at += kLanes) {
          const V v = load<V>(head->q, query, at, a.head_dim - at);
          sum = mul_add(v, v, sum);
        }
      }
      const float square = sum_lanes(sum) / static_cast<float>(ceil_div(a.queries, step));
      if (!(square <= largest)) largest = square;
    }
    return largest;
  }
};

}  // namespace int8::cpu
