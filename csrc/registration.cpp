#include "csrc/registration.h"

#include <sstream>

#include "csrc/operators.h"
#include "schemas.h"

namespace int8 {

Registration::Registration(const char* name_space, const char* dispatch_key) {
  if (aoti_torch_library_init_def(name_space, __FILE__, __LINE__, &schemas_) ==
      AOTI_TORCH_SUCCESS) {
    aoti_torch_library_init_impl(name_space, dispatch_key, __FILE__, __LINE__, &kernels_);
  }
}

void Registration::add_shared_operators() const {
  std::istringstream lines(kSchemas);
  for (std::string line; std::getline(lines, line);) define(line);
  implement("linear", TORCH_BOX(&linear));
  implement("multi_linear", TORCH_BOX(&multi_linear));
  implement("quantize", TORCH_BOX(&quantize));
  implement("dequantize", TORCH_BOX(&dequantize));
  implement("_attention", TORCH_BOX(&attention));
}

void Registration::define(const std::string& schema) const {
  if (kernels_ != nullptr) aoti_torch_library_def(schemas_, schema.c_str());
}

void Registration::implement(const char* name, Kernel kernel) const {
  if (kernels_ != nullptr) torch_library_impl(kernels_, name, kernel, TORCH_ABI_VERSION);
}

void Registration::add_control(const char* name, const char* signature, Kernel kernel) const {
  define(std::string(name) + signature);
  if (kernels_ != nullptr) torch_library_impl(schemas_, name, kernel, TORCH_ABI_VERSION);
}

}  // namespace int8
