// The large INT8 product on mma.sync with asynchronous copies, for every card from Ampere on.
#include "cuda/kernels/cutlass_gemm.cuh"

namespace int8::cuda {
namespace {

using cute::_1;
using cute::_16;
using cute::_32;
using cute::_4;
using cute::_64;
using cute::Layout;
using cute::Shape;
using cute::Stride;

// Four threads copy a row of 64 bytes. The swizzle spreads each eight rows over all the banks.
using GlobalCopy = decltype(cute::make_tiled_copy(
    cute::Copy_Atom<cute::SM80_CP_ASYNC_CACHEGLOBAL<cute::uint128_t>, int8_t>{},
    Layout<Shape<_32, _4>, Stride<_4, _1>>{}, Layout<Shape<_1, _16>>{}));
using SharedLayout = decltype(cute::composition(cute::Swizzle<2, 4, 3>{},
                                                Layout<Shape<_16, _64>, Stride<_64, _1>>{}));
using SharedCopy = cute::Copy_Atom<cute::SM75_U32x4_LDSM_N, int8_t>;

using Mainloop =
    cutlass::gemm::collective::CollectiveMma<cutlass::gemm::MainloopSm80CpAsync<3>, MmaTile, int8_t,
                                             RowStride, int8_t, RowStride, MmaWarps, GlobalCopy,
                                             SharedLayout, SharedCopy, cute::identity, GlobalCopy,
                                             SharedLayout, SharedCopy, cute::identity>;

}  // namespace

void gemm_mma(const Context& context, const Product& product) {
  launch_cutlass<Mainloop, ProductEpilogue>(context, product);
}

}  // namespace int8::cuda
