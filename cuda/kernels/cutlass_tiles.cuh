// The tensor-core tiles of the two CUTLASS kernels, and the way from their accumulators to our
// epilogue. It needs only CuTe's layouts, so it is tested on the host.
#pragma once

#include <cute/atom/mma_atom.hpp>
#include <cute/tensor.hpp>

#include "cuda/kernels/epilogue.cuh"

namespace int8::cuda {

// Four warps of 64 x 64, in three stages of 16 KB: two blocks fit every card from Ampere on.
using MmaTile = cute::Shape<cute::_128, cute::_128, cute::_64>;
using MmaWarps = cute::TiledMMA<cute::MMA_Atom<cute::SM80_16x8x32_S32S8S8S32_TN>,
                                cute::Layout<cute::Shape<cute::_2, cute::_2, cute::_1>>,
                                cute::Tile<cute::_32, cute::_32, cute::_32>>;

// One warp group's tile. Two take turns, so that one's epilogue hides behind the other's products.
using WgmmaTile = cute::Shape<cute::_128, cute::_128, cute::_128>;

// Both instructions leave a thread runs of four sums: two adjacent weight rows, for two tokens.
template <class Tile, class Mma, class Accumulators>
INT8_DEVICE void finish_accumulators(const Product& product, int64_t token_tile, int64_t row_tile,
                                     const Accumulators& sums, Mma mma, int thread) {
  constexpr int kRuns = decltype(cute::size<0>(sums))::value / 4;
  constexpr int kTokens = 2 * decltype(cute::size<1>(sums))::value;
  constexpr int kPairs = kRuns * decltype(cute::size<2>(sums))::value;
  const auto places = mma.get_thread_slice(thread).partition_C(
      cute::make_identity_tensor(cute::take<0, 2>(Tile{})));
  const int64_t token = token_tile * cute::size<0>(Tile{});
  const int64_t row = row_tile * cute::size<1>(Tile{});
  finish<kTokens, kPairs>(
      product, [&](int t) { return token + cute::get<0>(places(2 * (t % 2), t / 2, 0)); },
      [&](int pair) { return row + cute::get<1>(places(4 * (pair % kRuns), 0, pair / kRuns)); },
      [&](int t, int pair, int j) {
        return static_cast<float>(sums(4 * (pair % kRuns) + 2 * (t % 2) + j, t / 2, pair / kRuns));
      });
}

}  // namespace int8::cuda
