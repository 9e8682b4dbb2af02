#include "csrc/cpu/modulate.h"

#include "csrc/checks.h"
#include "csrc/cpu/context.h"

namespace int8 {

Tensor modulate(const Tensor& x, const std::optional<std::string>& input_act,
                const OptionalTensor& norm_weight, double norm_eps, const OptionalTensor& gain,
                const OptionalTensor& shift, const OptionalTensor& partner_gain,
                bool pairs_halves) {
  check_float("x", x, x);
  const Activation activation = checked_activation(input_act);
  const int64_t parts = is_gated(activation) ? 2 : 1;
  const int64_t multiple = partner_gain || pairs_halves ? 2 * parts : parts;
  STD_TORCH_CHECK(x.dim() >= 2 && x.sizes().back() % multiple == 0,
                  "x must have shape [..., rows, a multiple of ", multiple, "], got ",
                  describe(x.sizes()));
  std::vector<int64_t> shape = x.sizes().vec();
  const int64_t width = shape.back() /= parts;
  Inputs inputs;
  Modulate problem;
  problem.prologue = checked_prologue(inputs, x, width, input_act, norm_weight, norm_eps);
  problem.rows = shape[shape.size() - 2];
  problem.width = width;
  problem.pairs_halves = pairs_halves;
  const Sizes leading = x.sizes().slice(0, shape.size() - 2);
  Tensor y = allocate(x, shape, x.scalar_type());
  const std::vector<MutableMatrix> results = output_matrices(y, leading);
  std::vector<ModulatedRows> matrices(results.size());
  const auto fill = [&](const Tensor& tensor, Matrix ModulatedRows::* field) {
    const std::vector<Matrix> found = inputs.matrices(tensor, leading);
    for (size_t i = 0; i < found.size(); ++i) matrices[i].*field = found[i];
  };
  const auto fill_factor = [&](const char* name, const OptionalTensor& tensor,
                               Matrix ModulatedRows::* field) {
    if (!tensor) return;
    check_float(name, *tensor, x);
    check_broadcast(name, *tensor, shape);
    STD_TORCH_CHECK(tensor->dim() > 0 && tensor->sizes().back() == width, name,
                    " must have shape [..., ", width, "], got ", describe(tensor->sizes()));
    fill(*tensor, field);
  };
  fill(x, &ModulatedRows::x);
  fill_factor("gain", gain, &ModulatedRows::gain);
  fill_factor("shift", shift, &ModulatedRows::shift);
  fill_factor("partner_gain", partner_gain, &ModulatedRows::partner_gain);
  if (y.numel() == 0) return y;
  for (size_t i = 0; i < results.size(); ++i) matrices[i].y = results[i];
  problem.matrices = matrices.data();
  problem.count = static_cast<int64_t>(matrices.size());
  cpu::modulate(cpu_context(), problem);
  return y;
}

}  // namespace int8
