// Turns float weights into codes and scales, and back.
#include <cmath>

#include "cpu/each_row.h"
#include "cpu/noise.h"
#include "cpu/weight_loader.h"

namespace int8::cpu {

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
  const Backend& backend = context.backend;
  const int64_t k = weight.k;
  if (!is_low_bit(weight.format)) {
    return for_each_row(context, weight.n, k, [&](int64_t row, float* buffer) {
      backend.decode_row(weight, row, rotation, buffer, out);
    });
  }
  // A row's INT8 codes lie after its floats.
  for_each_row(context, weight.n, k + k / 4, [&](int64_t row, float* buffer) {
    const MutableMatrix codes = {reinterpret_cast<char*>(buffer + k), DType::kInt8, k};
    backend.low_bits.unpack(weight, row, 1, codes);
    backend.decode_row(int8_view(weight, row, 1, codes), 0, rotation, buffer,
                       {address(out, row), out.dtype, 0});
  });
}

}  // namespace int8::cpu
