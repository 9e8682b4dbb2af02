// Weights of 3 to 6 bits against the INT8 weights that scalar code says they stand for.
#include "core/low_bits.h"

#include <numeric>

#include "tests/cpp/backends.h"
#include "tests/cpp/scalar.h"

namespace int8::cpu::testing {
namespace {

class LowBitWeight {
 public:
  LowBitWeight(Format format, int64_t n, int64_t k, int64_t group_size, bool has_codebook, int seed)
      : bits_(bits_of(format)),
        planes_(n * k * bits_ / 8),
        group_scales_(n * k / group_size),
        codebook_(1 << bits_),
        weight_{format,
                planes_.in(k * bits_ / 8),
                {},
                n,
                k,
                1,
                group_scales_.in(k / group_size),
                group_size,
                has_codebook ? codebook_.in(0) : Matrix{}} {
    std::mt19937 random(seed);
    for (int8_t& byte : planes_) byte = static_cast<int8_t>(random());
    // Now and then, scales of either sign and any size.
    const int spread = seed % 4 == 0 ? 256 : 40;
    for (int8_t& byte : group_scales_)
      byte = static_cast<int8_t>((has_codebook ? 90 : 45) + random() % spread);
    for (float& level : codebook_) level = std::uniform_real_distribution<float>(-1, 1)(random);
    std::sort(codebook_.begin(), codebook_.end());
  }

  [[nodiscard]] Weight with_scale(const Matrix& scale) const {
    Weight weight = weight_;
    weight.scale = scale;
    return weight;
  }

  [[nodiscard]] QuantizeLowBits filled_from(const Matrix& w, float* scales, int64_t seed) const {
    return {{w, weight_.n, weight_.k, 64, 1, false, planes_.out(0).data, scales, seed},
            weight_.format,
            weight_.group_size,
            weight_.codebook,
            group_scales_.out(0).data};
  }

  [[nodiscard]] int8_t int8_at(int64_t index) const {
    const int64_t column = index % weight_.k;
    const int64_t low = bits_ == 3 ? 2 : 4;
    const auto field = [&](int64_t start, int64_t width) {
      const int64_t at = (index - column) * bits_ + start + column * width;
      return width == 0 ? 0 : static_cast<uint8_t>(planes_[at / 8]) >> at % 8 & ((1 << width) - 1);
    };
    const int code = field(0, low) | field(weight_.k * low, bits_ - low) << low;
    const int byte = static_cast<uint8_t>(group_scales_[index / weight_.group_size]);
    const int exponent = byte >> 3 & 15;
    const float size = std::ldexp(static_cast<float>(byte % 8 + (exponent > 0 ? 8 : 0)),
                                  std::max(exponent, 1) - 10);
    const float level = weight_.codebook.data == nullptr
                            ? static_cast<float>(code - (1 << (bits_ - 1)))
                            : codebook_[code];
    return static_cast<int8_t>(
        std::clamp(std::nearbyint(level * (byte < 128 ? size : -size)), -127.0F, 127.0F));
  }

 private:
  int bits_;
  Guarded<int8_t> planes_;
  Guarded<int8_t> group_scales_;
  Guarded<float> codebook_;
  Weight weight_;
};

TEST_P(EachBackend, LowBitsEqualTheirInt8Weights) {
  constexpr int64_t kTokens[] = {1, 2, 3, 4, 5, 7, 8, 9, 13, 19, 131};
  constexpr int64_t kColumns[] = {64, 192, 256, 576, 1280, 4160, 8448};
  for (int trial = 0; trial < 88; ++trial) {
    const Format format = kLowBitFormats[trial / 11 % 4];
    const int64_t k = kColumns[trial % 7];
    const int64_t n = 1 + trial * 29 % (k > 1280 ? 6 : 75);
    const int64_t group_size = trial % 3 > 0 ? 16 : std::gcd(k, 32 << trial % 4);
    const RandomLinear layer({kTokens[trial % 11], n, k, 1, 64}, trial);
    const LowBitWeight weight(format, n, k, group_size, bits_of(format) <= 4 && trial % 5 > 0,
                              trial);
    for (int64_t i = 0; i < n * k; ++i) layer.weight()[i] = weight.int8_at(i);
    SCOPED_TRACE(layer.describe() + ", trial " + std::to_string(trial));
    const Context context = {*GetParam(), real_threads(1 + trial % 3)};
    Linear problem = layer.problem();
    const Weight int8 = problem.weights[0];
    problem.weights = {weight.with_scale(int8.scale)};
    linear(context, problem);
    ASSERT_EQ(layer.actual(), layer.expected());

    const Guarded<float> actual(n * k);
    const Guarded<float> expected(n * k);
    dequantize(context, problem.weights[0], 64, actual.out(k));
    dequantize(context, int8, 64, expected.out(k));
    ASSERT_EQ(actual.copy(), expected.copy());
  }
}

TEST_P(EachBackend, EachLowBitHalvesTheError) {
  const RandomLinear layer({9, 1, 320, 1, 0}, 0);
  const Context context = {*GetParam(), real_threads(2)};
  for (const Format format : kLowBitFormats) {
    for (const int seed : {0, 1}) {
      const LowBitWeight weight(format, 9, 320, 16, false, 0);
      const Guarded<float> scales(9);
      const Guarded<float> restored(int64_t{9} * 320);
      quantize_low_bits(context, weight.filled_from(layer.x().in(320), scales.begin(), seed));
      dequantize(context, weight.with_scale(scales.in(1)), 64, restored.out(320));
      float squares = 0;
      for (int64_t i = 0; &restored[i] != restored.end(); ++i)
        squares += (restored[i] - layer.x()[i]) * (restored[i] - layer.x()[i]);
      // Rounding at random doubles the variance.
      const float error = std::sqrt(squares / (9 * 320) / static_cast<float>(1 + seed));
      EXPECT_NEAR(std::ldexp(error, bits_of(format)), 1.3, 0.2) << bits_of(format);
    }
  }
}

}  // namespace
}  // namespace int8::cpu::testing
