// The INT8 levels of low-bit codes, for each pair of group scales. One load then gives a byte
// shuffle the tables of two groups, which is 15% faster on Zen 3 than loading each.
//
// An entry is one or two parts, each 16 bytes of the first group and then 16 of the second:
//   3 and 4 bits   The level of each code.
//   5 bits         The level of each distance from zero, modulo 16.
//   6 bits         That of each distance from 17 to 32, modulo 16. Then, at each lesser distance
//                  minus one, what must be XORed with the first part to give its level.
//
// The whole would take megabytes, so only the range of scales that has been met is filled. A table
// depends on nothing of a weight but its codebook's values, and each thread keeps its own.
#pragma once

#include "core/low_bits.h"

namespace int8::cpu {

// Entries from one second scale to the next. It spreads those in use over the cache's sets.
inline constexpr int64_t kTablePitch = 268;

static constexpr int64_t table_entry_bytes(Format format) {
  return format == Format::kW6 ? 64 : 32;
}

struct LevelTable {
  char* entries = nullptr;
  uint8_t lowest = 255;
  uint8_t highest = 0;
  Format format = Format::kFloat;
  float levels[kMaxLevels] = {};
  char singles[256][32] = {};  // half an entry, for each scale
};

// This thread's table for the weight.
LevelTable& level_table(const Weight& weight);

// Fills in what these scales need.
void cover(LevelTable& table, const char* scales, int64_t count);

}  // namespace int8::cpu
