#include "csrc/cpu/gated_layers.h"

namespace int8 {

Tensor gated_layers(Tensor x, const std::vector<Tensor>& caches, const Tensor& starts,
                    const Tensor& rope, const std::vector<Tensor>& operands,
                    const std::vector<int64_t>& products, const std::vector<Tensor>& norms,
                    const std::vector<Tensor>& head_norms, const std::vector<Tensor>& gains,
                    double eps, double scale, int64_t look_back, int64_t look_ahead) {
  constexpr size_t kNumbers = 6;  // of a product
  const size_t layers = caches.size();
  const auto has = [&](const auto& list, size_t each) { return list.size() == each * layers; };
  STD_TORCH_CHECK(has(products, 4 * kNumbers) && has(norms, 2) &&
                      (has(head_norms, 2) || head_norms.empty()) &&
                      (has(gains, 2) || gains.empty()),
                  "the lists must describe as many layers as there are caches, got ", layers);
  const std::optional<std::string> rms_norm = "rms_norm";
  const std::optional<std::string> swiglu = "swiglu";
  auto next = operands.begin();
  const auto take = [&](int64_t count) {
    STD_TORCH_CHECK(count >= 0 && count <= operands.end() - next, "there are too few operands");
    next += count;
    return std::vector<Tensor>(next - count, next);
  };

  for (size_t layer = 0; layer < layers; ++layer) {
    const auto of_pair = [&](const std::vector<Tensor>& list, size_t which) -> OptionalTensor {
      return list.empty() ? OptionalTensor() : list[2 * layer + which];
    };
    // Products 0 and 2 open a branch with its norm; 1 and 3 close it, and add it to x.
    const auto product = [&](size_t index, const Tensor& input,
                             const std::optional<std::string>& act) {
      const int64_t* own = &products[(4 * layer + index) * kNumbers];
      const std::vector<Tensor> weights = take(own[2]);
      const std::vector<Tensor> scales = take(own[3]);
      const OptionalTensors group_scales = take(own[4]);
      const OptionalTensors codebooks = take(own[5]);
      const OptionalTensor none;
      const bool opens = index % 2 == 0;
      return multi_linear(input, weights, scales, none, own[0],
                          opens ? of_pair(norms, index / 2) : none, opens ? none : x,
                          opens ? none : of_pair(gains, index / 2), group_scales, codebooks,
                          std::nullopt, act, eps, own[1]);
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
