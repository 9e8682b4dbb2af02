// A back end must reproduce a small product exactly, and a small attention closely, before it
// serves.
#include <algorithm>
#include <cmath>

#include "core/low_bits.h"
#include "cpu/dispatch.h"
#include "cpu/operators.h"

namespace int8::cpu {
namespace {

constexpr int64_t kM = 130;
constexpr int64_t kN = 51;
constexpr int64_t kK = 144;
constexpr int64_t kGroup = 16;

int code(int64_t token, int64_t column) {
  return column == token ? 127 : static_cast<int>((token * 31 + column * 17) % 255) - 127;
}

// Entry (i, j) of H: negative if the base-4 digits of i and j add up to 3 in exactly one place.
float rotation(int64_t i, int64_t j) {
  return (i % 4 + j % 4 == 3) == (i / 4 + j / 4 == 3) ? 0.25F : -0.25F;
}

template <class T>
Matrix matrix(const std::vector<T>& values, DType dtype, int64_t columns) {
  return {reinterpret_cast<const char*>(values.data()), dtype, columns * element_bytes(dtype)};
}

// The inputs are whole codes rotated back through the rotation's definition, so the answer needs no
// rounding.
bool multiplies_exactly(const Backend& backend) {
  std::vector<int8_t> weights(kN * kK);
  for (int64_t i = 0; i < kN * kK; ++i) weights[i] = static_cast<int8_t>(i * 37 % 256 - 128);
  const std::vector<float> float_weights(weights.begin(), weights.end());
  const std::vector<float> scale = {1};
  std::vector<float> x(kM * kK);
  std::vector<float> expected(kM * kN);
  for (int64_t m = 0; m < kM; ++m) {
    for (int64_t k = 0; k < kK; ++k) {
      const auto value = static_cast<float>(code(m, k));
      for (int64_t j = 0; j < kGroup; ++j) {
        x[m * kK + k - k % kGroup + j] += value * rotation(k % kGroup, j);
      }
      for (int64_t n = 0; n < kN; ++n) expected[m * kN + n] += value * float_weights[n * kK + k];
    }
  }

  const auto passes = [&](int64_t m, Format format, const Matrix& values) {
    std::vector<float> y(m * kN);
    Linear problem;
    problem.m = m;
    problem.prologue.x = matrix(x, DType::kFloat32, kK);
    problem.prologue.rotation = kGroup;
    problem.weights = {{format, values, matrix(scale, DType::kFloat32, 0), kN, kK, 1}};
    problem.epilogue.y = {reinterpret_cast<char*>(y.data()), DType::kFloat32, kN * 4};
    linear({backend, {}}, problem);
    return std::equal(y.begin(), y.end(), expected.begin());
  };
  // One M for each form.
  const Matrix codes = matrix(weights, DType::kInt8, kK);
  const auto int8_passes = [&](int64_t m) { return passes(m, Format::kInt8, codes); };
  return int8_passes(1) && int8_passes(3) && int8_passes(19) && int8_passes(kM) &&
         passes(3, Format::kFloat, matrix(float_weights, DType::kFloat32, kK));
}

// With every group's scale 3, low-bit codes stand for known INT8 weights.
bool unpacks_exactly(const Backend& backend, Format format) {
  constexpr int64_t kColumns = 128;
  constexpr int64_t kRows = 5;
  constexpr char kThree = 0x44;
  const int64_t bits = bits_of(format);
  const int64_t low = low_plane_bits(format);
  std::vector<char> planes(kRows * kColumns * bits / 8);
  std::vector<char> codes(kRows * kColumns);
  for (int64_t i = 0; i < kRows * kColumns; ++i) {
    const int64_t value = i * 11 % 67 % (1 << bits);
    codes[i] = static_cast<char>(3 * (value - (1 << (bits - 1))));
    for (int64_t b = 0; b < bits; ++b) {
      const int64_t column = i % kColumns;
      const int64_t at =
          (i - column) * bits +
          (b < low ? column * low + b : kColumns * low + column * (bits - low) + b - low);
      planes[at / 8] = static_cast<char>(planes[at / 8] | (value >> b & 1) << at % 8);
    }
  }
  const std::vector<char> group_scales(kRows * kColumns / kLeastGroup, kThree);
  const std::vector<float> one = {1};
  const Weight int8 = {Format::kInt8, matrix(codes, DType::kInt8, kColumns),
                       matrix(one, DType::kFloat32, 0), kRows, kColumns};
  Weight own = int8;
  own.format = format;
  own.values = matrix(planes, DType::kInt8, kColumns * bits / 8);
  own.group_scale = matrix(group_scales, DType::kInt8, kColumns / kLeastGroup);
  own.group_size = kLeastGroup;
  const auto product = [&](int64_t m, const Weight& weight) {
    std::vector<float> x(m * kColumns);
    for (int64_t i = 0; i < m * kColumns; ++i) x[i] = static_cast<float>(code(i / kColumns, i));
    std::vector<float> y(m * kRows);
    linear({backend, {}},
           {m,
            {matrix(x, DType::kFloat32, kColumns), Activation::kNone, {}},
            {weight},
            {{reinterpret_cast<char*>(y.data()), DType::kFloat32, kRows * 4}, {}, {}, {}}});
    return y;
  };
  // In registers, and through memory.
  return product(2, own) == product(2, int8) && product(5, own) == product(5, int8);
}

// Each query is one of the keys, which are far enough apart that it gets that key's value alone.
bool attends_closely(const Backend& backend) {
  constexpr int64_t kKeys = 102;
  constexpr int64_t kSize = 64;
  std::vector<float> keys(kKeys * kSize);
  std::vector<float> values(keys.size());
  uint32_t state = 1;
  for (size_t i = 0; i < keys.size(); ++i) {
    state = state * 1664525U + 1013904223U;
    keys[i] = (state >> 31U) == 0 ? 1 : -1;
    values[i] = static_cast<float>((state >> 16U) % 256) / 128;
  }
  const auto passes = [&](int64_t queries) {
    std::vector<float> y(queries * kSize);
    const Matrix k = matrix(keys, DType::kFloat32, kSize);
    const AttentionHead head = {k,
                                k,
                                matrix(values, DType::kFloat32, kSize),
                                {},
                                {reinterpret_cast<char*>(y.data()), DType::kFloat32, kSize * 4}};
    scaled_dot_product({backend, {}}, {&head, 1, 1, queries, kKeys, kSize, kSize, 0.4F});
    return std::equal(y.begin(), y.end(), values.begin(),
                      [](float got, float wanted) { return std::fabs(got - wanted) < 0.03F; });
  };
  return passes(1) && passes(9) && passes(kKeys);  // singly, in float tiles and in INT8 tiles
}

}  // namespace

bool passes_known_answer_test(const Backend& backend) {
  const auto unpacks = [&](Format format) { return unpacks_exactly(backend, format); };
  return multiplies_exactly(backend) && attends_closely(backend) &&
         std::all_of(std::begin(kLowBitFormats), std::end(kLowBitFormats), unpacks);
}

}  // namespace int8::cpu
