// The tiled attention kernel: a few dozen queries pass over the keys a block at a time, with an
// online softmax. The scores are kept as [key][query], so that nothing is ever added across lanes.
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/small_product.h"

namespace int8::cpu {

// A head's keys and values in a step's words. The scales belong to INT8 codes.
struct KeysAndValues {
  const float* keys;    // [count][key_words], with rows key_row apart
  const float* values;  // [count / values in a word][value_dim], with rows value_row apart
  int64_t count;
  int64_t key_words;
  int64_t value_dim;  // a multiple of kLanes
  int64_t key_row;
  int64_t value_row;
  const float* key_scales = nullptr;    // [count]
  const float* value_scales = nullptr;  // [count, rounded up to 4]
};

// A tile of queries. A score is (product scale + offset) key_scale.
struct Queries {
  const float* words;  // [key_words][count, rounded up to kLanes]
  int64_t count;
  const float* scales;
  const float* offsets = nullptr;
};

// Which keys a tile's queries see.
struct Visibility {
  int64_t first_query = 0;
  Matrix mask = {};
  bool mask_is_flat = false;
  bool is_causal = false;
};

template <class Step>
class OnlineSoftmax {
  using V = typename Step::Vec;
  static constexpr bool kInt8 = Step::kValuesInWord > 1;

 public:
  // `sums` has room for [queries.count][kv.value_dim].
  OnlineSoftmax(const Queries& queries, const KeysAndValues& kv, const Visibility& seen,
                float* sums)
      : queries_(queries),
        kv_(kv),
        seen_(seen),
        width_(round_up(queries.count, kLanes)),
        sums_(sums) {
    for (int64_t lane = 0; lane < width_; lane += kLanes) {
      V::splat(-FLT_MAX).store(largest_ + lane);
      V::splat(0).store(totals_ + lane);
    }
    const int64_t end =
        seen.is_causal ? lesser(kv.count, seen.first_query + queries.count) : kv.count;
    for (int64_t key = 0; key < end; key += kBlockKeys)
      add_block(key, lesser(kBlockKeys, end - key));
  }

  [[nodiscard]] bool sees_nothing(int64_t query) const { return totals_[query] == 0; }
  // The result of a query that sees a key, as a function of (column, left).
  [[nodiscard]] auto result(int64_t query) const {
    return [row = sums_ + query * kv_.value_dim, factor = V::splat(1 / totals_[query])](
               int64_t at, int64_t /*left*/)
               INT8_INLINE_LAMBDA { return V::load(row + at) * factor; };
  }

 private:
  void add_block(int64_t key, int64_t count) {
    const bool is_biased =
        seen_.mask.data != nullptr || (seen_.is_causal && key + count - 1 > seen_.first_query);
    if (is_biased && !gather_bias(key, count)) return;
    multiply_small<Step, Finish::kStore>({kv_.keys + key * kv_.key_row, kv_.key_row, 1}, count,
                                         kv_.key_words, queries_.words, width_, width_, scores_);
    for (int64_t lane = 0; lane < width_; lane += kLanes) {
      const V top = is_biased ? finish_scores<true>(key, count, lane)
                              : finish_scores<false>(key, count, lane);
      weigh(key, count, lane, top);
    }
    const Strided weights = {scores_, 1, width_};
    const int64_t depth = ceil_div(count, Step::kValuesInWord);
    const float* values = kv_.values + key / Step::kValuesInWord * kv_.value_row;
    const auto multiply = has_sums_ ? multiply_small<Step, Finish::kAccumulate>
                                    : multiply_small<Step, Finish::kScale>;
    multiply(weights, queries_.count, depth, values, kv_.value_row, kv_.value_dim, sums_,
             {kept_, gains_});
    has_sums_ = true;
  }

  // Transposes the block's mask into bias_. Returns false if it hides the whole block.
  bool gather_bias(int64_t key, int64_t count) {
    constexpr float kSteps[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    V highest = V::splat(-INFINITY);  // above each query's largest score so far
    for (int64_t lane = 0; lane < width_; lane += kLanes) {
      const int64_t query = seen_.first_query + lane;
      const V largest = V::load(largest_ + lane);
      for (int64_t at = 0; at < count; at += kLanes) {
        V rows[kLanes];
        for (int64_t i = 0; i < kLanes; ++i) {
          const int64_t row = query + lesser(i, queries_.count - 1 - lane);
          rows[i] = mask_bias<V>(seen_.mask, seen_.mask_is_flat, row, key + at, count - at);
        }
        V::transpose(rows);
        for (int64_t i = 0; i < lesser(kLanes, count - at); ++i) {
          if (seen_.is_causal) {
            const V age = V::load(kSteps) + V::splat(static_cast<float>(query - (key + at + i)));
            rows[i] = rows[i] + hidden_if_negative(age);
          }
          highest = max(highest, rows[i] - largest);
          rows[i].store(bias_ + (at + i) * width_ + lane);
        }
      }
    }
    return !(largest_lane(highest) < -1e30F);
  }

  // Turns one vector of queries' products into scores, and returns the largest.
  template <bool Biased>
  INT8_INLINE V finish_scores(int64_t key, int64_t count, int64_t lane) {
    const V scale = V::load(queries_.scales + lane);
    const V offset = kInt8 ? V::load(queries_.offsets + lane) : V::splat(0);
    const float* key_scales = kInt8 ? kv_.key_scales + key : nullptr;
    const int64_t width = width_;
    const auto finish = [&](int64_t i) INT8_INLINE_LAMBDA {
      V score = mul_add(V::load(scores_ + i * width + lane), scale, offset);
      if constexpr (kInt8) score = score * V::splat(key_scales[i]);
      if constexpr (Biased) score = score + V::load(bias_ + i * width + lane);
      score.store(scores_ + i * width + lane);
      return score;
    };
    V top = count % 2 == 0 ? V::splat(-FLT_MAX) : max(finish(count - 1), V::splat(-FLT_MAX));
    for (int64_t i = 0; i + 1 < count; i += 2) top = max(top, max(finish(i), finish(i + 1)));
    return top;
  }

  // Turns the scores into weights, relative to the block's own largest, and finds the factors that
  // join the block to those before it.
  INT8_INLINE void weigh(int64_t key, int64_t count, int64_t lane, const V& top) {
    V total = V::splat(0);
    const V step = write_weights(key, count, scores_ + lane, top, total);
    const V before = V::load(largest_ + lane);
    const V largest = max(before, top);
    const V kept = softmax_weight(before, largest);
    const V gain = softmax_weight(top, largest);
    largest.store(largest_ + lane);
    kept.store(kept_ + lane);
    (gain * step).store(gains_ + lane);
    mul_add(V::load(totals_ + lane), kept, total * gain).store(totals_ + lane);
  }

  // Adds the weights to `total`, and returns what a stored weight of 1 is worth.
  INT8_INLINE V write_weights(int64_t key, int64_t count, float* scores, const V& top,
                              V& total) const {
    if constexpr (kInt8) {
      return encode_weights(kv_.value_scales + key, count, scores, top, total);
    } else {
      const int64_t width = width_;
      for (int64_t at = 0; at < count * width; at += width) {
        const V weight = softmax_weight(V::load(scores + at), top);
        weight.store(scores + at);
        total = total + weight;
      }
      return V::splat(1);
    }
  }

  // Each weight takes on its value's scale, and each query's largest becomes code 127. Four keys'
  // codes make a word.
  INT8_INLINE V encode_weights(const float* value_scales, int64_t count, float* scores,
                               const V& top, V& total) const {
    const int64_t width = width_;
    V largest = V::splat(1e-36F);
    for (int64_t i = 0; i < count; ++i) {
      const V weight = rough_exponential(V::load(scores + i * width) - top);
      const V scaled = weight * V::splat(value_scales[i]);
      scaled.store(scores + i * width);
      total = total + weight;
      largest = max(largest, scaled);
    }
    for (int64_t i = count; i % 4 != 0; ++i) V::splat(0).store(scores + i * width);
    const V factor = V::splat(127) / largest;
    for (int64_t i = 0; i < count; i += 4) {
      const auto code = [&](int64_t j) { return V::load(scores + (i + j) * width) * factor; };
      pack_quads(code(0), code(1), code(2), code(3)).store(scores + i / 4 * width);
    }
    return largest * V::splat(1 / 127.0F);
  }

  alignas(64) float scores_[kBlockKeys * kTileQueries];
  alignas(64) float bias_[kBlockKeys * kTileQueries];
  alignas(64) float largest_[kTileQueries];  // of each query's scores so far
  alignas(64) float totals_[kTileQueries];   // of its weights, relative to that
  alignas(64) float kept_[kTileQueries];
  alignas(64) float gains_[kTileQueries];
  Queries queries_;
  KeysAndValues kv_;
  Visibility seen_;
  int64_t width_;
  float* sums_;
  bool has_sums_ = false;
};

// Lays `count` queries out as Queries::words. stage(query, row) writes a query's `bytes` bytes to
// a row of `staging`, which has kLanes rows of `row_floats`.
template <class V, class F>
INT8_INLINE void transpose_queries(int64_t count, int64_t bytes, float* staging, int64_t row_floats,
                                   float* words, F stage) {
  for (int64_t lane = 0; lane < count; lane += kLanes) {
    const int64_t filled = lesser(kLanes, count - lane);
    for (int64_t i = 0; i < filled; ++i) stage(lane + i, staging + i * row_floats);
    const auto row = [&](int64_t i) {
      return reinterpret_cast<const char*>(staging + lesser(i, filled - 1) * row_floats);
    };
    interleave_rows<V>(row, bytes, round_up(count, kLanes), reinterpret_cast<char*>(words + lane));
  }
}

// The parts of a buffer of tile_buffer_floats().
struct TileBuffer {
  int64_t row_floats;
  float* queries;
  float* sums;
  float* staging;  // kLanes rows
  float* row;
};

static constexpr TileBuffer tile_buffer(float* buffer, int64_t head_dim, int64_t value_dim) {
  const int64_t row = head_row_floats(head_dim, value_dim);
  float* staging = buffer + 2 * kTileQueries * row;
  return {row, buffer, buffer + kTileQueries * row, staging, staging + kLanes * row};
}

}  // namespace int8::cpu
