// The prologue, the rotation and the quantiser, in registers, with the CPU's roundings.
// A warp takes a chunk of one row. Rotations up to kNearRotation stay within it.
#pragma once

#include "cuda/kernels/memory.cuh"

namespace int8::cuda {

inline constexpr int64_t kNearRotation = 256;

// Rows of K values to be: a prologue's, or with `scale` a weight's dequantised ones.
struct Source {
  Prologue prologue;
  int64_t k = 0;
  Matrix scale;
  int64_t scale_run = 0;
};

INT8_DEVICE void multiply(Run& v, float factor) {
  INT8_UNROLLED
  for (float& value : v) value *= factor;
}

// The stages of the rotation that fit in a warp, after the whole rotation's normalising factor.
INT8_DEVICE void rotate_near(Run& v, int64_t group) {
  if (group < 4) return;
  multiply(v, 1 / sqrtf(static_cast<float>(group)));
  INT8_UNROLLED
  for (int i = 0; i < kRun; i += 4) butterfly(v[i], v[i + 1], v[i + 2], v[i + 3]);
  if (group < 16) return;
  INT8_UNROLLED
  for (int i = 0; i < 4; ++i) butterfly(v[i], v[i + 4], v[i + 8], v[i + 12]);
  for (int lanes = 1; lanes <= 4 && int64_t{4} * kRun * lanes <= group; lanes *= 4) {
    INT8_UNROLLED
    for (float& value : v) {
      const float other = exchange(value, lanes);
      value = (value + other) + exchange(value - other, 2 * lanes);
    }
  }
}

// A norm makes a row (x - mean) * factor.
struct Moments {
  float mean;
  float factor;
};

// By one warp, so that the order of the sums is always the same.
INT8_DEVICE Moments row_moments(const Prologue& p, int64_t row, int64_t k) {
  if (!needs_moments(p.activation)) return {0, 1};
  const auto mean_of = [&](auto add) {
    float sum = 0;
    for (int64_t at = int64_t{kRun} * lane_index(); at < k; at += kChunk) {
      Run v;
      load_run(p.x, row, at, k - at, v);
      INT8_UNROLLED
      for (int i = 0; i < kRun; ++i) sum = at + i < k ? add(v[i], sum) : sum;
    }
    return warp_sum(sum) / static_cast<float>(k);
  };
  const float mean = p.activation == Activation::kLayerNorm
                         ? mean_of([](float x, float sum) { return sum + x; })
                         : 0;
  const float variance = mean_of([=](float x, float sum) { return fmaf(x - mean, x - mean, sum); });
  return {mean, 1 / sqrtf(variance + p.norm_eps)};
}

INT8_DEVICE void dynamic_tanh(Run& v, const Matrix& weight, int64_t at, int64_t left) {
  Run alpha;
  Run gamma;
  Run beta;
  load_run(weight, 0, at, left, alpha);
  load_run(weight, 1, at, left, gamma);
  load_run(weight, 2, at, left, beta);
  INT8_UNROLLED
  for (int i = 0; i < kRun; ++i) v[i] = fmaf(tanhf(v[i] * alpha[i]), gamma[i], beta[i]);
}

INT8_DEVICE float activate(float x, Activation activation) {
  if (activation == Activation::kGelu) return 0.5F * x * erfcf(x * -0.70710678F);
  const float gelu_slope = 1.59576912F * fmaf(x * x, 0.044715F, 1);
  return x / (1 + expf(activation == Activation::kSwiGlu ? -x : -x * gelu_slope));
}

// This lane's run of a chunk. The whole warp must call it.
INT8_DEVICE void source_values(const Source& source, int64_t row, int64_t at, Moments moments,
                               Run& v) {
  const Prologue& p = source.prologue;
  const int64_t left = source.k - at;
  const bool normed = p.activation == Activation::kRmsNorm;
  load_run(p.x, row, at, left, v);
  if (source.scale.data != nullptr && left > 0) {
    multiply(v, as<float>(address(source.scale, row, at / source.scale_run)));
  } else if (needs_moments(p.activation)) {
    INT8_UNROLLED
    for (int i = 0; i < kRun; ++i) v[i] = i < left ? (v[i] - moments.mean) * moments.factor : 0;
  } else if (p.activation == Activation::kDynamicTanh) {
    dynamic_tanh(v, p.norm_weight, at, left);
  } else if (p.activation != Activation::kNone) {
    INT8_UNROLLED
    for (float& value : v) value = activate(value, p.activation);
  }
  if (normed || is_gated(p.activation)) {
    const Matrix second =
        normed ? p.norm_weight : Matrix{address(p.x, row, source.k), p.x.dtype, 0};
    Run other;
    load_run(second, 0, at, left, other);
    INT8_UNROLLED
    for (int i = 0; i < kRun; ++i) v[i] *= other[i];
  }
  rotate_near(v, p.rotation);
}

// As bits, among which NaN beats infinity beats every other magnitude.
INT8_DEVICE uint32_t largest_magnitude(const Run& v) {
  uint32_t largest = 0;
  INT8_UNROLLED
  for (const float value : v) {
    const uint32_t bits = float_bits(value) & 0x7FFFFFFFU;
    largest = bits > largest ? bits : largest;
  }
  return largest;
}

// A NaN scale gives codes of zero.
INT8_DEVICE Words encode(const Run& v, float scale) {
  Words codes = {};
  if (!(scale > 0)) return codes;
  INT8_UNROLLED
  for (int i = 0; i < kRun; ++i) {
    codes.word[i / 4] |= (static_cast<uint32_t>(nearest_integer(v[i] / scale)) & 0xFFU)
                         << (8U * (i % 4));
  }
  return codes;
}

struct RowStatistics {
  uint32_t largest[kMaxDecodeTokens];
  Moments moments[kMaxDecodeTokens];
};

// The block quantises `codes.m` rows from `first`, at most kMaxDecodeTokens, and ends on a barrier.
// A warp keeps its first chunk in registers until the scale is known, and computes the others
// twice.
INT8_DEVICE void quantize_rows(const Source& source, int64_t first, const Codes& codes,
                               RowStatistics& shared) {
  const Prologue& p = source.prologue;
  const int rows = static_cast<int>(codes.m);
  for (int row = warp_index(); row < rows; row += kWarps) {
    const Moments moments = row_moments(p, first + row, source.k);
    if (lane_index() == 0) {
      shared.moments[row] = moments;
      shared.largest[row] = 0;
    }
  }
  sync_block();
  const int chunks = static_cast<int>(ceil_div(source.k, kChunk));
  const auto column = [&](int unit) {
    return unit % chunks * kChunk + int64_t{kRun} * lane_index();
  };
  const int units = rows * chunks;
  // Downwards and then upwards, so that the chunk that ends the first pass begins the second.
  const int last = warp_index() + (units - 1 - warp_index() + kWarps) / kWarps * kWarps - kWarps;
  Run v = {};
  for (int unit = last; unit >= 0; unit -= kWarps) {
    source_values(source, first + unit / chunks, column(unit), shared.moments[unit / chunks], v);
    const uint32_t largest = warp_max(largest_magnitude(v));
    if (lane_index() == 0) atomic_max(&shared.largest[unit / chunks], largest);
  }
  sync_block();
  for (int unit = warp_index(); unit < units; unit += kWarps) {
    const int row = unit / chunks;
    if (unit != warp_index())
      source_values(source, first + row, column(unit), shared.moments[row], v);
    if (column(unit) < round_up(source.k, 64)) {
      as<Words>(codes.data + row * codes.row_bytes + column(unit)) =
          encode(v, scale_for(float_from_bits(shared.largest[row])));
    }
  }
  if (thread_index() < rows) {
    codes.scales[thread_index()] = scale_for(float_from_bits(shared.largest[thread_index()]));
  }
  sync_block();
}

}  // namespace int8::cuda
