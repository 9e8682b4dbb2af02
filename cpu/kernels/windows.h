// Attention of one head within one window, on the tiled kernel.
#pragma once

#include "cpu/kernels/online_softmax.h"

namespace int8::cpu {

// One head of one window.
template <class V>
class WindowHead {
 public:
  WindowHead(const WindowAttention& a, int64_t first, int64_t head)
      : a_(a),
        width_(a.heads * a.head_dim),
        row_((2 * a.pairs + 1) * width_),
        data_(a.qkv + first * row_ + head * a.head_dim) {}

  // Copies `count` tokens of a part, from `first`, to dense rows. Queries and keys get their norm
  // and RoPE.
  void gather(int64_t part, int64_t first, int64_t count, float* out) const {
    const int64_t size = a_.head_dim;
    const bool is_value = part == 2;
    const float* norm = a_.norms == nullptr || is_value ? nullptr : a_.norms + part % 3 * 3 * size;
    const float* from = data_ + first * row_ + part * width_;
    for (int64_t token = first; token < first + count; ++token, from += row_, out += size) {
      for (int64_t at = 0; at < size; at += kLanes) {
        INT8_PREFETCH_L2(from + size + at);  // the next head, which this thread takes next
        V v = V::load(from + at);
        if (norm != nullptr) {
          v = dynamic_tanh(v, V::load(norm + at), V::load(norm + size + at),
                           V::load(norm + 2 * size + at));
        }
        v.store(out + at);
      }
      if (!is_value) apply_rope<V>(out, a_.rope + token * a_.rotary_dim, a_.rotary_dim / 2, out);
    }
  }

 private:
  const WindowAttention& a_;
  int64_t width_;
  int64_t row_;
  const float* data_;
};

template <class Isa>
void attend_window(const WindowAttention& a, int64_t index, float* buffer) {
  using V = typename Isa::Vec;
  const int64_t head = index % a.heads;
  const int64_t first = a.bounds[index / a.heads];
  const int64_t tokens = a.bounds[index / a.heads + 1] - first;
  const int64_t size = a.head_dim;
  const int64_t y_row = a.heads * size;
  const TileBuffer tile = tile_buffer(buffer, size, size);
  float* values = buffer + tile_buffer_floats(size, size);
  float* keys = values + tokens * size;
  float scales[kTileQueries];
  for (float& scale : scales) scale = 1 / sqrtf(static_cast<float>(size));

  const WindowHead<V> source(a, first, head);
  source.gather(2, 0, tokens, values);
  const int64_t step = even_part(tokens, kTileQueries, kLanes);
  for (int64_t pair = 0; pair < a.pairs; ++pair) {
    source.gather(3 * pair + 1, 0, tokens, keys);
    for (int64_t query = 0; query < tokens; query += step) {
      const int64_t count = lesser(step, tokens - query);
      float* y = a.y + (first + query) * y_row + head * size;
      transpose_queries<V>(count, 4 * size, tile.staging, size, tile.queries,
                           [&](int64_t i, float* row) {
                             source.gather(3 * pair, query + i, 1, row);
                             for (int64_t at = 0; at < size; at += kLanes) {
                               INT8_PREFETCH_L2(y + i * y_row + at);
                             }
                           });
      const OnlineSoftmax<FloatStep<Isa>> softmax({tile.queries, count, scales},
                                                  {keys, values, tokens, size, size, size, size},
                                                  {}, tile.sums);
      for (int64_t i = 0; i < count; ++i, y += y_row) {
        const auto result = softmax.result(i);
        for (int64_t at = 0; at < size; at += kLanes) {
          (pair == 0 ? result(at, kLanes) : V::load(y + at) - result(at, kLanes)).store(y + at);
        }
      }
    }
  }
}

}  // namespace int8::cpu
