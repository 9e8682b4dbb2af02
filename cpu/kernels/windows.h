// Attention of one head within one window. Both of its products broadcast one side against vectors
// of the other. The scores are kept as [key][query], so that the softmax never adds across lanes.
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/block.h"

namespace int8::cpu {

// Floats at data[i * row + j * column].
struct Strided {
  const float* data;
  int64_t row;
  int64_t column;
};

// Stores the first `count` of R rows of the product of a, [R, depth], and b, [depth, Vectors].
template <class V, int R, int Vectors>
INT8_NOINLINE void broadcast_product(Strided a, const float* b, int64_t b_row, int64_t depth,
                                     float* out, int64_t out_row, int64_t count) {
  V acc[R][Vectors];
  INT8_UNROLL
  for (int i = 0; i < R * Vectors; ++i) acc[i / Vectors][i % Vectors] = V::splat(0);
  for (; depth > 0; --depth, a.data += a.column, b += b_row) {
    V values[Vectors];
    INT8_UNROLL
    for (int v = 0; v < Vectors; ++v) values[v] = V::load(b + v * kLanes);
    INT8_UNROLL
    for (int r = 0; r < R; ++r) {
      const V factor = V::splat(a.data[r * a.row]);
      INT8_UNROLL
      for (int v = 0; v < Vectors; ++v) acc[r][v] = mul_add(factor, values[v], acc[r][v]);
    }
  }
  INT8_UNROLL
  for (int i = 0; i < R * Vectors; ++i) {
    const int64_t r = i / Vectors;
    if (r < count) acc[r][i % Vectors].store(out + r * out_row + i % Vectors * kLanes);
  }
}

// out = a b, for an a of [rows, depth] that may be read up to kWindowSlack rows past its end.
template <class Isa>
void multiply_small(Strided a, int64_t rows, int64_t depth, const float* b, int64_t columns,
                    float* out, int64_t out_row) {
  constexpr int kRows = Isa::kWindowRows;
  static_assert(kRows <= kWindowSlack);
  for (int64_t column = 0; column < columns; column += Isa::kWindowVectors * kLanes) {
    with_constant<Isa::kWindowVectors>((columns - column) / kLanes, [&](auto vectors) {
      for (int64_t row = 0; row < rows; row += kRows) {
        broadcast_product<typename Isa::Vec, kRows, vectors>(
            {a.data + row * a.row, a.row, a.column}, b + column, columns, depth,
            out + row * out_row + column, out_row, rows - row);
      }
    });
  }
}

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

  // The scaled queries as [head_dim][width], with zeros past `count`. `staging` holds kLanes heads.
  void transpose_queries(int64_t part, int64_t first, int64_t count, int64_t width, float* staging,
                         float* out) const {
    const int64_t size = a_.head_dim;
    const V scale = V::splat(1 / sqrtf(static_cast<float>(size)));
    for (int64_t lane = 0; lane < width; lane += kLanes) {
      const int64_t filled = lesser(kLanes, count - lane);
      gather(part, first + lane, filled, staging);
      std::memset(staging + filled * size, 0, (kLanes - filled) * size * sizeof(float));
      for (int64_t at = 0; at < size; at += kLanes) {
        V rows[kLanes];
        INT8_UNROLL
        for (int t = 0; t < kLanes; ++t) rows[t] = V::load(staging + t * size + at) * scale;
        V::transpose(rows);
        INT8_UNROLL
        for (int i = 0; i < kLanes; ++i) rows[i].store(out + (at + i) * width + lane);
      }
    }
  }

 private:
  const WindowAttention& a_;
  int64_t width_;
  int64_t row_;
  const float* data_;
};

// The softmax of each column of the scores replaces that column of `weights`, or is taken from it.
template <class V>
void softmax_columns(float* scores, int64_t keys, int64_t width, bool subtract, float* weights) {
  const int64_t end = keys * width;
  for (int64_t lane = 0; lane < width; lane += kLanes) {
    V largest = V::load(scores + lane);
    for (int64_t at = lane; at < end; at += width) largest = max(largest, V::load(scores + at));
    V total = V::splat(0);
    for (int64_t at = lane; at < end; at += width) {
      const V weight = softmax_weight(V::load(scores + at), largest);
      weight.store(scores + at);
      total = total + weight;
    }
    const V factor = V::splat(1) / total;
    for (int64_t at = lane; at < end; at += width) {
      const V share = V::load(scores + at) * factor;
      (subtract ? V::load(weights + at) - share : share).store(weights + at);
    }
  }
}

template <class Isa>
void attend_window(const WindowAttention& a, int64_t index, float* buffer) {
  using V = typename Isa::Vec;
  const int64_t head = index % a.heads;
  const int64_t first = a.bounds[index / a.heads];
  const int64_t tokens = a.bounds[index / a.heads + 1] - first;
  const int64_t size = a.head_dim;
  const int64_t rows = tokens + kWindowSlack;
  float* values = buffer;
  float* keys = values + rows * size;
  float* staging = keys + a.pairs * rows * size;
  float* queries = staging + kLanes * size;
  float* weights = queries + kWindowQueries * size;

  const WindowHead<V> source(a, first, head);
  source.gather(2, 0, tokens, values);
  for (int64_t pair = 0; pair < a.pairs; ++pair) {
    float* own = keys + pair * rows * size;
    source.gather(3 * pair + 1, 0, tokens, own);
    // Leftovers could be subnormal, which is slow.
    std::memset(own + tokens * size, 0, kWindowSlack * size * sizeof(float));
  }
  const int64_t step = round_up(ceil_div(tokens, ceil_div(tokens, kWindowQueries)), kLanes);
  for (int64_t query = 0; query < tokens; query += step) {
    const int64_t count = lesser(step, tokens - query);
    const int64_t width = round_up(count, kLanes);
    float* y = a.y + ((first + query) * a.heads + head) * size;
    for (int64_t i = 0; i < count * size; i += kLanes) {
      INT8_PREFETCH_L2(y + i / size * a.heads * size + i % size);
    }
    for (int64_t pair = 0; pair < a.pairs; ++pair) {
      float* scores = weights + pair * tokens * width;
      source.transpose_queries(3 * pair, query, count, width, staging, queries);
      multiply_small<Isa>({keys + pair * rows * size, size, 1}, tokens, size, queries, width,
                          scores, width);
      softmax_columns<V>(scores, tokens, width, pair > 0, weights);
    }
    multiply_small<Isa>({weights, 1, width}, count, tokens, values, size, y, a.heads * size);
  }
}

}  // namespace int8::cpu
