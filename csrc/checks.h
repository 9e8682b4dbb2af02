// Argument checks. Each failure names the argument and its value. ops/checks.py holds the same
// rules for the fallback and for tracing, and one table of tests covers both.
#pragma once

#include <string_view>

#include "csrc/tensors.h"

namespace int8 {

// The tensor is float32, float16 or bfloat16, and on the device of `first`.
void check_float(std::string_view name, const Tensor& tensor, const Tensor& first);
void check_float32(std::string_view name, const Tensor& tensor, const Tensor& first);
void check_shape(std::string_view name, const Tensor& tensor, Sizes expected);
// Each of the tensor's dimensions, from the last, is that of `shape` or 1.
void check_broadcast(std::string_view name, const Tensor& tensor, Sizes shape);
void check_device(std::string_view name, const Tensor& tensor, const Tensor& first);
// A float32 tensor of this shape as dense values; null if it is absent.
const float* checked_floats(Inputs& inputs, std::string_view name,
                            const std::optional<Tensor>& tensor, const Tensor& first, Sizes shape);
// Likewise for any float dtype, as rows.
Matrix optional_rows(Inputs& inputs, std::string_view name, const std::optional<Tensor>& tensor,
                     const Tensor& first, Sizes shape);
void check_matrix(std::string_view name, const Tensor& tensor);
void check_rotation(int64_t convrot_groupsize, int64_t k);

ScalarType checked_out_dtype(std::optional<ScalarType> out_dtype, ScalarType otherwise);
Activation checked_activation(const std::optional<std::string>& input_act);
// For rows that have k values after the activation. The caller adds x itself and the rotation.
Prologue checked_prologue(Inputs& inputs, const Tensor& x, int64_t k,
                          const std::optional<std::string>& input_act,
                          const std::optional<Tensor>& norm_weight, double norm_eps);

}  // namespace int8
