#include "cuda/platform.cuh"

namespace int8::cuda {
namespace {

// Never launched: it shows which of the compiled targets the driver picks for a card.
__global__ void witness() {}

}  // namespace

void use_device(int device) { check(cudaSetDevice(device)); }

Card describe_card(int device) {
  const auto attribute = [device](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device));
    return value;
  };
  Card card;
  card.arch = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor);
  card.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  card.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
#ifdef INT8_SM90A
  card.has_wgmma_code = true;
#endif
  use_device(device);
  cudaFuncAttributes code = {};
  if (cudaFuncGetAttributes(&code, witness) == cudaSuccess) card.code_arch = code.ptxVersion;
  cudaGetLastError();
  return card;
}

}  // namespace int8::cuda
