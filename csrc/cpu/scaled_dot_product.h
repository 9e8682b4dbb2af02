// The public attention operator. On other devices PyTorch's own attention serves.
#pragma once

#include "csrc/operators.h"

namespace int8 {

Tensor scaled_dot_product(const Tensor& q, const Tensor& k, const Tensor& v,
                          const OptionalTensor& attn_mask, bool is_causal,
                          std::optional<double> scale);

}  // namespace int8
