// The CPU library: it defines `torch.ops.int8` when it is loaded, and serves it on the CPU.
#include "cpu/dispatch.h"
#include "csrc/cpu/context.h"
#include "csrc/cpu/conv.h"
#include "csrc/cpu/gated_layers.h"
#include "csrc/cpu/modulate.h"
#include "csrc/cpu/quantize_low_bits.h"
#include "csrc/cpu/scaled_dot_product.h"
#include "csrc/cpu/windows.h"
#include "csrc/device.h"
#include "csrc/registration.h"

namespace int8 {
namespace {

// For each back end of this build, best first: its name, then why it cannot serve, or nothing.
std::vector<std::string> cpu_backends() {
  std::vector<std::string> fields;
  for (const cpu::Candidate& candidate : cpu::candidates()) {
    fields.insert(fields.end(), {candidate.backend.name, candidate.objection});
  }
  return fields;
}

// Selects a back end if a name is given, and returns the name of the one that serves.
std::string cpu_backend(const std::optional<std::string>& name) {
  STD_TORCH_CHECK(!name || cpu::select_backend(*name), "no usable back end is named ", *name);
  return cpu::active_backend() == nullptr ? "" : cpu::active_backend()->name;
}

bool register_library() noexcept {
  const Registration library("int8", "CPU");
  library.add_shared_operators();
  library.implement("attention", TORCH_BOX(&scaled_dot_product));
  library.implement("_causal_conv", TORCH_BOX(&causal_conv));
  library.implement("_modulate", TORCH_BOX(&modulate));
  library.implement("_quantize_low_bits", TORCH_BOX(&quantize_low_bits));
  library.implement("_window_attention", TORCH_BOX(&window_attention));
  library.define(
      "_quantize_stochastic(Tensor w, int convrot_groupsize, int scale_groupsize, bool per_tensor, "
      "int seed) -> (Tensor, Tensor)");
  library.implement("_quantize_stochastic", TORCH_BOX(&quantize_stochastic));
  library.define(kGatedLayersSchema);
  library.implement("_gated_layers", TORCH_BOX(&gated_layers));
  library.add_control("_cpu_backends", "() -> str[]", TORCH_BOX(&cpu_backends));
  library.add_control("_cpu_backend", "(str? name=None) -> str", TORCH_BOX(&cpu_backend));
  return true;
}

[[maybe_unused]] const bool kRegistered = register_library();

}  // namespace

void device::linear(const Tensor& /*first*/, const Linear& problem) {
  cpu::linear(cpu_context(), problem);
}

void device::quantize(const Tensor& /*first*/, const Quantize& problem) {
  cpu::quantize(cpu_context(), problem);
}

void device::dequantize(const Tensor& /*first*/, const Weight& weight, int64_t rotation,
                        const MutableMatrix& out) {
  cpu::dequantize(cpu_context(), weight, rotation, out);
}

void device::attention(const Tensor& /*first*/, const Attention& problem) {
  cpu::attention(cpu_context(), problem);
}

}  // namespace int8
