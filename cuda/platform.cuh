// All that our kernels ask of CUDA: indices, barriers, a few instructions, and launching.
// tests/cpp/emulated/ has a header of the same name, with which they run on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/operators.h"

#define INT8_DEVICE __device__ __forceinline__
#define INT8_KERNEL __global__ __launch_bounds__(kThreads)
#define INT8_UNROLLED _Pragma("unroll")

namespace int8::cuda {

INT8_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
INT8_DEVICE int64_t block_index() { return blockIdx.x; }
INT8_DEVICE int64_t block_count() { return gridDim.x; }
INT8_DEVICE void sync_block() { __syncthreads(); }

INT8_DEVICE void* shared_memory() {
  extern __shared__ __align__(16) char block_memory[];
  return block_memory;
}

// The value of lane ^ distance. The whole warp must take part.
template <class T>
INT8_DEVICE T exchange(T value, int distance) {
  return __shfl_xor_sync(0xFFFFFFFFU, value, distance);
}

INT8_DEVICE void atomic_max(uint32_t* to, uint32_t value) { atomicMax(to, value); }

// sums += tokens x weights over 16 inputs. Lane 4 r + q holds inputs 4 q to 4 q + 3 of token r and
// of weight row r, and the sums of token r with weight rows 2 q and 2 q + 1.
INT8_DEVICE void mma_8x8x16(int32_t (&sums)[2], uint32_t tokens, uint32_t weights) {
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+r"(sums[0]), "+r"(sums[1])
               : "r"(tokens), "r"(weights));
}

INT8_DEVICE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(global)));
}

// On Hopper and later, a kernel may start while the one before it still runs. Every kernel must
// call this before it reads or writes global memory; prefetching is safe earlier.
INT8_DEVICE void await_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INT8_DEVICE uint32_t float_bits(float value) { return __float_as_uint(value); }
INT8_DEVICE float float_from_bits(uint32_t bits) { return __uint_as_float(bits); }
INT8_DEVICE float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
INT8_DEVICE uint16_t to_float16(float value) { return __half_as_ushort(__float2half_rn(value)); }
INT8_DEVICE uint16_t to_bfloat16(float value) {
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
}
INT8_DEVICE int32_t nearest_integer(float value) { return __float2int_rn(value); }

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears it, so that the next call can work
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
}

template <class Arguments>
void launch(const Context& context, void (*kernel)(Arguments), int64_t blocks, int64_t shared_bytes,
            const Arguments& arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::runtime_error("the tensor is too large for one CUDA launch");
  if (shared_bytes > (48 << 10)) {
    // Always the card's limit, so that two threads cannot undo each other's setting.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(context.card.shared_bytes)));
  }
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &overlap;
  config.numAttrs = context.card.code_arch >= 90 ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

inline void fill_zeros(const Context& context, void* data, int64_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(context.stream)));
}

}  // namespace int8::cuda
