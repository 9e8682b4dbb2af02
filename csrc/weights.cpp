#include "csrc/weights.h"

#include "core/low_bits.h"
#include "csrc/checks.h"

namespace int8 {
namespace {

int64_t scales_per_row(const Tensor& scale, const Weight& weight) {
  const Sizes sizes = scale.sizes();
  if (sizes.size() <= 2 && scale.numel() == 1) return 1;
  const int64_t groups = sizes.size() == 2 ? sizes[1] : 1;
  const bool fits =
      weight.format == Format::kInt8 && groups > 1 && weight.k > 0 && weight.k % (32 * groups) == 0;
  STD_TORCH_CHECK(sizes.size() <= 2 && sizes[0] == weight.n && (groups == 1 || fits),
                  "weight_scale must be a scalar, [N], [N, 1] or, with 8 bits, [N, K/g] with g a "
                  "multiple of 32, for a weight of [",
                  weight.n, ", ", weight.k, "], got ", describe(sizes));
  return groups;
}

void add_low_bits(Inputs& inputs, const WeightTensors& tensors, const Tensor& first,
                  Weight& weight) {
  const int64_t bits = bits_of(weight.format);
  const int64_t bytes = tensors.values.size(1);
  STD_TORCH_CHECK(bytes > 0 && bytes % (8 * bits) == 0, "weight must have shape [N, K * ", bits,
                  " / 8] with K a multiple of 64, got ", describe(tensors.values.sizes()));
  weight.k = bytes * 8 / bits;
  const Tensor& scale = *tensors.group_scale;
  const ScalarType dtype = scale.scalar_type();
  STD_TORCH_CHECK(dtype == ScalarType::Float8_e4m3fn || dtype == ScalarType::Byte,
                  "group_scale must be float8_e4m3fn, or its bytes as uint8, got ",
                  describe(dtype));
  check_device("group_scale", scale, first);
  const int64_t groups = scale.dim() == 2 && scale.size(0) == weight.n ? scale.size(1) : 0;
  STD_TORCH_CHECK(
      groups > 0 && weight.k % groups == 0 && is_group_size(weight.k / groups, weight.k),
      "group_scale must be [N, K/g] with g a power of 2 from 16 to 256, for a weight of [",
      weight.n, ", ", weight.k, "], got ", describe(scale.sizes()));
  weight.group_size = weight.k / groups;
  weight.group_scale = inputs.rows(scale);
}

}  // namespace

Format checked_format(int64_t bits) {
  STD_TORCH_CHECK((bits >= 3 && bits <= 6) || bits == 8, "bits must be 3, 4, 5, 6 or 8, got ",
                  bits);
  return static_cast<Format>(bits);
}

bool is_group_size(int64_t size, int64_t k) {
  return size >= kLeastGroup && kLargestGroup % size == 0 && k % size == 0;
}

Matrix checked_codebook(Inputs& inputs, Format format, const Tensor* codebook,
                        const Tensor& first) {
  if (codebook == nullptr) return {};
  STD_TORCH_CHECK(format == Format::kW3 || format == Format::kW4,
                  "codebook may be given only with 3 or 4 bits, got bits = ", bits_of(format));
  check_float32("codebook", *codebook, first);
  check_shape("codebook", *codebook, {int64_t{1} << bits_of(format)});
  return inputs.rows(*codebook);
}

Weight checked_weight(Inputs& inputs, Format format, const WeightTensors& tensors,
                      const Tensor& first) {
  const Tensor& values = tensors.values;
  if (format == Format::kFloat) {
    check_float("weight", values, first);
  } else {
    STD_TORCH_CHECK(values.scalar_type() == ScalarType::Char, "weight must be int8, got ",
                    describe(values.scalar_type()));
    check_device("weight", values, first);
  }
  check_matrix("weight", values);
  Weight weight = {format, inputs.rows(values), {}, values.size(0), values.size(1)};
  STD_TORCH_CHECK(is_low_bit(format) == (tensors.group_scale != nullptr),
                  "group_scale must be given exactly when bits is below 8, got bits = ",
                  format == Format::kFloat ? 8 : bits_of(format));
  if (is_low_bit(format)) add_low_bits(inputs, tensors, first, weight);
  weight.codebook = checked_codebook(inputs, format, tensors.codebook, first);
  if (format == Format::kFloat) return weight;
  const Tensor& scale = *tensors.scale;
  check_float("weight_scale", scale, first);
  weight.groups = scales_per_row(scale, weight);
  weight.scale = {static_cast<const char*>(inputs.dense_float32(scale)), DType::kFloat32,
                  scale.numel() == 1 ? 0 : weight.groups * 4};
  return weight;
}

}  // namespace int8
