// Turns float weights into codes and scales, and back.
#include <cmath>
#include <random>

#include "cpu/each_row.h"

namespace int8::cpu {
namespace {

// Noise that is uniform over one step. Drawing for every value would cost more than all the rest,
// so each row reads one table from a random place of its own.
class Noise {
 public:
  explicit Noise(const Quantize& problem) {
    if (problem.seed <= 0) return;
    std::mt19937_64 random(problem.seed);
    const int64_t places = lesser(problem.n * problem.k + 1, 1 << 15);
    table_.resize(places + problem.k + kLanes);
    for (float& value : table_)
      value = (static_cast<float>(random() >> 49U) + 0.5F) * 0x1p-15F - 0.5F;
    starts_.resize(problem.n);
    for (int64_t& start : starts_) start = static_cast<int64_t>(random() % places);
  }
  [[nodiscard]] const float* row(int64_t index) const {
    return table_.empty() ? nullptr : &table_[starts_[index]];
  }

 private:
  std::vector<float> table_;
  std::vector<int64_t> starts_;
};

}  // namespace

void quantize(const Context& context, const Quantize& problem) {
  const Backend& backend = context.backend;
  const int64_t k = problem.k;
  Prologue prologue;
  prologue.x = problem.w;
  prologue.rotation = problem.rotation;

  if (problem.per_tensor) {
    std::vector<float> scales(problem.n);
    for_each_row(context, problem.n, k, [&](int64_t row, float* values) {
      backend.load_row(prologue, row, k, values);
      scales[row] = backend.find_scale(values, k);
    });
    float& largest = *problem.scales;
    largest = scale_for(0);
    for (const float scale : scales)
      largest = std::isnan(scale) || scale > largest ? scale : largest;
  }

  const Noise noise(problem);
  const int64_t run = k / problem.groups;
  for_each_row(context, problem.n, k, [&](int64_t row, float* values) {
    backend.load_row(prologue, row, k, values);
    for (int64_t group = 0; group < problem.groups; ++group, values += run) {
      float& scale = problem.scales[problem.per_tensor ? 0 : row * problem.groups + group];
      if (!problem.per_tensor) scale = backend.find_scale(values, run);
      if (noise.row(row) != nullptr)
        backend.dither(values, noise.row(row) + group * run, run, scale);
      backend.encode(values, run, scale, problem.codes + row * k + group * run);
    }
  });
}

void dequantize(const Context& context, const Weight& weight, int64_t rotation,
                const MutableMatrix& out) {
  for_each_row(context, weight.n, weight.k, [&](int64_t row, float* buffer) {
    context.backend.decode_row(weight, row, rotation, buffer, out);
  });
}

}  // namespace int8::cpu
