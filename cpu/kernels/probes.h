// Loops that show what the hardware can do at best, for benchmarks to compare the kernels with.
#pragma once

#include "cpu/kernels/dot.h"

namespace int8::cpu {

// Reads `bytes`, as `streams` (1 to 8) interleaved runs of whole cache lines.
template <class V>
float read_memory(const char* data, int64_t bytes, int64_t streams) {
  V seen = V::splat(0);
  with_constant<8>(streams, [&](auto count) {
    constexpr int kStreams = count;
    const int64_t length = bytes / kStreams / 64 * 64;
    for (int64_t at = 0; at < length; at += 64) {
      V line = V::load(data + at);
      INT8_UNROLL
      for (int i = 1; i < kStreams; ++i) line = max_bits(line, V::load(data + i * length + at));
      seen = max_bits(seen, line);
    }
  });
  return sum_lanes(seen);
}

// Runs the exact INT8 multiply-add on registers alone, and returns the count of operations.
template <class Isa>
int64_t multiply_in_registers(int64_t rounds) {
  constexpr int kTokens = Isa::kBytes == 32 ? 3 : 4;  // as the registers allow
  const char data[Isa::kBytes] = {1};
  typename Isa::Bytes w = Isa::load(data);
  Isa::hide(w);
  typename Isa::Bytes codes = Isa::load(data);
  typename Isa::Sums acc[kTokens][kStripes] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    INT8_UNROLL
    for (int i = 0; i < kTokens * kStripes; ++i) {
      auto& sum = acc[i / kStripes][i % kStripes];
      Isa::hide(codes);
      if constexpr (Isa::kPackedTokens > 0) {
        sum = Isa::unsigned_add(sum, w, codes);
      } else {
        sum = Isa::dot_add(sum, w, codes);
      }
      Isa::hide(sum);
    }
  }
  return rounds * kTokens * kStripes * Isa::kBytes * 2;
}

// The same for float32.
template <class Isa>
int64_t multiply_floats(int64_t rounds, float& checksum) {
  using V = typename Isa::Vec;
  constexpr int kCount = Isa::kConvRows * Isa::kConvVectors;
  const V factor = V::splat(checksum);
  V acc[kCount];
  for (int i = 0; i < kCount; ++i) acc[i] = V::splat(static_cast<float>(i));
  for (int64_t round = 0; round < rounds; ++round) {
    INT8_UNROLL
    for (V& sum : acc) sum = mul_add(factor, factor, sum);
  }
  INT8_UNROLL
  for (const V& sum : acc) checksum += sum_lanes(sum);
  return rounds * kCount * kLanes * 2;
}

}  // namespace int8::cpu
