// The randomness of stochastic rounding.
#pragma once

#include <random>

#include "cpu/backend.h"

namespace int8::cpu {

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

}  // namespace int8::cpu
