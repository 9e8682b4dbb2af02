// The quantiser of weights of 3 to 6 bits. ops/low_bits.py has its definition.
#pragma once

#include "csrc/operators.h"

namespace int8 {

// The codes, the scale of each row, and the bytes of the group scales.
std::tuple<Tensor, Tensor, Tensor> quantize_low_bits(const Tensor& w, int64_t bits,
                                                     int64_t convrot_groupsize,
                                                     int64_t scale_groupsize,
                                                     const OptionalTensor& codebook, int64_t seed);

}  // namespace int8
