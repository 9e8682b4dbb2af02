#include "csrc/cpu/conv.h"

#include "csrc/checks.h"
#include "csrc/cpu/context.h"

namespace int8 {

Tensor causal_conv(const Tensor& x, const Tensor& history, const Tensor& weight, const Tensor& bias,
                   const OptionalTensor& snake, const OptionalTensor& residual, int64_t dilation,
                   int64_t upsample) {
  STD_TORCH_CHECK(x.dim() == 2 && weight.dim() == 3 && weight.size(2) > 0,
                  "x must be [inputs, length] and weight [rows, inputs, taps], got ",
                  describe(x.sizes()), " and ", describe(weight.sizes()));
  STD_TORCH_CHECK(
      dilation > 0 && upsample > 0 && weight.size(0) % upsample == 0 &&
          (upsample == 1 || !residual),
      "dilation must be positive, and upsample divide the rows and be 1 with a residual, got ",
      dilation, " and ", upsample);
  Conv c;
  c.inputs = x.size(0);
  c.length = x.size(1);
  c.rows = weight.size(0);
  c.taps = weight.size(2);
  c.dilation = dilation;
  c.upsample = upsample;
  Inputs inputs;
  const auto floats = [&](std::string_view name, const OptionalTensor& tensor, Sizes shape) {
    return checked_floats(inputs, name, tensor, x, shape);
  };
  c.x = floats("x", x, x.sizes());
  c.history = floats("history", history, {c.inputs, (c.taps - 1) * dilation});
  c.weight = floats("weight", weight, {c.rows, c.inputs, c.taps});
  c.bias = floats("bias", bias, {c.rows / upsample});
  c.snake = floats("snake", snake, {2, c.inputs});
  c.residual = floats("residual", residual, {c.rows, c.length});
  Tensor y = allocate(x, {c.rows / upsample, c.length * upsample}, ScalarType::Float);
  c.y = y.mutable_data_ptr<float>();
  cpu::conv(cpu_context(), c);
  return y;
}

}  // namespace int8
