// The operators, with the arguments of python/comfy_int8/ops/schemas.txt.
#pragma once

#include <tuple>

#include "csrc/tensors.h"

namespace int8 {

using OptionalTensor = std::optional<Tensor>;
using OptionalTensors = std::optional<std::vector<Tensor>>;

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
              const OptionalTensor& bias, int64_t convrot_groupsize,
              const OptionalTensor& norm_weight, const OptionalTensor& residual,
              const OptionalTensor& residual_scale, const OptionalTensor& group_scale,
              const OptionalTensor& codebook, std::optional<ScalarType> out_dtype,
              const std::optional<std::string>& input_act, double norm_eps, int64_t bits);

Tensor multi_linear(const Tensor& x, const std::vector<Tensor>& weights,
                    const std::vector<Tensor>& weight_scales, const OptionalTensor& bias,
                    int64_t convrot_groupsize, const OptionalTensor& norm_weight,
                    const OptionalTensor& residual, const OptionalTensor& residual_scale,
                    const OptionalTensors& group_scales, const OptionalTensors& codebooks,
                    std::optional<ScalarType> out_dtype,
                    const std::optional<std::string>& input_act, double norm_eps, int64_t bits);

std::tuple<Tensor, Tensor> quantize(const Tensor& w, int64_t convrot_groupsize,
                                    int64_t scale_groupsize, bool per_tensor);

// Only the CPU library registers it.
std::tuple<Tensor, Tensor> quantize_stochastic(const Tensor& w, int64_t convrot_groupsize,
                                               int64_t scale_groupsize, bool per_tensor,
                                               int64_t seed);

Tensor dequantize(const Tensor& weight, const Tensor& weight_scale, int64_t convrot_groupsize,
                  const OptionalTensor& group_scale, const OptionalTensor& codebook,
                  std::optional<ScalarType> out_dtype, int64_t bits);

Tensor attention(const Tensor& qkv, const Tensor& cache, const Tensor& starts, const Tensor& rope,
                 const OptionalTensor& q_norm, const OptionalTensor& k_norm, double norm_eps,
                 double scale, int64_t look_back, int64_t look_ahead);

}  // namespace int8
