// The operator of attention within windows. On other devices PyTorch's own attention serves.
#pragma once

#include "csrc/operators.h"

namespace int8 {

Tensor window_attention(const Tensor& qkv, const std::vector<int64_t>& lengths,
                        const OptionalTensor& norms, const OptionalTensor& rope);

}  // namespace int8
