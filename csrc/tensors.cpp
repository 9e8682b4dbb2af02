#include "csrc/tensors.h"

#include <torch/csrc/stable/library.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace int8 {
namespace {

cpu::DType kernel_dtype(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Half: return cpu::DType::kFloat16;
    case ScalarType::BFloat16: return cpu::DType::kBFloat16;
    case ScalarType::Char: return cpu::DType::kInt8;
    default: return cpu::DType::kFloat32;
  }
}

int32_t shim_dtype(ScalarType dtype) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
}

// The distance between rows, if all the leading dimensions walk them at one pace.
std::optional<int64_t> row_stride(Sizes sizes, Sizes strides) {
  if (sizes.empty()) return 0;
  if (sizes.back() > 1 && strides.back() != 1) return std::nullopt;
  std::optional<int64_t> stride;
  int64_t rows = 1;
  for (size_t i = sizes.size() - 1; i-- > 0;) {
    if (sizes[i] == 1) continue;
    if (!stride) stride = strides[i];
    if (strides[i] != *stride * rows) return std::nullopt;
    rows *= sizes[i];
  }
  return stride.value_or(sizes.back());
}

// A large result lands on fresh pages, and faulting them in 4 KB at a time can take longer than
// computing it.
void prefer_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr int64_t kHugePage = 2 << 20;
  const auto skip = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  const int64_t length = (bytes - skip) / kHugePage * kHugePage;
  if (length >= 2 * kHugePage) madvise(data + skip, length, MADV_HUGEPAGE);
#endif
}

}  // namespace

std::string describe(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string describe(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Float: return "torch.float32";
    case ScalarType::Double: return "torch.float64";
    case ScalarType::Half: return "torch.float16";
    case ScalarType::BFloat16: return "torch.bfloat16";
    case ScalarType::Byte: return "torch.uint8";
    case ScalarType::Char: return "torch.int8";
    case ScalarType::Short: return "torch.int16";
    case ScalarType::Int: return "torch.int32";
    case ScalarType::Long: return "torch.int64";
    case ScalarType::Bool: return "torch.bool";
    default: return torch::headeronly::toString(dtype);
  }
}

bool is_float(ScalarType dtype) {
  return dtype == ScalarType::Float || dtype == ScalarType::Half || dtype == ScalarType::BFloat16;
}

Tensor allocate(const Tensor& like, Sizes sizes, ScalarType dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;) strides[i - 1] = strides[i] * cpu::greater(sizes[i], 1);
  AtenTensorHandle handle = nullptr;
  // The direct call is quick, but reports no cause. After a failure the dispatcher's call does.
  if (!like.is_cpu() ||
      aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(),
                               shim_dtype(dtype), aoti_torch_device_type_cpu(), 0,
                               &handle) != AOTI_TORCH_SUCCESS) {
    return torch::stable::new_empty(like, sizes, dtype);
  }
  Tensor tensor(handle);
  prefer_huge_pages(static_cast<char*>(tensor.mutable_data_ptr()),
                    tensor.numel() * cpu::element_bytes(kernel_dtype(dtype)));
  return tensor;
}

cpu::MutableMatrix output_rows(const Tensor& tensor) {
  const cpu::DType dtype = kernel_dtype(tensor.scalar_type());
  return {static_cast<char*>(tensor.mutable_data_ptr()), dtype,
          tensor.sizes().back() * cpu::element_bytes(dtype)};
}

cpu::Matrix Inputs::rows(const Tensor& tensor) {
  const cpu::DType dtype = kernel_dtype(tensor.scalar_type());
  const std::optional<int64_t> stride = row_stride(tensor.sizes(), tensor.strides());
  const void* data = stride ? tensor.const_data_ptr() : dense(tensor);
  return {static_cast<const char*>(data), dtype,
          (stride ? *stride : tensor.sizes().back()) * cpu::element_bytes(dtype)};
}

const void* Inputs::dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.const_data_ptr();
  return copies_.emplace_back(torch::stable::contiguous(tensor)).const_data_ptr();
}

cpu::Weight Inputs::weight(const Tensor& values, const Tensor* scale, int64_t groups) {
  cpu::Weight weight = {rows(values), {}, values.size(0), values.size(1), groups};
  if (scale != nullptr) {
    const Tensor wide = scale->scalar_type() == ScalarType::Float
                            ? *scale
                            : copies_.emplace_back(torch::stable::to(*scale, ScalarType::Float));
    weight.scale = {static_cast<const char*>(dense(wide)), cpu::DType::kFloat32,
                    wide.numel() == 1 ? 0 : groups * 4};
  }
  return weight;
}

}  // namespace int8
