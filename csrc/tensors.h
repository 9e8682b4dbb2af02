// Between LibTorch's tensors and the kernels' pointers, through the stable ABI.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/problems.h"

namespace int8 {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

std::string describe(Sizes sizes);
std::string describe(ScalarType dtype);

bool is_float(ScalarType dtype);

// A new dense tensor on the device of `like`.
Tensor allocate(const Tensor& like, Sizes sizes, ScalarType dtype);

// A dense tensor as rows of its last dimension.
MutableMatrix output_rows(const Tensor& tensor);

// As Inputs::matrices(), for a tensor that allocate() made.
std::vector<MutableMatrix> output_matrices(const Tensor& tensor, Sizes leading);

// Lends tensors to a kernel, and keeps alive any copy that had to be made for it.
class Inputs {
 public:
  // As rows of the last dimension. Copies only if their elements or their spacing are uneven.
  Matrix rows(const Tensor& tensor);
  // The last two dimensions, for each index of the `leading` ones. A shorter dimension has each of
  // its entries repeated. Copies only if a row's elements are apart and more than its first is
  // read.
  std::vector<Matrix> matrices(const Tensor& tensor, Sizes leading, bool only_first_column = false);
  const void* dense(const Tensor& tensor);
  const void* dense_float32(const Tensor& tensor);

 private:
  const Tensor& copy(const Tensor& tensor, ScalarType dtype);

  std::vector<Tensor> copies_;
};

}  // namespace int8
