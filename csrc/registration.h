// Registers one device's operators with PyTorch, for the life of the process.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

namespace int8 {

// PyTorch's own macros abort the process if the namespace is taken, as it is when a second copy of
// a library is loaded. Here every call then does nothing, and the first copy goes on serving.
class Registration {
 public:
  using Kernel = void (*)(StableIValue*, uint64_t, uint64_t);

  Registration(const char* name_space, const char* dispatch_key);

  // Defines all of ops/schemas.txt, and implements those that csrc/operators.h declares.
  void add_shared_operators() const;
  void define(const std::string& schema) const;
  void implement(const char* name, Kernel kernel) const;
  // An operator that takes no tensor, and so belongs to no device.
  void add_control(const char* name, const char* signature, Kernel kernel) const;

 private:
  TorchLibraryHandle schemas_ = nullptr;
  TorchLibraryHandle kernels_ = nullptr;
};

}  // namespace int8
