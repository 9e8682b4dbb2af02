// Registers the operators with PyTorch when the library is loaded.
#include <torch/csrc/stable/library.h>

#include <sstream>

#include "cpu/dispatch.h"
#include "csrc/gated_layers.h"
#include "csrc/operators.h"
#include "schemas.h"

namespace int8 {
namespace {

// The names of the back ends that this CPU supports, best first: all, or those that passed the
// test.
std::vector<std::string> cpu_backends(bool usable) {
  std::vector<std::string> names;
  for (const cpu::Backend* backend : usable ? cpu::usable_backends() : cpu::supported_backends()) {
    names.emplace_back(backend->name);
  }
  return names;
}

// Selects a back end if a name is given, and returns the name of the one that serves.
std::string cpu_backend(const std::optional<std::string>& name) {
  STD_TORCH_CHECK(!name || cpu::select_backend(*name), "no usable back end is named ", *name);
  return cpu::active_backend() == nullptr ? "" : cpu::active_backend()->name;
}

// The usual macros abort the process if the namespace is taken, as it is when a second copy of this
// library is loaded. This leaves the first copy serving. The handles live as long as the process.
bool register_operators() noexcept {
  TorchLibraryHandle schemas = nullptr;
  if (aoti_torch_library_init_def("int8", __FILE__, __LINE__, &schemas) != AOTI_TORCH_SUCCESS) {
    return false;
  }
  std::istringstream lines(kSchemas);
  for (std::string line; std::getline(lines, line);) aoti_torch_library_def(schemas, line.c_str());

  aoti_torch_library_def(schemas, kGatedLayersSchema);
  aoti_torch_library_def(schemas, "_cpu_backends(bool usable) -> str[]");
  aoti_torch_library_def(schemas, "_cpu_backend(str? name=None) -> str");
  torch_library_impl(schemas, "_cpu_backends", TORCH_BOX(&cpu_backends), TORCH_ABI_VERSION);
  torch_library_impl(schemas, "_cpu_backend", TORCH_BOX(&cpu_backend), TORCH_ABI_VERSION);

  TorchLibraryHandle kernels = nullptr;
  aoti_torch_library_init_impl("int8", "CPU", __FILE__, __LINE__, &kernels);
  torch_library_impl(kernels, "linear", TORCH_BOX(&linear), TORCH_ABI_VERSION);
  torch_library_impl(kernels, "multi_linear", TORCH_BOX(&multi_linear), TORCH_ABI_VERSION);
  torch_library_impl(kernels, "quantize", TORCH_BOX(&quantize), TORCH_ABI_VERSION);
  torch_library_impl(kernels, "dequantize", TORCH_BOX(&dequantize), TORCH_ABI_VERSION);
  torch_library_impl(kernels, "_attention", TORCH_BOX(&attention), TORCH_ABI_VERSION);
  torch_library_impl(kernels, "_gated_layers", TORCH_BOX(&gated_layers), TORCH_ABI_VERSION);
  torch_library_impl(kernels, "_causal_conv", TORCH_BOX(&causal_conv), TORCH_ABI_VERSION);
  return true;
}

[[maybe_unused]] const bool kRegistered = register_operators();

}  // namespace
}  // namespace int8
