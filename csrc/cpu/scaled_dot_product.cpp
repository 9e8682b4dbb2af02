#include "csrc/cpu/scaled_dot_product.h"

#include "csrc/checks.h"
#include "csrc/cpu/context.h"

namespace int8 {
namespace {

// Returns how many heads of q share a head of k.
int64_t check_parts(const Tensor& q, const Tensor& k, const Tensor& v) {
  check_float("q", q, q);
  STD_TORCH_CHECK(q.dim() >= 2 && q.sizes().back() > 0,
                  "q must have shape [..., queries, head_dim above 0], got ", describe(q.sizes()));
  for (const auto& [name, part] : {std::pair{"k", &k}, std::pair{"v", &v}}) {
    STD_TORCH_CHECK(part->scalar_type() == q.scalar_type(), name, " must be ",
                    describe(q.scalar_type()), " like q, got ", describe(part->scalar_type()));
    check_device(name, *part, q);
  }
  const int64_t rank = q.dim();
  bool fits = k.dim() == rank && k.sizes().back() == q.sizes().back();
  for (int64_t i = 0; fits && i < rank - 2; ++i) {
    const bool is_grouped = i == rank - 3 && k.size(i) > 0 && q.size(i) % k.size(i) == 0;
    fits = k.size(i) == q.size(i) || k.size(i) == 1 || is_grouped;
  }
  STD_TORCH_CHECK(fits,
                  "k must have shape [..., a divisor of the heads, keys, head_dim] for a q of ",
                  describe(q.sizes()), ", got ", describe(k.sizes()));
  STD_TORCH_CHECK(
      v.dim() == rank && v.sizes().slice(0, rank - 1).equals(k.sizes().slice(0, rank - 1)),
      "v must have the shape of k, ", describe(k.sizes()), ", in all but the last dimension, got ",
      describe(v.sizes()));
  return rank > 2 && q.size(rank - 3) > 0 ? q.size(rank - 3) / k.size(rank - 3) : 1;
}

void check_mask(const Tensor& mask, const Tensor& q, Sizes scores) {
  STD_TORCH_CHECK(is_float(mask.scalar_type()) || mask.scalar_type() == ScalarType::Bool,
                  "attn_mask must be bool, float32, float16 or bfloat16, got ",
                  describe(mask.scalar_type()));
  check_device("attn_mask", mask, q);
  check_broadcast("attn_mask", mask, scores);
}

// [batch, heads, queries, value_dim] is stored with each query's heads together, as the next layer
// wants it, and as PyTorch's own kernel stores it.
Tensor allocate_result(const Tensor& q, std::vector<int64_t> shape) {
  if (shape.size() != 4) return allocate(q, shape, q.scalar_type());
  std::swap(shape[1], shape[2]);
  return torch::stable::transpose(allocate(q, shape, q.scalar_type()), 1, 2);
}

}  // namespace

Tensor scaled_dot_product(const Tensor& q, const Tensor& k, const Tensor& v,
                          const OptionalTensor& attn_mask, bool is_causal,
                          std::optional<double> scale) {
  ScaledDotProduct a;
  a.group = check_parts(q, k, v);
  const int64_t rank = q.dim();
  a.queries = q.size(rank - 2);
  a.keys = k.size(rank - 2);
  a.head_dim = q.size(rank - 1);
  a.value_dim = v.size(rank - 1);
  a.scale = static_cast<float>(scale.value_or(1 / std::sqrt(a.head_dim)));
  a.is_causal = is_causal;
  std::vector<int64_t> shape = q.sizes().vec();
  shape.back() = a.keys;
  if (attn_mask) {
    check_mask(*attn_mask, q, shape);
    a.mask_is_flat =
        attn_mask->dim() == 0 || attn_mask->sizes().back() == 1 || attn_mask->strides().back() == 0;
  }
  shape.back() = a.value_dim;
  Tensor y = allocate_result(q, shape);
  if (y.numel() == 0) return y;

  Inputs inputs;
  const Sizes leading = q.sizes().slice(0, rank - 2);
  const std::vector<Matrix> queries = inputs.matrices(q, leading);
  const std::vector<Matrix> keys = inputs.matrices(k, leading);
  const std::vector<Matrix> values = inputs.matrices(v, leading);
  const std::vector<Matrix> masks = attn_mask ? inputs.matrices(*attn_mask, leading, a.mask_is_flat)
                                              : std::vector<Matrix>(queries.size());
  const std::vector<MutableMatrix> results = output_matrices(y, leading);
  std::vector<AttentionHead> heads(queries.size());
  for (size_t i = 0; i < heads.size(); ++i) {
    heads[i] = {queries[i], keys[i], values[i], masks[i], results[i]};
  }
  a.heads = heads.data();
  a.head_count = static_cast<int64_t>(heads.size());
  cpu::scaled_dot_product(cpu_context(), a);
  return y;
}

}  // namespace int8
