#include "csrc/cpu/gated_layers.h"

#include <array>

namespace int8 {

Tensor gated_layers(Tensor x, const std::vector<Tensor>& caches, const Tensor& starts,
                    const Tensor& rope, const std::vector<Tensor>& weights,
                    const std::vector<Tensor>& scales, const std::vector<int64_t>& rotations,
                    const std::vector<Tensor>& norms, const std::vector<Tensor>& head_norms,
                    const std::vector<Tensor>& gains, double eps, double scale, int64_t look_back,
                    int64_t look_ahead) {
  const size_t layers = caches.size();
  const auto has = [&](const auto& list, size_t each) { return list.size() == each * layers; };
  STD_TORCH_CHECK(
      has(weights, 7) && has(rotations, 4) && has(norms, 2) && (has(scales, 7) || scales.empty()) &&
          (has(head_norms, 2) || head_norms.empty()) && (has(gains, 2) || gains.empty()),
      "the lists must describe as many layers as there are caches, got ", layers);
  const std::optional<std::string> rms_norm = "rms_norm";
  const std::optional<std::string> swiglu = "swiglu";
  constexpr std::array<int, 5> kFirstWeight = {0, 3, 4, 6, 7};

  for (size_t layer = 0; layer < layers; ++layer) {
    const auto of_pair = [&](const std::vector<Tensor>& list, size_t which) -> OptionalTensor {
      return list.empty() ? OptionalTensor() : list[2 * layer + which];
    };
    // Products 0 and 2 open a branch with its norm; 1 and 3 close it, and add it to x.
    const auto product = [&](size_t index, const Tensor& input,
                             const std::optional<std::string>& act) {
      const auto part = [&](const std::vector<Tensor>& list) -> std::vector<Tensor> {
        if (list.empty()) return {};
        const Tensor* own = &list[7 * layer];
        return {own + kFirstWeight[index], own + kFirstWeight[index + 1]};
      };
      const OptionalTensor none;
      const bool opens = index % 2 == 0;
      return multi_linear(input, part(weights), part(scales), none, rotations[4 * layer + index],
                          opens ? of_pair(norms, index / 2) : none, opens ? none : x,
                          opens ? none : of_pair(gains, index / 2), std::nullopt, act, eps);
    };
    const Tensor mixed =
        attention(product(0, x, rms_norm), caches[layer], starts, rope, of_pair(head_norms, 0),
                  of_pair(head_norms, 1), eps, scale, look_back, look_ahead);
    x = product(1, mixed, std::nullopt);
    x = product(3, product(2, x, rms_norm), swiglu);
  }
  return x;
}

}  // namespace int8
