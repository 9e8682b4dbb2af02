#include "cuda/plan.h"

#include <gtest/gtest.h>

namespace int8::cuda {
namespace {

constexpr Card kTuring = {75, 75, 68, 64 << 10, true};
constexpr Card kAda = {89, 89, 128, 99 << 10, true};
constexpr Card kHopper = {90, 90, 132, 227 << 10, true};
constexpr Card kBlackwell = {120, 120, 170, 99 << 10, true};
constexpr Families kAll = ~0U;

Weight weight(int64_t k, int64_t groups = 1, DType dtype = DType::kInt8) {
  return {dtype == DType::kInt8 ? Format::kInt8 : Format::kFloat,
          {nullptr, dtype, k},
          {},
          4096,
          k,
          groups};
}

TEST(CudaPlan, EachCardTakesItsBestLargeKernel) {
  EXPECT_EQ(choose_family(kTuring, kAll, 1024, weight(4096)), Family::kDirect);
  EXPECT_EQ(choose_family(kAda, kAll, 1024, weight(4096)), Family::kMma);
  EXPECT_EQ(choose_family(kHopper, kAll, 17, weight(4096)), Family::kWgmma);
  EXPECT_EQ(choose_family(kBlackwell, kAll, 1024, weight(4096)), Family::kMma);
  EXPECT_EQ(choose_family({90, 80, 132, 227 << 10, false}, kAll, 1024, weight(4096)), Family::kMma);
  EXPECT_EQ(supported({61, 0, 20, 48 << 10, true}), 0U);
}

TEST(CudaPlan, ShapeAndTrustDecideTheRest) {
  EXPECT_EQ(choose_family(kHopper, kAll, 16, weight(1001)), Family::kDecode);
  EXPECT_EQ(choose_family(kHopper, kAll, 99, weight(1001)), Family::kDirect);
  EXPECT_EQ(choose_family(kHopper, kAll, 99, weight(4096, 32)), Family::kDirect);
  EXPECT_EQ(choose_family(kHopper, kAll, 1, weight(4096, 1, DType::kBFloat16)), Family::kFloat);
  EXPECT_EQ(choose_family(kHopper, ~bit(Family::kWgmma), 99, weight(4096)), Family::kMma);
  EXPECT_EQ(choose_family(kHopper, bit(Family::kDirect), 1, weight(4096)), Family::kDirect);
  alignas(16) const char bytes[16] = {};
  Weight misaligned = weight(4096);
  misaligned.values.data = bytes + 8;
  EXPECT_EQ(choose_family(kHopper, kAll, 99, misaligned), Family::kDirect);
}

TEST(CudaPlan, SmallMatricesFillTheCardInOneLaunch) {
  for (const int64_t m : {1, 2, 16}) {
    for (const int64_t k : {1024, 8192}) {
      const DecodePlan plan = plan_decode(kHopper, m, 1024 / 8, k, 1);
      EXPECT_TRUE(plan.fused);
      EXPECT_EQ(plan.blocks, 128);
    }
  }
  EXPECT_FALSE(plan_decode(kTuring, 16, 128, 8192, 1).fused);
}

}  // namespace
}  // namespace int8::cuda
