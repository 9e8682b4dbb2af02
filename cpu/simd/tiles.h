// AMX's tile instructions. They are assembly because GCC 12's intrinsics do not declare the memory
// that they read, and the optimiser then drops the stores that filled it.
#pragma once

#include <cstdint>

#include "cpu/simd/compiler.h"

namespace int8::cpu::tiles {

// 64 bytes that give each tile's shape. Loading them also zeroes the tiles.
static INT8_INLINE void configure(const void* shapes) {
  asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory");
}
static INT8_INLINE void release() { asm volatile("tilerelease"); }

template <int Tile>
static INT8_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}
template <int Tile>
static INT8_INLINE void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
static INT8_INLINE void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}
// Sums[i][j] += Left[i][4 q + b] * Right[q][4 j + b], over every q and b, all signed.
template <int Sums, int Left, int Right>
static INT8_INLINE void multiply_add() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace int8::cpu::tiles
