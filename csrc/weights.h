// Checks a weight's tensors, and lends them to a kernel. ops/checks.py holds the same rules.
#pragma once

#include "csrc/tensors.h"

namespace int8 {

// Each but the first may be null. Float values have nothing else.
struct WeightTensors {
  const Tensor& values;
  const Tensor* scale = nullptr;
  const Tensor* group_scale = nullptr;
  const Tensor* codebook = nullptr;
};

// That of quantised weights with this many bits.
Format checked_format(int64_t bits);

// All must be on the device of `first`.
Weight checked_weight(Inputs& inputs, Format format, const WeightTensors& tensors,
                      const Tensor& first);

bool is_group_size(int64_t size, int64_t k);
Matrix checked_codebook(Inputs& inputs, Format format, const Tensor* codebook, const Tensor& first);

}  // namespace int8
