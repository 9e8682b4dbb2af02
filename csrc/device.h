// Runs a checked problem on the device of its first tensor. Each device's library defines these.
#pragma once

#include "csrc/tensors.h"

namespace int8::device {

void linear(const Tensor& first, const Linear& problem);
void quantize(const Tensor& first, const Quantize& problem);
void dequantize(const Tensor& first, const Weight& weight, int64_t rotation,
                const MutableMatrix& out);
void attention(const Tensor& first, const Attention& problem);

}  // namespace int8::device
