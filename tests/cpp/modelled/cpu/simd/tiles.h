// A scalar model of AMX's tile instructions. It ends the process wherever the hardware would fault.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace int8::cpu::tiles {

struct State {
  bool configured;
  int rows[8];
  int bytes[8];
  int8_t data[8][16][64];
};

inline State& state() {
  thread_local State own = {};
  return own;
}

inline void require(bool condition, const char* rule) {
  if (condition) return;
  std::fputs(rule, stderr);
  std::abort();
}

inline void release() { state() = {}; }

inline void configure(const void* shapes) {
  uint8_t raw[64];
  std::memcpy(raw, shapes, sizeof raw);
  require(raw[0] == 1, "the palette must be 1");
  for (int i = 1; i < 64; ++i) {
    require(raw[i] == 0 || (i >= 16 && i < 32) || (i >= 48 && i < 56), "reserved bytes must be 0");
  }
  release();
  State& s = state();
  s.configured = true;
  for (int tile = 0; tile < 8; ++tile) {
    s.bytes[tile] = raw[16 + 2 * tile] + 256 * raw[17 + 2 * tile];
    s.rows[tile] = raw[48 + tile];
    require(
        s.rows[tile] <= 16 && s.bytes[tile] <= 64 && (s.rows[tile] == 0) == (s.bytes[tile] == 0),
        "a tile has at most 16 rows of 64 bytes");
  }
}

template <int Tile>
State& with_tile() {
  static_assert(Tile >= 0 && Tile < 8);
  require(state().configured && state().rows[Tile] > 0 && state().bytes[Tile] % 4 == 0,
          "the tile is not configured on this thread");
  return state();
}

template <int Tile>
void zero() {
  std::memset(with_tile<Tile>().data[Tile], 0, sizeof state().data[Tile]);
}

template <int Tile>
void load(const void* from, int64_t stride) {
  zero<Tile>();
  State& s = state();
  for (int row = 0; row < s.rows[Tile]; ++row) {
    std::memcpy(s.data[Tile][row], static_cast<const char*>(from) + row * stride, s.bytes[Tile]);
  }
}

template <int Tile>
void store(void* to, int64_t stride) {
  const State& s = with_tile<Tile>();
  for (int row = 0; row < s.rows[Tile]; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, s.data[Tile][row], s.bytes[Tile]);
  }
}

template <int Sums, int Left, int Right>
void multiply_add() {
  static_assert(Sums != Left && Sums != Right && Left != Right);
  with_tile<Left>();
  with_tile<Right>();
  State& s = with_tile<Sums>();
  require(s.rows[Sums] == s.rows[Left] && s.bytes[Sums] == s.bytes[Right] &&
              s.bytes[Left] == 4 * s.rows[Right],
          "the tiles' shapes do not fit");
  for (int i = 0; i < s.rows[Sums]; ++i) {
    uint32_t sums[16];
    std::memcpy(sums, s.data[Sums][i], sizeof sums);
    for (int k = 0; k < s.bytes[Left]; ++k) {
      for (int j = 0; j < s.bytes[Sums] / 4; ++j) {
        sums[j] += s.data[Left][i][k] * s.data[Right][k / 4][4 * j + k % 4];
      }
    }
    std::memcpy(s.data[Sums][i], sums, sizeof sums);
  }
}

}  // namespace int8::cpu::tiles
