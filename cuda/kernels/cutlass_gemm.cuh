// Joins a CUTLASS main loop to our epilogue, and launches the pair.
#pragma once

// CUTLASS's headers depend on this order.
// clang-format off
#include <cutlass/cutlass.h>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include "cuda/kernels/cutlass_tiles.cuh"

namespace int8::cuda {

using RowStride = cute::Stride<int64_t, cute::_1, int64_t>;

// The base supplies the type names that CUTLASS asks of an epilogue, and does no work.
class ProductEpilogue : public cutlass::epilogue::collective::DefaultEpilogue<
                            float, RowStride, RowStride,
                            cutlass::epilogue::thread::LinearCombination<float, 1, int32_t, float>,
                            cutlass::gemm::EpilogueDefault> {
 public:
  using Arguments = Product;
  using Params = Product;

  template <class Shape>
  static constexpr Params to_underlying_arguments(const Shape& /*shape*/, const Product& product,
                                                  void* /*workspace*/) {
    return product;
  }
  template <class... Ignored>
  static size_t get_workspace_size(const Ignored&... /*ignored*/) {
    return 0;
  }
  template <class... Ignored>
  static cutlass::Status initialize_workspace(const Ignored&... /*ignored*/) {
    return cutlass::Status::kSuccess;
  }
  template <class... Ignored>
  static bool can_implement(const Ignored&... /*ignored*/) {
    return true;
  }

  // The product is a kernel parameter, and stays in constant memory.
  INT8_DEVICE explicit ProductEpilogue(const Product& product, const SharedStorage& /*shared*/ = {})
      : DefaultEpilogue(DefaultEpilogue::Params{}), product_(product) {}

  template <class Shape, class Tile, class Place, class Accumulators, class Mma, class Residue>
  INT8_DEVICE void operator()(Shape /*shape*/, Tile /*tile*/, Place place, const Accumulators& sums,
                              Mma mma, Residue /*residue*/, int thread, char* /*shared*/) {
    finish_accumulators<Tile>(product_, cute::get<0>(place), cute::get<1>(place), sums, mma,
                              thread);
  }

 private:
  const Product& product_;
};

template <class Mainloop, class Finish>
void launch_cutlass(const Context& context, const Product& product) {
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Finish>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  const Weight& weight = product.weight;
  typename Gemm::Arguments arguments = {cutlass::gemm::GemmUniversalMode::kGemm,
                                        {static_cast<int>(product.codes.m),
                                         static_cast<int>(weight.n), static_cast<int>(weight.k), 1},
                                        {reinterpret_cast<const int8_t*>(product.codes.data),
                                         RowStride{product.codes.row_bytes, {}, 0},
                                         reinterpret_cast<const int8_t*>(weight.values.data),
                                         RowStride{weight.values.row_bytes, {}, 0}},
                                        product};
  check(cudaGetDevice(&arguments.hw_info.device_id));
  arguments.hw_info.sm_count = context.card.multiprocessors;
  const auto workspace = static_cast<int64_t>(Gemm::get_workspace_size(arguments));
  cutlass::Status status = Gemm::can_implement(arguments);
  if (status == cutlass::Status::kSuccess) {
    status = Gemm().run(arguments, workspace == 0 ? nullptr : context.allocate(workspace),
                        static_cast<cudaStream_t>(context.stream));
  }
  if (status != cutlass::Status::kSuccess) {
    throw std::runtime_error(std::string("CUTLASS error: ") + cutlassGetStatusString(status));
  }
}

}  // namespace int8::cuda
