#include "csrc/checks.h"

#include <algorithm>
#include <array>
#include <utility>

namespace int8 {
namespace {

std::string describe_device(const Tensor& tensor) {
  if (tensor.is_cpu()) return "cpu";
  return (tensor.is_cuda() ? "cuda:" : "accelerator:") + std::to_string(tensor.get_device_index());
}

}  // namespace

void check_device(std::string_view name, const Tensor& tensor, const Tensor& first) {
  STD_TORCH_CHECK((tensor.is_cpu() && first.is_cpu()) || tensor.device() == first.device(), name,
                  " must be on ", describe_device(first), " like the first argument, got ",
                  describe_device(tensor));
}

void check_float(std::string_view name, const Tensor& tensor, const Tensor& first) {
  STD_TORCH_CHECK(is_float(tensor.scalar_type()), name,
                  " must be float32, float16 or bfloat16, got ", describe(tensor.scalar_type()));
  check_device(name, tensor, first);
}

void check_float32(std::string_view name, const Tensor& tensor, const Tensor& first) {
  STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Float, name, " must be float32, got ",
                  describe(tensor.scalar_type()));
  check_device(name, tensor, first);
}

void check_shape(std::string_view name, const Tensor& tensor, Sizes expected) {
  STD_TORCH_CHECK(tensor.sizes().equals(expected), name, " must have shape ", describe(expected),
                  ", got ", describe(tensor.sizes()));
}

void check_broadcast(std::string_view name, const Tensor& tensor, Sizes shape) {
  const Sizes sizes = tensor.sizes();
  STD_TORCH_CHECK(
      sizes.size() <= shape.size() &&
          std::equal(sizes.rbegin(), sizes.rend(), shape.rbegin(),
                     [](int64_t own, int64_t wanted) { return own == wanted || own == 1; }),
      name, " must broadcast to ", describe(shape), ", got ", describe(sizes));
}

const float* checked_floats(Inputs& inputs, std::string_view name,
                            const std::optional<Tensor>& tensor, const Tensor& first, Sizes shape) {
  if (!tensor) return nullptr;
  check_float32(name, *tensor, first);
  check_shape(name, *tensor, shape);
  return static_cast<const float*>(inputs.dense(*tensor));
}

Matrix optional_rows(Inputs& inputs, std::string_view name, const std::optional<Tensor>& tensor,
                     const Tensor& first, Sizes shape) {
  if (!tensor) return {};
  check_float(name, *tensor, first);
  check_shape(name, *tensor, shape);
  return inputs.rows(*tensor);
}

void check_matrix(std::string_view name, const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.dim() == 2, name, " must have shape [N, K], got ",
                  describe(tensor.sizes()));
}

void check_rotation(int64_t convrot_groupsize, int64_t k) {
  int64_t rest = convrot_groupsize;
  while (rest > 1 && rest % 4 == 0) rest /= 4;
  STD_TORCH_CHECK(convrot_groupsize == 0 || (rest == 1 && k % convrot_groupsize == 0),
                  "convrot_groupsize must be 0 or a power of 4 that divides K = ", k, ", got ",
                  convrot_groupsize);
}

ScalarType checked_out_dtype(std::optional<ScalarType> out_dtype, ScalarType otherwise) {
  const ScalarType dtype = out_dtype.value_or(otherwise);
  STD_TORCH_CHECK(is_float(dtype), "out_dtype must be float32, float16 or bfloat16, got ",
                  describe(dtype));
  return dtype;
}

Activation checked_activation(const std::optional<std::string>& input_act) {
  if (!input_act) return Activation::kNone;
  constexpr std::array<std::pair<std::string_view, Activation>, 7> kNames = {{
      {"rms_norm", Activation::kRmsNorm},
      {"layer_norm", Activation::kLayerNorm},
      {"dynamic_tanh", Activation::kDynamicTanh},
      {"gelu", Activation::kGelu},
      {"gelu_tanh", Activation::kGeluTanh},
      {"swiglu", Activation::kSwiGlu},
      {"geglu_tanh", Activation::kGeGluTanh},
  }};
  std::string known;
  for (const auto& [name, activation] : kNames) {
    if (name == *input_act) return activation;
  }
  for (const auto& entry : kNames) known.append(", ").append(entry.first);
  STD_TORCH_CHECK(false, "input_act must be one of None", known, ", got '", *input_act, "'");
}

Prologue checked_prologue(Inputs& inputs, const Tensor& x, int64_t k,
                          const std::optional<std::string>& input_act,
                          const std::optional<Tensor>& norm_weight, double norm_eps) {
  const Activation activation = checked_activation(input_act);
  const bool is_tanh = activation == Activation::kDynamicTanh;
  STD_TORCH_CHECK(norm_weight.has_value() == (is_tanh || activation == Activation::kRmsNorm),
                  "norm_weight must be given exactly when input_act is 'rms_norm' or "
                  "'dynamic_tanh', got input_act = ",
                  input_act.value_or("None"));
  return {{},
          activation,
          is_tanh ? optional_rows(inputs, "norm_weight", norm_weight, x, {3, k})
                  : optional_rows(inputs, "norm_weight", norm_weight, x, {k}),
          static_cast<float>(norm_eps)};
}

}  // namespace int8
