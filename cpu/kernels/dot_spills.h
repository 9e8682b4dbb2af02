// Lets the dot form use an instruction that saturates. As in packed.h, 128 is added to the weights,
// and one code of each rare pair that could then saturate is spilled: it is taken out of its token,
// and multiplied in scalar code. That saves one vector instruction in four.
#pragma once

#include "cpu/kernels/interleave.h"

namespace int8::cpu {

// The same instruction set, multiplying by the weights plus 128.
template <class Isa>
struct Plus128 : Isa {
  using Bytes = typename Isa::Bytes;
  static Bytes dot_weights(Bytes weights) { return Isa::add_128(weights); }
  static INT8_INLINE auto dot_add(typename Isa::Sums sums, Bytes weights, Bytes codes) {
    return Isa::unsigned_add(sums, weights, codes);
  }
};

// A token's list is a count, and then column * 256 + code for each spill. A token with too many
// keeps its codes, and has this count.
inline constexpr int32_t kTooManySpills = -1;

// Returns whether the codes can now be multiplied by the weights plus 128.
template <class Isa>
bool take_spills(char* codes, int64_t k, char* list) {
  int32_t count = 0;
  const auto write = [list](int64_t index, int32_t value) {
    std::memcpy(list + 4 * index, &value, sizeof value);
  };
  for (int64_t at = 0; at < k; at += Isa::kBytes) {
    for (uint64_t found = Isa::large_pairs(Isa::load(codes + at)); found != 0; found &= found - 1) {
      if (count == max_dot_spills(k)) {
        write(0, kTooManySpills);
        return false;
      }
      const int64_t column = at + __builtin_ctzll(found);
      write(++count, static_cast<int32_t>(column * 256) | static_cast<uint8_t>(codes[column]));
    }
  }
  write(0, count);
  for (int64_t i = 1; i <= count; ++i) codes[quad_at(list + 4 * i) >> 8] = 0;
  return true;
}

static INT8_INLINE const char* spill_list(const Tokens& tokens, int64_t token) {
  return tokens.spills + token * tokens.spill_bytes;
}

template <int T>
static INT8_INLINE bool take_plus_128(const Tokens& tokens, int64_t token) {
  int32_t counts = 0;
  INT8_UNROLL
  for (int t = 0; t < T; ++t) counts |= quad_at(spill_list(tokens, token + t));
  return counts != kTooManySpills;
}

// Adds a token's spills to its sums with a row of each stripe.
template <class Isa>
INT8_NOINLINE void add_spills(const char* list, const char* const (&rows)[kStripes],
                              int32_t (&sums)[kStripes]) {
  // Two sums share a register and a multiplication. Their 32 bits hold any number of spills.
  int64_t front = 0;
  int64_t back = 0;
  for (int64_t i = quad_at(list); i > 0; --i) {
    const int64_t spill = quad_at(list + 4 * i);
    const auto pair = [&](int r) INT8_INLINE_LAMBDA {
      return static_cast<int8_t>(rows[r][spill >> 8]) +
             static_cast<int8_t>(rows[r + 1][spill >> 8]) * (int64_t{1} << 32);
    };
    front += static_cast<int8_t>(spill) * pair(0);
    back += static_cast<int8_t>(spill) * pair(2);
  }
  const auto add = [&](int r, int64_t both) {
    sums[r] += static_cast<int32_t>(both);
    sums[r + 1] += static_cast<int32_t>((both - static_cast<int32_t>(both)) >> 32);
  };
  add(0, front);
  add(2, back);
}

}  // namespace int8::cpu
