// The CPU operators. They trust their arguments: csrc/ checks them.
#pragma once

#include <vector>

#include "cpu/backend.h"
#include "cpu/threads.h"

namespace int8::cpu {

struct Context {
  const Backend& backend;
  ThreadPool pool;
};

// The weights share one input, so they agree in K, in their groups and in being INT8 or float.
// Their outputs stand side by side.
struct Linear {
  int64_t m = 0;
  Prologue prologue;
  std::vector<Weight> weights;
  Epilogue epilogue;
};

struct Quantize {
  Matrix w;
  int64_t n = 0;
  int64_t k = 0;
  int64_t rotation = 0;
  int64_t groups = 1;
  bool per_tensor = false;
  char* codes = nullptr;    // [n, k]
  float* scales = nullptr;  // [n, groups], or one
};

void linear(const Context& context, const Linear& problem);
void quantize(const Context& context, const Quantize& problem);
void dequantize(const Context& context, const Weight& weight, int64_t rotation,
                const MutableMatrix& out);
void conv(const Context& context, const Conv& problem);
void attention(const Context& context, const Attention& problem);

}  // namespace int8::cpu
