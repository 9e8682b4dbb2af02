// The operator of norms, activations and RoPE outside a linear layer. Only the CPU has a kernel.
#pragma once

#include "csrc/operators.h"

namespace int8 {

Tensor modulate(const Tensor& x, const std::optional<std::string>& input_act,
                const OptionalTensor& norm_weight, double norm_eps, const OptionalTensor& gain,
                const OptionalTensor& shift, const OptionalTensor& partner_gain, bool pairs_halves);

}  // namespace int8
