// The CUDA kernels' own source on the host, against the CPU's results.
#include <gtest/gtest.h>

#include <deque>
#include <utility>

#include "cuda/launches.h"
#include "cuda/platform.cuh"
#include "tests/cpp/scalar.h"

namespace int8::cuda {

// CUTLASS's main loops cannot run here. layouts_test.cpp covers what joins them to the rest.
void gemm_mma(const Context& context, const Product& product) { gemm_direct(context, product); }
void gemm_wgmma(const Context& context, const Product& product) { gemm_direct(context, product); }

namespace {

using cpu::testing::Guarded;
using cpu::testing::RandomLinear;

class Emulated : public ::testing::Test {
 protected:
  // Few multiprocessors make each block take several rounds of tiles; many make warps share a tile.
  Context card(int multiprocessors, int64_t shared_bytes = 64 << 10) {
    const Card described = {80, 80, multiprocessors, shared_bytes, false};
    return {described, supported(described), nullptr, [this](int64_t bytes) -> void* {
              const Guarded<char>& memory = temporaries_.emplace_back(round_up(bytes, 16));
              std::fill(memory.begin(), memory.end(), '\x7F');
              return memory.begin();
            }};
  }
  static cpu::Context host() {
    static const cpu::Backend portable = cpu::make_portable();
    return {portable, {}};
  }

  // Random values of a float dtype, `offset` elements off alignment.
  Matrix random(int64_t rows, int64_t columns, DType dtype, int64_t offset = 0) {
    const MutableMatrix values = blank(rows, columns + offset, dtype);
    for (int64_t i = 0; i < rows * (columns + offset); ++i) {
      const float value = std::normal_distribution<float>()(random_);
      const uint32_t half = dtype == DType::kFloat16 ? to_float16(value) : to_bfloat16(value);
      const uint32_t bits = dtype == DType::kFloat32 ? float_bits(value) : half;
      std::memcpy(address(values, 0, i), &bits, element_bytes(dtype));
    }
    return {address(values, 0, offset), dtype, values.row_bytes};
  }
  MutableMatrix blank(int64_t rows, int64_t columns, DType dtype) {
    const int64_t row_bytes = columns * element_bytes(dtype);
    return {temporaries_.emplace_back(rows * row_bytes).begin(), dtype, row_bytes};
  }
  static std::string bytes(const MutableMatrix& matrix, int64_t rows) {
    return {matrix.data, matrix.data + rows * matrix.row_bytes};
  }
  static void expect_near(const void* actual, const void* expected, int64_t count,
                          float tolerance) {
    for (int64_t i = 0; i < count; ++i) {
      ASSERT_NEAR(static_cast<const float*>(actual)[i], static_cast<const float*>(expected)[i],
                  tolerance)
          << i;
    }
  }

 private:
  std::deque<Guarded<char>> temporaries_;
  std::mt19937 random_{::testing::UnitTest::GetInstance()->current_test_info()->line() + 0U};
};

constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

TEST_F(Emulated, LinearMatchesScalarCodeBitForBit) {
  for (int trial = 0; trial < 60; ++trial) {
    const RandomLinear layer(trial);
    SCOPED_TRACE(layer.describe());
    linear(card(trial % 4 == 0 ? 1 : 132, trial % 7 == 0 ? 9 << 10 : 64 << 10), layer.problem());
    ASSERT_EQ(layer.actual(), layer.expected());
  }
}

TEST_F(Emulated, LongRowsAndNoInputs) {
  for (const cpu::testing::Sizes& sizes : {cpu::testing::Sizes{2, 9, 8192, 1, 256},
                                           {17, 3, 5000, 1, 4},
                                           {1, 8, 4096, 32, 4096},
                                           {3, 5, 0, 1, 64},
                                           {20, 5, 0, 1, 0}}) {
    const RandomLinear layer(sizes, 1);
    linear(card(132), layer.problem());
    ASSERT_EQ(layer.actual(), layer.expected()) << layer.describe();
  }
}

TEST_F(Emulated, EveryDtypeAndSeveralWeightsMatchTheCpuBitForBit) {
  for (int64_t trial = 0; trial < 18; ++trial) {
    const int64_t m = trial % 2 == 0 ? 1 + trial % 16 : 20;
    const RandomLinear layer({m, 40, 192, 1, 64}, 0);
    Linear problem = layer.problem();
    const Weight whole = problem.weights[0];
    problem.weights.clear();
    for (const int64_t n : {9, 0, 16, 1, 40})
      problem.weights.push_back({whole.format, whole.values, whole.scale, n, 192, 1});
    problem.weights[2].scale.row_bytes = 0;
    problem.prologue.x = random(m, 192, kFloats[trial % 3], trial % 4);
    const DType out = kFloats[trial / 3 % 3];
    problem.epilogue = {blank(m, 66, out), random(1, 66, kFloats[trial % 3]), random(m, 66, out, 1),
                        random(1, 66, out)};
    cpu::linear(host(), problem);
    const std::string expected = bytes(std::exchange(problem.epilogue.y, blank(m, 66, out)), m);
    linear(card(2), problem);
    ASSERT_EQ(bytes(problem.epilogue.y, m), expected) << trial;
  }
}

TEST_F(Emulated, DecodeIsOneLaunchWithEveryFusion) {
  const RandomLinear layer({16, 24, 1024, 1, 256}, 0);
  Linear problem = layer.problem();
  problem.prologue.activation = Activation::kRmsNorm;
  problem.prologue.norm_weight = random(1, 1024, DType::kBFloat16);
  const int64_t before = emulated::launches();
  linear(card(132), problem);
  EXPECT_EQ(emulated::launches() - before, 1);
}

TEST_F(Emulated, AFaultStaysInItsRow) {
  for (const int64_t m : {3, 20}) {
    const RandomLinear layer({m, 8, 64, 1, 16}, 0);
    const std::vector<float> expected = layer.expected();
    const Linear problem = layer.problem();
    const float fault = m == 3 ? NAN : -INFINITY;
    std::memcpy(const_cast<char*>(address(problem.prologue.x, 1, 5)), &fault, sizeof fault);
    linear(card(4), problem);
    const std::vector<float> actual = layer.actual();
    for (int64_t i = 0; i < m * 8; ++i)
      EXPECT_TRUE(i / 8 == 1 ? std::isnan(actual[i]) : actual[i] == expected[i]);
  }
}

// A fused INT8 layer must equal the plain one on the prologue's result, which must be near the
// CPU's.
TEST_F(Emulated, ProloguesAndFloatWeights) {
  for (int trial = 0; trial < 16; ++trial) {
    const int64_t m = trial < 8 ? 2 : 19;
    const int64_t k = (trial + trial / 8) % 2 == 0 ? 576 : 37;
    const RandomLinear layer({m, 11, k, 1, 0}, trial);
    Linear problem = layer.problem();
    problem.prologue = {random(m, 2 * k, kFloats[trial % 3]), static_cast<Activation>(trial % 8),
                        random(3, k, DType::kFloat16), 1e-3F, k == 576 ? 64 : 0};
    linear(card(4), problem);
    const std::vector<float> fused = layer.actual();
    Linear plain = problem;
    plain.prologue = materialize(card(4), problem.prologue, m, k);
    cpu::linear(host(), plain);
    EXPECT_EQ(fused, layer.actual()) << trial;

    problem.weights = {{Format::kFloat, random(11, k, kFloats[trial / 2 % 3]), {}, 11, k, 1}};
    cpu::linear(host(), problem);
    const std::vector<float> expected = layer.actual();
    linear(card(4), problem);
    const std::vector<float> actual = layer.actual();
    expect_near(actual.data(), expected.data(), m * 11, 1e-4F);
    problem.m = 1;
    linear(card(4), problem);
    EXPECT_EQ(layer.actual(), actual) << "a row must not depend on M";
  }
}

TEST_F(Emulated, QuantizeAndDequantizeMatchTheCpuBitForBit) {
  for (int trial = 0; trial < 30; ++trial) {
    const auto [m, n, k, groups, rotation] = RandomLinear(2 * trial).sizes();
    const bool per_tensor = groups == 1 && trial % 2 == 0;
    const DType dtype = kFloats[trial % 3];
    const Matrix w = random(m, k, dtype, trial % 2);
    std::string results[2];
    for (const bool on_card : {false, true}) {
      const MutableMatrix codes = blank(m, k, DType::kInt8);
      const Guarded<float> scales(per_tensor ? 1 : m * groups);
      const MutableMatrix restored = blank(m, k, dtype);
      const Quantize problem = {w, m, k, rotation, groups, per_tensor, codes.data, scales.begin()};
      const Weight weight = {
          Format::kInt8, {codes.data, DType::kInt8, k}, scales.in(per_tensor ? 0 : groups), m, k,
          groups};
      on_card ? quantize(card(4), problem) : cpu::quantize(host(), problem);
      on_card ? dequantize(card(4), weight, rotation, restored)
              : cpu::dequantize(host(), weight, rotation, restored);
      results[static_cast<int>(on_card)] =
          bytes(codes, m) + bytes(scales.out(groups), per_tensor ? 1 : m) + bytes(restored, m);
    }
    ASSERT_EQ(results[1], results[0]) << trial;
  }
}

TEST_F(Emulated, AttentionIsNearTheCpus) {
  for (const int64_t size : {2, 24, 128, 256}) {
    const auto floats = [&](int64_t count) {
      return reinterpret_cast<const float*>(random(1, count, DType::kFloat32).data);
    };
    int64_t starts[] = {0, 67};
    const Matrix norm = size == 24 ? Matrix{} : random(1, size, DType::kBFloat16);
    const int64_t cache_size = size * 2 * 2 * 2 * 70;
    const int64_t y_size = size * 2 * 3 * 4;
    const float* past = floats(cache_size);
    const Guarded<float> caches[] = {Guarded<float>(cache_size), Guarded<float>(cache_size)};
    const Guarded<float> ys[] = {Guarded<float>(y_size), Guarded<float>(y_size)};
    for (const Guarded<float>& cache : caches) std::copy_n(past, cache_size, cache.begin());
    Attention a = {floats(2 * y_size),
                   caches[0].begin(),
                   ys[0].begin(),
                   starts,
                   floats(70 * size),
                   norm,
                   norm,
                   1e-5F,
                   0.05F,
                   2,
                   3,
                   4,
                   2,
                   size,
                   70,
                   size == 128 ? 5 : 99,
                   size == 256 ? 1 : 0};
    cpu::attention(host(), a);
    a.cache = caches[1].begin();
    a.y = ys[1].begin();
    attention(card(4), a);
    expect_near(caches[1].begin(), caches[0].begin(), cache_size, 1e-5F);
    expect_near(ys[1].begin(), ys[0].begin(), y_size, 1e-5F);

    starts[1] = 68;  // past the cache's end
    attention(card(4), a);
    EXPECT_TRUE(!std::isnan(ys[1][0]) && std::isnan(ys[1][y_size - 1]));
  }
}

}  // namespace
}  // namespace int8::cuda
