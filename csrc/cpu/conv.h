// The convolution operator. On other devices PyTorch's own serves.
#pragma once

#include "csrc/operators.h"

namespace int8 {

Tensor causal_conv(const Tensor& x, const Tensor& history, const Tensor& weight, const Tensor& bias,
                   const OptionalTensor& snake, const OptionalTensor& residual, int64_t dilation,
                   int64_t upsample);

}  // namespace int8
