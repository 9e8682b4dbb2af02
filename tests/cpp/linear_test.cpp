// Every back end that this CPU supports, against scalar code, on buffers that end at a guard page.
#include <gtest/gtest.h>

#include <numeric>

#include "cpu/dispatch.h"
#include "cpu/operators.h"
#include "tests/cpp/scalar.h"
#include "tests/cpp/support.h"

namespace int8::cpu::testing {
namespace {

class EachBackend : public ::testing::TestWithParam<const Backend*> {};

TEST_P(EachBackend, PassesTheKnownAnswerTest) {
  EXPECT_TRUE(passes_known_answer_test(*GetParam()));
}

TEST_P(EachBackend, LinearMatchesScalarCode) {
  for (int trial = 0; trial < 150; ++trial) {
    const RandomLinear layer(trial);
    SCOPED_TRACE(layer.describe());
    linear({*GetParam(), real_threads(1 + trial % 5)}, layer.problem());
    ASSERT_EQ(layer.actual(), layer.expected());
  }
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
    dequantize(context, {codes.in(k), scales.in(groups), m, k, groups}, rotation, restored.out(k));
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
    Linear problem = {m, {}, {{w.in(size), {}, n, size}}, {}};
    problem.prologue.x = x.in(size);
    problem.epilogue.y = y.out(n);
    linear({*GetParam(), {}}, problem);
    for (int64_t i = 0; i < m * n; ++i) {
      const float* row = &x[i / n * size];
      ASSERT_EQ(y[i], std::inner_product(row, row + size, &w[i % n * size], 0.0F)) << size;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, EachBackend, ::testing::ValuesIn(supported_backends()),
                         [](const auto& test) { return test.param->name; });

TEST(KnownAnswerTest, CatchesAWrongKernel) {
  Backend broken = make_portable();
  broken.encode = [](const float* values, int64_t count, float scale, char* codes) {
    make_portable().encode(values, count, scale, codes);
    codes[100] = 0;
  };
  EXPECT_FALSE(passes_known_answer_test(broken));
}

TEST(Dispatch, SelectsOnlyUsableBackends) {
  EXPECT_FALSE(select_backend("sse9"));
  EXPECT_EQ(active_backend(), usable_backends().front());
  EXPECT_TRUE(select_backend("portable"));
  EXPECT_STREQ(active_backend()->name, "portable");
}

}  // namespace
}  // namespace int8::cpu::testing
