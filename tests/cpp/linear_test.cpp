// Every back end that this CPU supports, against scalar code, on buffers that end at a guard page.
#include <gtest/gtest.h>

#include <array>
#include <numeric>

#include "cpu/operators.h"
#include "tests/cpp/backends.h"
#include "tests/cpp/scalar.h"
#include "tests/cpp/support.h"

namespace int8::cpu::testing {
namespace {

TEST_P(EachBackend, LinearMatchesScalarCode) {
  for (int trial = 0; trial < 150; ++trial) {
    const RandomLinear layer(trial);
    SCOPED_TRACE(layer.describe());
    linear({*GetParam(), real_threads(1 + trial % 5)}, layer.problem());
    ASSERT_EQ(layer.actual(), layer.expected());
  }
}

TEST_P(EachBackend, LinearMatchesScalarCodeWithManyTokens) {
  const std::vector<Sizes> shapes = {{131, 128, 77, 1, 0},
                                     {200, 180, 192, 2, 64},
                                     {129, 61, 576, 18, 16},
                                     {300, 320, 64, 1, 64},
                                     {280, 3, 33000, 1, 0}};
  int seed = 0;
  for (const Sizes& sizes : shapes) {
    const RandomLinear layer(sizes, ++seed);
    SCOPED_TRACE(layer.describe());
    linear({*GetParam(), real_threads(1 + seed % 3)}, layer.problem());
    ASSERT_EQ(layer.actual(), layer.expected());
  }
}

// Codes and weights at the ends of their ranges, where a pair of products saturates 16 bits. AVX2
// takes one route where such pairs are rare, and another where they are common.
TEST_P(EachBackend, ExtremeCodesAreExact) {
  constexpr float kCodes[] = {127, -127, 65, 64, -64, -65, 1, 2};
  for (const int64_t m : {3, 19, 40, 133}) {
    for (const auto& [groups, spacing] : {std::pair{1, 1}, {2, 1}, {1, 16}, {2, 16}}) {
      const RandomLinear layer({m, 64, 192, groups, 0}, 0);
      std::mt19937 random(m);
      for (int64_t i = 0; i < m * 192; ++i) {
        layer.x()[i] = i / 4 % spacing == 0 ? kCodes[random() % (1 + i / 192 % 8)] : 3;
      }
      for (int8_t& w : layer.weight()) w = static_cast<int8_t>(random() % 4 == 0 ? -128 : 127);
      linear({*GetParam(), {}}, layer.problem());
      ASSERT_EQ(layer.actual(), layer.expected()) << layer.describe();
    }
  }
}

// The dot form of AVX2 spills only from long rows. A tile may mix tokens with few such pairs, with
// none and with too many.
TEST_P(EachBackend, ExtremeCodesInLongRowsAreExact) {
  constexpr int64_t kK = 2131;
  for (int64_t m = 4; m <= 8; ++m) {
    const RandomLinear layer({m, 21, kK, 1, 0}, 0);
    std::mt19937 random(m);
    for (int64_t token = 0; token < m; ++token) {
      const auto pairs = std::array{20, 0, 25, 500}[random() % 4];
      for (int i = 0; i < pairs; ++i) {
        float* pair = &layer.x()[token * kK + static_cast<int64_t>(random() % (kK / 2)) * 2];
        pair[0] = pair[1] = random() % 2 == 0 ? 127 : -127;
      }
      layer.x()[token * kK + kK - 1] = 127;
    }
    for (int8_t& w : layer.weight()) w = static_cast<int8_t>(random() % 4 == 0 ? -128 : 127);
    linear({*GetParam(), {}}, layer.problem());
    ASSERT_EQ(layer.actual(), layer.expected()) << layer.describe();
  }
}

TEST_P(EachBackend, SeveralCallersAtOnce) {
  std::vector<std::thread> callers;
  callers.reserve(4);
  for (const int64_t m : {2, 20, 70, 140}) {
    callers.emplace_back([m, backend = GetParam()] {
      const RandomLinear layer({m, 128, 256, 1, 256}, 0);
      linear({*backend, real_threads(2)}, layer.problem());
      EXPECT_EQ(layer.actual(), layer.expected());
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST_P(EachBackend, StochasticRoundingMovesLessThanOneStep) {
  const RandomLinear layer({9, 1, 333, 1, 0}, 0);
  const Guarded<int8_t> codes(layer.x().end() - layer.x().begin());
  const Guarded<float> scales(9);
  quantize({*GetParam(), {}},
           {layer.x().in(333), 9, 333, 0, 1, false, codes.out(333).data, scales.begin(), 5});
  float farthest = 0;
  for (int64_t i = 0; &codes[i] != codes.end(); ++i) {
    farthest =
        std::max(farthest, std::abs(static_cast<float>(codes[i]) - layer.x()[i] / scales[i / 333]));
  }
  EXPECT_GT(farthest, 0.9F);
  EXPECT_LE(farthest, 1.0F);
}

TEST_P(EachBackend, QuantizeAndDequantizeMatchScalarCode) {
  for (int trial = 0; trial < 50; ++trial) {
    const RandomLinear layer(trial);
    SCOPED_TRACE(layer.describe());
    const auto [m, n, k, groups, rotation] = layer.sizes();
    const Guarded<int8_t> codes(m * k);
    const Guarded<float> scales(m * groups);
    const Guarded<float> restored(m * k);
    const Context context = {*GetParam(), real_threads(3)};
    quantize(context, {layer.problem().prologue.x, m, k, rotation, groups, false, codes.out(k).data,
                       scales.begin()});
    dequantize(context, {Format::kInt8, codes.in(k), scales.in(groups), m, k, groups}, rotation,
               restored.out(k));
    ASSERT_EQ(restored.copy(), layer.round_trip_of_x());
  }
}

TEST_P(EachBackend, FloatWeightsOfWholeNumbersAreExact) {
  for (int64_t size = 1; size < 70; ++size) {
    const int64_t m = 1 + size % 19;
    const int64_t n = 1 + size * 7 % 37;
    const Guarded<float> x(m * size);
    const Guarded<float> w(n * size);
    const Guarded<float> y(m * n);
    for (int64_t i = 0; i < m * size; ++i) x[i] = static_cast<float>(i % 23 - 11);
    for (int64_t i = 0; i < n * size; ++i) w[i] = static_cast<float>(i % 17 - 8);
    Linear problem = {m, {}, {{Format::kFloat, w.in(size), {}, n, size}}, {}};
    problem.prologue.x = x.in(size);
    problem.epilogue.y = y.out(n);
    linear({*GetParam(), {}}, problem);
    for (int64_t i = 0; i < m * n; ++i) {
      const float* row = &x[i / n * size];
      ASSERT_EQ(y[i], std::inner_product(row, row + size, &w[i % n * size], 0.0F)) << size;
    }
  }
}

}  // namespace
}  // namespace int8::cpu::testing
