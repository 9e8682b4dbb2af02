// The CUDA operators. They only enqueue work, so they can be captured in a graph. They trust their
// arguments, and throw std::runtime_error if a launch fails.
#pragma once

#include <functional>

#include "cuda/plan.h"

namespace int8::cuda {

struct Context {
  Card card;
  Families allowed = 0;
  void* stream = nullptr;
  // Device memory, aligned to 256 bytes, that lasts until the enqueued work is done with it.
  std::function<void*(int64_t bytes)> allocate;
};

Card describe_card(int device);
void use_device(int device);

void linear(const Context& context, const Linear& problem);
void quantize(const Context& context, const Quantize& problem);
void dequantize(const Context& context, const Weight& weight, int64_t rotation,
                const MutableMatrix& out);
void attention(const Context& context, const Attention& problem);

// Quantised tokens: rows of code_row_bytes(K), zero from K up to a multiple of 64.
struct Codes {
  char* data = nullptr;
  int64_t row_bytes = 0;
  float* scales = nullptr;
  int64_t m = 0;
};

// One weight's product, which goes to the output's columns from `column`.
struct Product {
  Codes codes;
  Weight weight;
  int64_t column = 0;
  Epilogue epilogue;
};

// The two CUTLASS kernels.
void gemm_mma(const Context& context, const Product& product);
void gemm_wgmma(const Context& context, const Product& product);

}  // namespace int8::cuda
