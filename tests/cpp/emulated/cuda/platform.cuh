// Stands in for cuda/platform.cuh, so that the kernels' own source runs on the host.
#pragma once

#include "cpu/simd/portable.h"
#include "cuda/operators.h"
#include "tests/cpp/emulated/block.h"

#define INT8_DEVICE inline
#define INT8_KERNEL
#define INT8_UNROLLED

namespace int8::cuda {

using cpu::portable::from_float16;
using cpu::portable::same_bits;
using cpu::portable::to_bfloat16;
using cpu::portable::to_float16;
using emulated::await_earlier_kernels;
using emulated::block_count;
using emulated::block_index;
using emulated::shared_memory;
using emulated::sync_block;
using emulated::thread_index;

template <class T>
T exchange(T value, int distance) {
  const uint64_t* lanes = emulated::gather(same_bits<uint32_t>(value));
  return same_bits<T>(static_cast<uint32_t>(lanes[(thread_index() % 32) ^ distance]));
}

inline void atomic_max(uint32_t* to, uint32_t value) { *to = value > *to ? value : *to; }

// layouts_test.cpp checks this arrangement against CUTLASS's description of the instruction.
inline void mma_8x8x16(int32_t (&sums)[2], uint32_t tokens, uint32_t weights) {
  const uint64_t* lanes = emulated::gather(tokens | (uint64_t{weights} << 32U));
  const int lane = thread_index() % 32;
  for (int j = 0; j < 2; ++j) {
    for (int k = 0; k < 16; ++k) {
      const auto token = static_cast<int8_t>(lanes[lane / 4 * 4 + k / 4] >> (8U * (k % 4)));
      const auto weight =
          static_cast<int8_t>(lanes[(lane % 4 * 2 + j) * 4 + k / 4] >> (32 + 8U * (k % 4)));
      sums[j] += token * weight;
    }
  }
}

// Reads, so that an address outside the weights meets a guard page.
inline void prefetch(const void* global) {
  static_cast<void>(*static_cast<const volatile char*>(global));
}

inline uint32_t float_bits(float value) { return same_bits<uint32_t>(value); }
inline float float_from_bits(uint32_t bits) { return same_bits<float>(bits); }
inline int32_t nearest_integer(float value) { return static_cast<int32_t>(std::nearbyint(value)); }

template <class Arguments>
void launch(const Context& context, void (*kernel)(Arguments), int64_t blocks, int64_t shared_bytes,
            const Arguments& arguments) {
  emulated::run_grid(context.card, blocks, shared_bytes, [&] { kernel(arguments); });
}

inline void fill_zeros(const Context& /*context*/, void* data, int64_t bytes) {
  std::memset(data, 0, bytes);
}

}  // namespace int8::cuda
