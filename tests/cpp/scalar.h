// A random INT8 layer, and its result by the slow and obvious route.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <string>

#include "cpu/operators.h"
#include "tests/cpp/support.h"

namespace int8::cpu::testing {

inline std::vector<float> rotated(std::vector<float> values, int64_t group) {
  if (group == 0) return values;
  for (float& value : values) value /= std::sqrt(static_cast<float>(group));
  for (size_t stride = 1; static_cast<int64_t>(stride) < group; stride *= 4) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (i / stride % 4 != 0) continue;
      const float a = values[i];
      const float b = values[i + stride];
      const float c = values[i + 2 * stride];
      const float d = values[i + 3 * stride];
      values[i] = (a + b) + (c - d);
      values[i + stride] = (a + b) - (c - d);
      values[i + 2 * stride] = (c + d) + (a - b);
      values[i + 3 * stride] = (c + d) - (a - b);
    }
  }
  return values;
}

// Replaces the values by their codes, and returns the scale.
inline float encode_run(float* values, int64_t count) {
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
  const float scale = std::max(largest / 127, 1e-30F);
  for (int64_t i = 0; i < count; ++i) values[i] = std::nearbyint(values[i] / scale);
  return scale;
}

struct Sizes {
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t groups;
  int64_t rotation;
};

class RandomLinear {
 public:
  explicit RandomLinear(int seed) : RandomLinear(draw_sizes(seed), seed) {}
  RandomLinear(const Sizes& sizes, int seed)
      : s_(sizes),
        x_(s_.m * s_.k),
        weight_(s_.n * s_.k),
        scale_(s_.n * s_.groups),
        bias_(s_.n),
        residual_(s_.m * s_.n),
        y_(s_.m * s_.n) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    for (const Guarded<float>* values : {&x_, &scale_, &bias_, &residual_}) {
      std::generate(values->begin(), values->end(), [&] { return normal(random); });
    }
    std::generate(weight_.begin(), weight_.end(), [&] { return static_cast<int8_t>(random()); });
  }

  [[nodiscard]] Sizes sizes() const { return s_; }
  [[nodiscard]] const Guarded<float>& x() const { return x_; }
  [[nodiscard]] const Guarded<int8_t>& weight() const { return weight_; }
  [[nodiscard]] std::string describe() const {
    std::string text = "M, N, K, groups, rotation:";
    for (const int64_t size : {s_.m, s_.n, s_.k, s_.groups, s_.rotation}) {
      text += " " + std::to_string(size);
    }
    return text;
  }

  [[nodiscard]] Linear problem() const {
    return {s_.m,
            {x_.in(s_.k), Activation::kNone, {}, 0, s_.rotation},
            {{Format::kInt8, weight_.in(s_.k), scale_.in(s_.groups), s_.n, s_.k, s_.groups}},
            {y_.out(s_.n), bias_.in(s_.n), residual_.in(s_.n), {}}};
  }

  [[nodiscard]] std::vector<float> actual() const { return y_.copy(); }

  [[nodiscard]] std::vector<float> expected() const {
    std::vector<float> codes = rotated(x_.copy(), s_.rotation);
    std::vector<float> y;
    for (int64_t m = 0; m < s_.m; ++m) {
      const float step = encode_run(&codes[m * s_.k], s_.k);
      for (int64_t n = 0; n < s_.n; ++n) {
        y.push_back(residual_[m * s_.n + n] + (product(&codes[m * s_.k], step, n) + bias_[n]));
      }
    }
    return y;
  }

  // x, quantised as a weight would be and dequantised again.
  [[nodiscard]] std::vector<float> round_trip_of_x() const {
    std::vector<float> values = rotated(x_.copy(), s_.rotation);
    const int64_t run = s_.k / s_.groups;
    for (int64_t at = 0; at < s_.m * s_.k; at += run) {
      const float scale = encode_run(&values[at], run);
      for (int64_t i = at; i < at + run; ++i) values[i] *= scale;
    }
    return rotated(values, s_.rotation);
  }

 private:
  static Sizes draw_sizes(int seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
    Sizes s = {up_to(seed % 2 == 0 ? 16 : 150), up_to(150), 0, 1, 0};
    if (seed % 3 != 0) s.rotation = int64_t{1} << (2 * up_to(5));
    const int64_t unit = std::max<int64_t>(s.rotation, seed % 5 < 2 ? 32 : 1);
    s.k = unit * up_to(std::max<int64_t>(2, 700 / unit));
    if (seed % 5 < 2) s.groups = s.k / (s.k % 96 == 0 ? 96 : 32);
    return s;
  }

  float product(const float* codes, float step, int64_t n) const {
    const int64_t run = s_.k / s_.groups;
    float total = 0;
    for (int64_t group = 0; group < s_.groups; ++group) {
      int64_t sum = 0;
      for (int64_t k = group * run; k < (group + 1) * run; ++k) {
        sum += static_cast<int64_t>(codes[k]) * weight_[n * s_.k + k];
      }
      if (s_.groups == 1) return static_cast<float>(sum) * (step * scale_[n]);
      total = std::fma(static_cast<float>(sum), scale_[n * s_.groups + group], total);
    }
    return total * step;
  }

  Sizes s_;
  Guarded<float> x_;
  Guarded<int8_t> weight_;
  Guarded<float> scale_;
  Guarded<float> bias_;
  Guarded<float> residual_;
  Guarded<float> y_;
};

}  // namespace int8::cpu::testing
