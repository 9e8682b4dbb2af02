// Runs a saved TorchScript module that calls int8::linear, without Python:
//   run_module libcomfy_int8_cpu.so module.pt K
// It prints the module's result for one row of K values, from -1 up in equal steps.
#include <dlfcn.h>
#include <torch/script.h>

#include <iomanip>
#include <iostream>

int main(int count, char** words) try {
  if (count != 4) throw std::invalid_argument("usage: run_module LIBRARY MODULE K");
  // Loading the library defines the operators, which must exist before the module is read.
  if (dlopen(words[1], RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
  const c10::InferenceMode inference;
  torch::jit::Module module = torch::jit::load(words[2]);
  const at::Tensor y = module.forward({at::linspace(-1, 1, std::stol(words[3]))}).toTensor();
  for (int64_t i = 0; i < y.numel(); ++i)
    std::cout << std::setprecision(9) << y[i].item<float>() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
