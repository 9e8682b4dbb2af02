// The large INT8 product on Hopper: wgmma, fed by TMA, in clusters of two that share their weights.
#include "cuda/kernels/cutlass_gemm.cuh"

namespace int8::cuda {

#ifdef INT8_SM90A

void gemm_wgmma(const Context& context, const Product& product) {
  namespace gemm = cutlass::gemm;
  using Mainloop = gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, int8_t, cutlass::layout::RowMajor, 16,
      int8_t, cutlass::layout::ColumnMajor, 16, int32_t, WgmmaTile,
      cute::Shape<cute::_2, cute::_1, cute::_1>, gemm::collective::StageCount<6>,
      gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
  using Finish =
      cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<ProductEpilogue>;
  launch_cutlass<Mainloop, Finish>(context, product);
}

#else

void gemm_wgmma(const Context& /*context*/, const Product& /*product*/) {
  throw std::logic_error("this build has no code for sm_90a");
}

#endif

}  // namespace int8::cuda
