#include "cpu/level_table.h"

#include <algorithm>
#include <memory>

#include "cpu/scratch.h"

namespace int8::cpu {
namespace {

void fill_single(LevelTable& table, int scale) {
  char* out = table.singles[scale];
  const auto at_distance = [&](int distance) {
    return int8_level(static_cast<float>(distance), scale);
  };
  for (int i = 0; i < 16; ++i) {
    const int wrapped = i == 0 ? 16 : i;
    if (table.format == Format::kW6) {
      out[i] = static_cast<char>(at_distance(16 + wrapped));
      out[16 + wrapped - 1] = static_cast<char>(out[i] ^ at_distance(wrapped));
    } else {
      out[i] = static_cast<char>(table.format == Format::kW5 ? at_distance(wrapped)
                                                             : int8_level(table.levels[i], scale));
    }
  }
}

void fill_entry(LevelTable& table, int64_t first, int64_t second) {
  const int64_t bytes = table_entry_bytes(table.format);
  char* entry = table.entries + (first + second * kTablePitch) * bytes;
  for (int64_t at = 0; at < bytes; at += 32) {
    std::memcpy(entry + at, table.singles[first] + at / 2, 16);
    std::memcpy(entry + at + 16, table.singles[second] + at / 2, 16);
  }
}

struct KeptTable {
  LevelTable table;
  std::vector<CacheLine> memory;
};

}  // namespace

LevelTable& level_table(const Weight& weight) {
  thread_local std::unique_ptr<KeptTable> of_each_width[bits_of(Format::kInt8)];
  std::unique_ptr<KeptTable>& kept = of_each_width[bits_of(weight.format)];
  if (!kept) {
    kept = std::make_unique<KeptTable>();
    kept->memory.resize(256 * kTablePitch * table_entry_bytes(weight.format) / sizeof(CacheLine));
    kept->table.entries = kept->memory[0].bytes;
    kept->table.format = weight.format;
  }
  LevelTable& table = kept->table;
  for (int code = 0; code < 1 << bits_of(weight.format); ++code) {
    const float level = level_of(weight.format, weight.codebook, code);
    if (level == table.levels[code]) continue;
    table.levels[code] = level;
    table.lowest = 255;
    table.highest = 0;
  }
  return table;
}

void cover(LevelTable& table, const char* scales, int64_t count) {
  uint8_t lowest = table.lowest;
  uint8_t highest = table.highest;
  for (int64_t i = 0; i < count; ++i) {
    lowest = std::min(lowest, static_cast<uint8_t>(scales[i]));
    highest = std::max(highest, static_cast<uint8_t>(scales[i]));
  }
  const auto is_new = [&](int scale) { return scale < table.lowest || scale > table.highest; };
  for (int scale = lowest; scale <= highest; ++scale) {
    if (is_new(scale)) fill_single(table, scale);
  }
  for (int scale = lowest; scale <= highest; ++scale) {
    for (int other = lowest; is_new(scale) && other <= highest; ++other) {
      fill_entry(table, other, scale);
      if (!is_new(other)) fill_entry(table, scale, other);
    }
  }
  table.lowest = lowest;
  table.highest = highest;
}

}  // namespace int8::cpu
