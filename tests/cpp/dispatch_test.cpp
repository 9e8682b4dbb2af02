#include <cstdlib>

#include "tests/cpp/backends.h"
#include "tests/cpp/modelled/cpu/simd/tiles.h"
#include "tests/cpp/scalar.h"

namespace int8::cpu::testing {
namespace {

INSTANTIATE_TEST_SUITE_P(Cpu, EachBackend, ::testing::ValuesIn(tested_backends()),
                         [](const auto& test) { return test.param->name; });

TEST_P(EachBackend, PassesTheKnownAnswerTest) {
  EXPECT_TRUE(passes_known_answer_test(*GetParam()));
}

TEST(KnownAnswerTest, CatchesAWrongKernel) {
  Backend broken = make_portable();
  broken.encode = [](const float* values, int64_t count, float scale, char* codes) {
    make_portable().encode(values, count, scale, codes);
    codes[100] = 0;
  };
  EXPECT_FALSE(passes_known_answer_test(broken));
}

TEST(KnownAnswerTest, ReachesEveryForm) {
  for (const Backend* backend : tested_backends()) {
    Backend broken = *backend;
    broken.packed.multiply = [](const WeightRows&, const Tokens&, const Epilogue&, char*, bool) {};
    EXPECT_EQ(passes_known_answer_test(broken), backend->packed.tile_tokens == 0) << backend->name;
    broken.panel.multiply = broken.packed.multiply;
    broken.packed = backend->packed;
    EXPECT_EQ(passes_known_answer_test(broken), backend->panel.max_tokens == 0) << backend->name;
  }
}

TEST_P(EachBackend, TheKnownAnswerTestReachesBothWaysToUnpack) {
  Backend broken = *GetParam();
  broken.low_bits.dot.multiply = [](const WeightRows&, const Tokens&, const Epilogue&) {};
  EXPECT_EQ(passes_known_answer_test(broken), broken.low_bits.dot.max_tokens == 0);
  broken = *GetParam();
  broken.low_bits.unpack = [](const Weight& weight, int64_t first, int64_t count,
                              const MutableMatrix& out) {
    make_portable().low_bits.unpack(weight, first, count, out);
    out.data[7] ^= 1;
  };
  EXPECT_FALSE(passes_known_answer_test(broken));
}

TEST(Dispatch, SelectsOnlyUsableBackends) {
  EXPECT_FALSE(select_backend("sse9"));
  EXPECT_EQ(active_backend(), usable_backends().front());
  for (const Candidate& candidate : candidates()) {
    EXPECT_EQ(select_backend(candidate.backend.name), candidate.is_supported)
        << candidate.objection;
  }
  EXPECT_STREQ(active_backend()->name, "portable");
}

TEST(Dispatch, FindsWhatTheEmulatedCpuHas) {
  const char* expected = std::getenv("INT8_EXPECTED_BACKENDS");
  if (expected == nullptr) GTEST_SKIP() << "scripts/test-cpus runs this on emulated CPUs";
  std::string found;
  for (const Backend* backend : usable_backends())
    found.append(found.empty() ? "" : ",").append(backend->name);
  EXPECT_EQ(found, expected);
}

TEST(Amx, SharesTheTilesWithOtherLibraries) {
  const RandomLinear layer({40, 40, 128, 1, 64}, 0);
  uint8_t one_small_tile[64] = {1};
  one_small_tile[16] = 4;
  one_small_tile[48] = 1;
  for (int call = 0; call < 2; ++call) {
    tiles::configure(one_small_tile);
    linear({modelled_amx(), {}}, layer.problem());
    EXPECT_EQ(layer.actual(), layer.expected());
    EXPECT_FALSE(tiles::state().configured);
  }
}

}  // namespace
}  // namespace int8::cpu::testing
