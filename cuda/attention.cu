// Attention over a cache: one launch appends the keys and values, and one attends.
// A lane holds elements lane, lane + 32, ... of a head. The order of every sum depends only on the
// token's own position and window.
#include <stdexcept>

#include "cuda/kernels/memory.cuh"

namespace int8::cuda {
namespace {

constexpr int kParts = 8;
constexpr int64_t kMaxHeadDim = int64_t{32} * kParts;
constexpr int kKeys = 4;  // that a warp has in flight
using Head = float[kParts];

INT8_DEVICE int64_t element(int part) { return lane_index() + 32 * part; }

INT8_DEVICE void load_head(const float* from, int64_t size, Head& head) {
  INT8_UNROLLED
  for (int i = 0; i < kParts; ++i) head[i] = element(i) < size ? from[element(i)] : 0;
}

INT8_DEVICE void store_head(const Head& head, int64_t size, float* to) {
  INT8_UNROLLED
  for (int i = 0; i < kParts; ++i) {
    if (element(i) < size) to[element(i)] = head[i];
  }
}

INT8_DEVICE float dot(const Head& a, const Head& b) {
  float sum = 0;
  INT8_UNROLLED
  for (int i = 0; i < kParts; ++i) sum = fmaf(a[i], b[i], sum);
  return warp_sum(sum);
}

// Normalises a head if there is a weight, then applies RoPE to its two halves.
INT8_DEVICE void prepare_head(const Attention& a, const float* from, const Matrix& norm,
                              int64_t position, Head& head) {
  load_head(from, a.head_dim, head);
  const float rms = 1 / sqrtf(dot(head, head) / static_cast<float>(a.head_dim) + a.norm_eps);
  const auto normed = [&](int64_t i) {
    return norm.data == nullptr ? from[i] : from[i] * rms * load_one(norm, 0, i);
  };
  const int64_t half = a.head_dim / 2;
  const float* angles = a.rope + position * a.head_dim;
  INT8_UNROLLED
  for (int part = 0; part < kParts; ++part) {
    const int64_t i = element(part);
    if (i < half) {
      head[part] = normed(i) * angles[i] - normed(i + half) * angles[half + i];
    } else if (i < a.head_dim) {
      head[part] = normed(i) * angles[i - half] + normed(i - half) * angles[i];
    }
  }
}

INT8_DEVICE bool fits(const Attention& a, int64_t sequence) {
  return a.starts[sequence] >= 0 && a.starts[sequence] <= a.capacity - a.tokens;
}

// A warp for each new key.
INT8_KERNEL void append_kernel(Attention a) {
  await_earlier_kernels();
  const int64_t index = block_index() * kWarps + warp_index();
  const int64_t head = index % a.kv_heads;
  const int64_t row = index / a.kv_heads;
  const int64_t sequence = row / a.tokens;
  if (sequence >= a.batch || !fits(a, sequence)) return;
  const int64_t position = a.starts[sequence] + row % a.tokens;
  Head values;
  prepare_head(a, projected(a, row, a.heads + head), a.k_norm, position, values);
  store_head(values, a.head_dim, cached(a, sequence, 0, head, position));
  load_head(projected(a, row, a.heads + a.kv_heads + head), a.head_dim, values);
  store_head(values, a.head_dim, cached(a, sequence, 1, head, position));
}

// A softmax in progress: the largest score, and the weights and weighted values relative to it.
struct Partial {
  float top = -INFINITY;
  float total = 0;
  Head mix = {};
};

INT8_DEVICE void add_keys(const Attention& a, const Head& query, const float* keys,
                          const float* values, int64_t count, Partial& partial) {
  Head key[kKeys];
  Head value[kKeys];
  INT8_UNROLLED
  for (int j = 0; j < kKeys; ++j) {
    load_head(keys + lesser(j, count - 1) * a.head_dim, a.head_dim, key[j]);
    load_head(values + lesser(j, count - 1) * a.head_dim, a.head_dim, value[j]);
  }
  INT8_UNROLLED
  for (int j = 0; j < kKeys; ++j) {
    if (j >= count) break;
    const float score = dot(query, key[j]) * a.scale;
    const float top = fmaxf(partial.top, score);
    const float kept = expf(partial.top - top);
    const float weight = expf(score - top);
    partial.top = top;
    partial.total = fmaf(partial.total, kept, weight);
    INT8_UNROLLED
    for (int i = 0; i < kParts; ++i)
      partial.mix[i] = fmaf(partial.mix[i], kept, weight * value[j][i]);
  }
}

struct Shared {
  float top[kWarps];
  float total[kWarps];
  float mix[kWarps][kMaxHeadDim];
};

// A block for each query, whose warps share its keys.
INT8_KERNEL void attend_kernel(Attention a) {
  await_earlier_kernels();
  const int64_t head = block_index() % a.heads;
  const int64_t row = block_index() / a.heads;
  const int64_t sequence = row / a.tokens;
  float* out = a.y + block_index() * a.head_dim;
  if (!fits(a, sequence)) {
    if (thread_index() < a.head_dim) out[thread_index()] = NAN;
    return;
  }
  const Window window = window_of(a, sequence, row % a.tokens);
  const int64_t kv_head = head / (a.heads / a.kv_heads);
  Head query;
  prepare_head(a, projected(a, row, head), a.q_norm, window.position, query);
  Partial partial;
  for (int64_t j = int64_t{kKeys} * warp_index(); j < window.count; j += int64_t{kKeys} * kWarps) {
    add_keys(a, query, cached(a, sequence, 0, kv_head, window.first + j),
             cached(a, sequence, 1, kv_head, window.first + j), window.count - j, partial);
  }

  Shared& shared = *static_cast<Shared*>(shared_memory());
  if (lane_index() == 0) {
    shared.top[warp_index()] = partial.top;
    shared.total[warp_index()] = partial.total;
  }
  store_head(partial.mix, a.head_dim, shared.mix[warp_index()]);
  sync_block();
  if (thread_index() >= a.head_dim) return;
  float top = -INFINITY;
  for (const float one : shared.top) top = fmaxf(top, one);
  float total = 0;
  float mix = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    const float weight = expf(shared.top[warp] - top);
    total = fmaf(shared.total[warp], weight, total);
    mix = fmaf(shared.mix[warp][thread_index()], weight, mix);
  }
  out[thread_index()] = mix / total;
}

}  // namespace

void attention(const Context& context, const Attention& problem) {
  static_assert(kMaxHeadDim <= kThreads);
  if (problem.head_dim > kMaxHeadDim)
    throw std::runtime_error("on CUDA, head_dim must be at most 256");
  const int64_t rows = problem.batch * problem.tokens;
  launch(context, append_kernel, ceil_div(rows * problem.kv_heads, kWarps), 0, problem);
  launch(context, attend_kernel, rows * problem.heads, sizeof(Shared), problem);
}

}  // namespace int8::cuda
