#include "csrc/tensors.h"

#include <torch/csrc/stable/library.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace int8 {
namespace {

DType kernel_dtype(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Half: return DType::kFloat16;
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Bool:
    case ScalarType::Byte:
    case ScalarType::Float8_e4m3fn:
    case ScalarType::Char: return DType::kInt8;
    default: return DType::kFloat32;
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

template <class Byte>
std::vector<BasicMatrix<Byte>> matrices_at(Byte* data, const Tensor& tensor, Sizes leading) {
  const DType dtype = kernel_dtype(tensor.scalar_type());
  const Sizes sizes = tensor.sizes();
  const Sizes strides = tensor.strides();
  // Dimensions count back from the last, and those that the tensor lacks have one entry.
  const auto size = [&](size_t back) {
    return back < sizes.size() ? sizes[sizes.size() - 1 - back] : 1;
  };
  const auto step = [&](size_t back) {
    return size(back) > 1 ? strides[sizes.size() - 1 - back] * element_bytes(dtype) : 0;
  };
  std::vector<BasicMatrix<Byte>> all = {{data, dtype, step(1)}};
  for (size_t back = 2; back < leading.size() + 2; ++back) {
    const int64_t count = leading[leading.size() + 1 - back];
    const size_t inner = all.size();
    all.resize(inner * count);
    for (int64_t i = 1; i < count; ++i) {
      for (size_t j = 0; j < inner; ++j) {
        all[i * inner + j] = {all[j].data + i * size(back) / count * step(back), dtype, step(1)};
      }
    }
  }
  return all;
}

constexpr int64_t kHugePage = 2 << 20;

// A large result lands on fresh pages, and faulting them in 4 KB at a time can take longer than
// computing it.
void prefer_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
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
  for (size_t i = sizes.size(); i-- > 1;) strides[i - 1] = strides[i] * greater(sizes[i], 1);
  AtenTensorHandle handle = nullptr;
  const bool on_cpu = like.is_cpu();
  const AOTITorchError error = aoti_torch_empty_strided(
      static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(), shim_dtype(dtype),
      on_cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(),
      on_cpu ? 0 : like.get_device_index(), &handle);
  // The stable ABI passes on no exception, so ops/cuda.py and the scheduler look for these words.
  STD_TORCH_CHECK(error == AOTI_TORCH_SUCCESS, on_cpu ? "CPU" : "CUDA",
                  " out of memory. Tried to allocate ", describe(sizes), " of ", describe(dtype));
  Tensor tensor(handle);
  const int64_t bytes =
      sizes.empty() ? 0 : sizes[0] * strides[0] * element_bytes(kernel_dtype(dtype));
  if (on_cpu && bytes > kHugePage && tensor.numel() > 0)
    prefer_huge_pages(static_cast<char*>(tensor.mutable_data_ptr()), bytes);
  return tensor;
}

MutableMatrix output_rows(const Tensor& tensor) {
  const DType dtype = kernel_dtype(tensor.scalar_type());
  return {static_cast<char*>(tensor.mutable_data_ptr()), dtype,
          tensor.sizes().back() * element_bytes(dtype)};
}

std::vector<MutableMatrix> output_matrices(const Tensor& tensor, Sizes leading) {
  return matrices_at(static_cast<char*>(tensor.mutable_data_ptr()), tensor, leading);
}

std::vector<Matrix> Inputs::matrices(const Tensor& tensor, Sizes leading, bool only_first_column) {
  const bool is_apart = !only_first_column && tensor.dim() > 0 && tensor.sizes().back() > 1 &&
                        tensor.strides().back() != 1;
  const Tensor& rows = is_apart ? copy(tensor, tensor.scalar_type()) : tensor;
  return matrices_at(static_cast<const char*>(rows.const_data_ptr()), rows, leading);
}

Matrix Inputs::rows(const Tensor& tensor) {
  const DType dtype = kernel_dtype(tensor.scalar_type());
  const std::optional<int64_t> stride = row_stride(tensor.sizes(), tensor.strides());
  const void* data = stride ? tensor.const_data_ptr() : dense(tensor);
  return {static_cast<const char*>(data), dtype,
          (stride ? *stride : tensor.sizes().back()) * element_bytes(dtype)};
}

const void* Inputs::dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.const_data_ptr();
  return copy(tensor, tensor.scalar_type()).const_data_ptr();
}

const Tensor& Inputs::copy(const Tensor& tensor, ScalarType dtype) {
  Tensor& made = copies_.emplace_back(allocate(tensor, tensor.sizes(), dtype));
  torch::stable::copy_(made, tensor);
  return made;
}

const void* Inputs::dense_float32(const Tensor& tensor) {
  return dense(tensor.scalar_type() == ScalarType::Float ? tensor
                                                         : copy(tensor, ScalarType::Float));
}

}  // namespace int8
