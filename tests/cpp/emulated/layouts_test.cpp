// What our code assumes of tensor cores, against CUTLASS's own description of them.
#include <gtest/gtest.h>

#include "cuda/kernels/cutlass_tiles.cuh"
#include "tests/cpp/support.h"

namespace int8::cuda {
namespace {

using cpu::testing::Guarded;

TEST(Layouts, TheEmulatedInstructionIsTheRealOne) {
  using Traits = cute::MMA_Traits<cute::SM75_8x8x16_S32S8S8S32_TN>;
  // Each layout maps a lane and a value to row + 8 x column.
  const auto token = [](int index) { return index * 7 % 251 - 125; };
  const auto weight = [](int index) { return index * 13 % 256 - 128; };
  emulated::run_grid({}, 1, 0, [&] {
    await_earlier_kernels();
    uint32_t words[2] = {};
    for (int v = 0; v < 4; ++v) {
      words[0] |= (token(Traits::ALayout{}(lane_index(), v)) & 0xFFU) << (8U * v);
      words[1] |= (weight(Traits::BLayout{}(lane_index(), v)) & 0xFFU) << (8U * v);
    }
    int32_t sums[2] = {};
    mma_8x8x16(sums, words[0], words[1]);
    for (int v = 0; v < 2; ++v) {
      const int place = Traits::CLayout{}(lane_index(), v);
      int32_t expected = 0;
      for (int k = 0; k < 16; ++k) expected += token(place % 8 + 8 * k) * weight(place / 8 + 8 * k);
      EXPECT_EQ(sums[v], expected);
      EXPECT_EQ(place, lane_index() / 4 + 8 * (2 * (lane_index() % 4) + v));
    }
  });
}

// Gives each thread the sums that CUTLASS would leave it, for a product of 2 x 2 ragged tiles.
template <class Tile, class Mma>
void expect_every_sum_in_its_place(Mma mma) {
  constexpr int64_t kM = 150;
  constexpr int64_t kN = 201;
  const Guarded<float> token_scales(kM);
  const Guarded<float> row_scales(kN);
  const Guarded<float> y(kM * kN);
  for (int64_t i = 0; i < kM; ++i) token_scales[i] = static_cast<float>(1 + i % 5);
  for (int64_t i = 0; i < kN; ++i) row_scales[i] = static_cast<float>(1 + i % 7);
  const Product product = {{nullptr, 0, token_scales.begin(), kM},
                           {Format::kInt8, {}, row_scales.in(1), kN, 0, 1},
                           0,
                           {y.out(kN), {}, {}, {}}};
  std::vector<int32_t> tile(size_t{128} * 128);
  for (int place = 0; place < 4; ++place) {
    for (int i = 0; i < 128 * 128; ++i)
      tile[i] = (place % 2 * 128 + i % 128) * 1000 + place / 2 * 128 + i / 128;
    const auto sums = cute::make_tensor(tile.data(), cute::take<0, 2>(Tile{}));
    for (int thread = 0; thread < cute::size(mma); ++thread) {
      finish_accumulators<Tile>(product, place % 2, place / 2,
                                mma.get_thread_slice(thread).partition_C(sums), mma, thread);
    }
  }
  for (int64_t m = 0; m < kM; ++m) {
    for (int64_t n = 0; n < kN; ++n) {
      ASSERT_EQ(y[m * kN + n], static_cast<float>(m * 1000 + n) * token_scales[m] * row_scales[n]);
    }
  }
}

TEST(Layouts, MmaAccumulators) { expect_every_sum_in_its_place<MmaTile>(MmaWarps{}); }

TEST(Layouts, WgmmaAccumulators) {
  expect_every_sum_in_its_place<WgmmaTile>(
      cute::make_tiled_mma(cute::GMMA::ss_op_selector<int8_t, int8_t, int32_t, WgmmaTile>()));
}

}  // namespace
}  // namespace int8::cuda
