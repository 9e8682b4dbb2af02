// Turns float weights into low-bit codes. ops/low_bits.py gives the same bits.
//
// A row is first scaled as for INT8. Each group then takes the best of 16 neighbouring float8
// scales, judged by the levels that it would really decode to. Since those levels are integers, a
// table gives a value's squared error at all 16 in one load, and the sums are exact.
#include <algorithm>
#include <array>

#include "core/low_bits.h"
#include "cpu/each_row.h"
#include "cpu/noise.h"

namespace int8::cpu {
namespace {

constexpr int kScales = 127;  // the finite ones without a sign
constexpr int kCandidates = 16;
constexpr int kCells = 1024;      // a value's place, in quarters from -128
constexpr int kErrorPitch = 144;  // spreads the candidates in use over the cache's sets

// The codes on either side of the values from one integer to the next.
struct Bracket {
  int8_t lower_level;
  int8_t upper_level;
  uint16_t lower_code;
};

class Search {
 public:
  explicit Search(const QuantizeLowBits& problem)
      : brackets_(size_t{kScales} * 256), errors_(size_t{kCells} * kErrorPitch) {
    // Without a codebook the lowest code is left out, so that the levels are symmetric.
    const int first = problem.codebook.data == nullptr ? 1 : 0;
    const int last = (1 << bits_of(problem.format)) - 1;
    const auto level = [&](int code) { return level_of(problem.format, problem.codebook, code); };
    for (int scale = 0; scale < kScales; ++scale) {
      std::array<int8_t, kMaxLevels> levels = {};
      for (int code = first; code <= last; ++code)
        levels[code] = static_cast<int8_t>(int8_level(level(code), scale));
      for (int whole = 0, code = first; whole < 256; ++whole) {
        while (code + 1 < last && levels[code + 1] <= whole - 128) ++code;
        brackets_[scale * 256 + whole] = {levels[code], levels[code + 1],
                                          static_cast<uint16_t>(code)};
      }
    }
    for (int cell = 0; cell < kCells; ++cell) fill_errors(cell, problem.rows.seed > 0);
    const float top = std::max(-level(first), level(last));
    for (int reach = 0, scale = 0; reach < kCells / 2; ++reach) {
      while (scale < kScales && top * float8_value(scale) * 4 <= static_cast<float>(reach)) ++scale;
      first_candidates_[reach] = std::clamp(scale - kCandidates / 2, 1, kScales - kCandidates);
    }
  }

  [[nodiscard]] int best_scale(const int32_t* cells, int64_t count) const {
    int32_t reach = 0;
    for (int64_t i = 0; i < count; ++i)
      reach = std::max({reach, cells[i] - kCells / 2, kCells / 2 - 1 - cells[i]});
    const int first = first_candidates_[reach];
    std::array<int32_t, kCandidates> sums = {};
    for (int64_t i = 0; i < count; ++i) {
      const int32_t* errors = &errors_[cells[i] * kErrorPitch + first];
      for (int c = 0; c < kCandidates; ++c) sums[c] += errors[c];
    }
    return first + static_cast<int>(std::min_element(sums.begin(), sums.end()) - sums.begin());
  }

  // The upper code if the value is past this share of the way from the lower.
  [[nodiscard]] int code(int scale, int32_t cell, float value, float share) const {
    const Bracket& around = brackets_[scale * 256 + cell / 4];
    const auto gap = static_cast<float>(around.upper_level - around.lower_level);
    const bool is_up = value > static_cast<float>(around.lower_level) + share * gap;
    return around.lower_code + static_cast<int>(is_up);
  }

 private:
  // In eighths, from the middle of the cell. Rounding at random has its variance between two
  // levels. Past the last level its error is a bias, which counts double.
  void fill_errors(int cell, bool is_stochastic) {
    const int middle = 2 * cell + 1 - kCells;
    for (int scale = 0; scale < kScales; ++scale) {
      const Bracket& around = brackets_[scale * 256 + cell / 4];
      const int down = middle - 8 * around.lower_level;
      const int up = middle - 8 * around.upper_level;
      const int nearest = std::min(down * down, up * up);
      const int random = down * up < 0 ? -down * up : 2 * nearest;
      errors_[cell * kErrorPitch + scale] = is_stochastic ? random : nearest;
    }
  }

  std::vector<Bracket> brackets_;
  std::vector<int32_t> errors_;
  std::array<int, kCells / 2> first_candidates_ = {};
};

// Appends bits [shift, shift + Bits) of each code.
template <int Bits>
char* write_plane(const uint8_t* codes, int64_t k, int shift, char* out) {
  for (int64_t at = 0; at < k; at += 8 / Bits) {
    int byte = 0;
    for (int i = 0; i < 8 / Bits; ++i)
      byte |= (codes[at + i] >> shift & ((1 << Bits) - 1)) << (i * Bits);
    *out++ = static_cast<char>(byte);
  }
  return out;
}

void write_planes(Format format, const uint8_t* codes, int64_t k, char* out) {
  const int low = low_plane_bits(format);
  out = low == 4 ? write_plane<4>(codes, k, 0, out) : write_plane<2>(codes, k, 0, out);
  if (bits_of(format) - low == 1) write_plane<1>(codes, k, low, out);
  if (bits_of(format) - low == 2) write_plane<2>(codes, k, low, out);
}

}  // namespace

void quantize_low_bits(const Context& context, const QuantizeLowBits& problem) {
  const Quantize& rows = problem.rows;
  const int64_t k = rows.k;
  const int64_t size = problem.group_size;
  Prologue prologue;
  prologue.x = rows.w;
  prologue.rotation = rows.rotation;
  const Search search(problem);
  const Noise noise(rows);
  // A row's codes lie after its floats.
  for_each_row(context, rows.n, k + k / 4, [&](int64_t row, float* values) {
    context.backend.load_row(prologue, row, k, values);
    const float step = rows.scales[row] = context.backend.find_scale(values, k);
    if (!(step > 0)) std::fill_n(values, k, 0.0F);  // the NaN scale carries the fault
    const float divisor = step > 0 ? step : 1;
    const float* shares = noise.row(row);
    auto* codes = reinterpret_cast<uint8_t*>(values + k);
    for (int64_t at = 0; at < k; at += size) {
      std::array<int32_t, kLargestGroup> cells;
      for (int64_t i = 0; i < size; ++i) {
        values[at + i] /= divisor;
        cells[i] = static_cast<int32_t>(values[at + i] * 4 + 512);
      }
      const int scale = search.best_scale(cells.data(), size);
      problem.group_scales[(row * k + at) / size] = static_cast<char>(scale);
      for (int64_t i = 0; i < size; ++i) {
        const float share = shares == nullptr ? 0.5F : shares[at + i] + 0.5F;
        codes[at + i] = static_cast<uint8_t>(search.code(scale, cells[i], values[at + i], share));
      }
    }
    write_planes(problem.format, codes, k, rows.codes + row * k * bits_of(problem.format) / 8);
  });
}

}  // namespace int8::cpu
