#include "csrc/cpu/windows.h"

#include "csrc/checks.h"
#include "csrc/cpu/context.h"

namespace int8 {

Tensor window_attention(const Tensor& qkv, const std::vector<int64_t>& lengths,
                        const OptionalTensor& norms, const OptionalTensor& rope) {
  STD_TORCH_CHECK(qkv.dim() == 4 && (qkv.size(1) == 3 || qkv.size(1) == 5) && qkv.size(3) > 0 &&
                      qkv.size(3) % cpu::kLanes == 0,
                  "qkv must be [tokens, 3 or 5, heads, a multiple of 16], got ",
                  describe(qkv.sizes()));
  WindowAttention a;
  a.pairs = qkv.size(1) / 2;
  a.heads = qkv.size(2);
  a.head_dim = qkv.size(3);
  const int64_t tokens = qkv.size(0);
  std::vector<int64_t> bounds = {0};
  for (const int64_t length : lengths) {
    STD_TORCH_CHECK(length > 0 && length <= tokens, "lengths must be from 1 to ", tokens, ", got ",
                    length);
    bounds.push_back(bounds.back() + length);
    a.longest = greater(a.longest, length);
  }
  STD_TORCH_CHECK(bounds.back() == tokens, "lengths must add up to ", tokens, ", got ",
                  bounds.back());
  a.bounds = bounds.data();
  a.windows = static_cast<int64_t>(lengths.size());

  Inputs inputs;
  if (rope) {
    STD_TORCH_CHECK(rope->dim() == 2 && rope->size(0) >= a.longest && rope->size(1) <= a.head_dim &&
                        rope->size(1) % 2 == 0,
                    "rope must be [the longest window or more, an even part of head_dim], got ",
                    describe(rope->sizes()));
    a.rotary_dim = rope->size(1);
    a.rope = checked_floats(inputs, "rope", rope, qkv, rope->sizes());
  }
  a.qkv = checked_floats(inputs, "qkv", qkv, qkv, qkv.sizes());
  a.norms = checked_floats(inputs, "norms", norms, qkv, {2, 3, a.head_dim});
  Tensor y = allocate(qkv, {tokens, a.heads * a.head_dim}, ScalarType::Float);
  a.y = y.mutable_data_ptr<float>();
  cpu::window_attention(cpu_context(), a);
  return y;
}

}  // namespace int8
