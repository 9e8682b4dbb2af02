// The CPU operators. They trust their arguments: csrc/ checks them.
#pragma once

#include "cpu/backend.h"
#include "cpu/threads.h"

namespace int8::cpu {

struct Context {
  const Backend& backend;
  ThreadPool pool;
};

void linear(const Context& context, const Linear& problem);
void quantize(const Context& context, const Quantize& problem);
void quantize_low_bits(const Context& context, const QuantizeLowBits& problem);
void dequantize(const Context& context, const Weight& weight, int64_t rotation,
                const MutableMatrix& out);
void modulate(const Context& context, const Modulate& problem);
void conv(const Context& context, const Conv& problem);
void attention(const Context& context, const Attention& problem);
void scaled_dot_product(const Context& context, const ScaledDotProduct& problem);
void window_attention(const Context& context, const WindowAttention& problem);

}  // namespace int8::cpu
