#include "csrc/operators.h"

#include "csrc/checks.h"
#include "csrc/device.h"
#include "csrc/weights.h"

namespace int8 {
namespace {

using Tensors = torch::headeronly::HeaderOnlyArrayRef<Tensor>;

// Each list has a tensor of every weight, or is empty.
struct WeightLists {
  Tensors values;
  Tensors scales;
  Tensors group_scales;
  Tensors codebooks;
  int64_t bits;
};

Tensors as_list(const OptionalTensor& one) { return one ? Tensors(&*one, 1) : Tensors(); }
Tensors as_list(const OptionalTensors& some) { return some ? Tensors(*some) : Tensors(); }

std::vector<Weight> checked_weights(Inputs& inputs, const Tensor& x, const WeightLists& lists) {
  const size_t count = lists.values.size();
  const auto check_length = [&](const char* name, Tensors list) {
    STD_TORCH_CHECK(count > 0 && (list.empty() || list.size() == count), name,
                    " must be empty or as long as weights, which must not be empty, got ",
                    list.size(), " and ", count);
  };
  check_length("weight_scales", lists.scales);
  check_length("group_scales", lists.group_scales);
  check_length("codebooks", lists.codebooks);
  const Format format = lists.scales.empty() ? Format::kFloat : checked_format(lists.bits);
  STD_TORCH_CHECK(format != Format::kFloat || lists.bits == 8,
                  "bits must be 8 without weight_scales, got ", lists.bits);
  std::vector<Weight> checked;
  checked.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const auto own = [i](Tensors list) { return list.empty() ? nullptr : &list[i]; };
    checked.push_back(checked_weight(
        inputs, format,
        {lists.values[i], own(lists.scales), own(lists.group_scales), own(lists.codebooks)}, x));
    STD_TORCH_CHECK(checked[i].k == checked[0].k && checked[i].groups == checked[0].groups,
                    "weights must agree in K and in scales per row, got K = ", checked[0].k,
                    " with ", checked[0].groups, " and K = ", checked[i].k, " with ",
                    checked[i].groups);
  }
  return checked;
}

Tensor product(const Tensor& x, const WeightLists& weights, const OptionalTensor& bias,
               int64_t convrot_groupsize, const OptionalTensor& norm_weight,
               const OptionalTensor& residual, const OptionalTensor& residual_scale,
               std::optional<ScalarType> out_dtype, const std::optional<std::string>& input_act,
               double norm_eps) {
  Inputs inputs;
  Linear problem;
  check_float("x", x, x);
  problem.weights = checked_weights(inputs, x, weights);
  const int64_t k = problem.weights[0].k;
  STD_TORCH_CHECK(k <= kMaxK, "weight must have K of at most ", kMaxK, ", got ", k);
  int64_t n = 0;
  for (const Weight& weight : problem.weights) n += weight.n;

  const Activation activation = checked_activation(input_act);
  const int64_t width = is_gated(activation) ? 2 * k : k;
  std::vector<int64_t> shape = x.sizes().vec();
  STD_TORCH_CHECK(!shape.empty() && shape.back() == width, "x must have shape [..., ", width,
                  "] for a weight with K = ", k, ", got ", describe(x.sizes()));
  check_rotation(convrot_groupsize, k);
  problem.prologue = checked_prologue(inputs, x, k, input_act, norm_weight, norm_eps);
  STD_TORCH_CHECK(residual || !residual_scale, "residual_scale needs a residual, got None");
  problem.m = 1;
  for (size_t i = 0; i + 1 < shape.size(); ++i) problem.m *= shape[i];
  shape.back() = n;

  problem.prologue.x = inputs.rows(x);
  problem.prologue.rotation = convrot_groupsize;
  problem.epilogue.bias = optional_rows(inputs, "bias", bias, x, {n});
  problem.epilogue.residual = optional_rows(inputs, "residual", residual, x, shape);
  problem.epilogue.residual_scale = optional_rows(inputs, "residual_scale", residual_scale, x, {n});
  Tensor y = allocate(x, shape, checked_out_dtype(out_dtype, x.scalar_type()));
  problem.epilogue.y = output_rows(y);
  device::linear(x, problem);
  return y;
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& weight_scale,
              const OptionalTensor& bias, int64_t convrot_groupsize,
              const OptionalTensor& norm_weight, const OptionalTensor& residual,
              const OptionalTensor& residual_scale, const OptionalTensor& group_scale,
              const OptionalTensor& codebook, std::optional<ScalarType> out_dtype,
              const std::optional<std::string>& input_act, double norm_eps, int64_t bits) {
  return product(x,
                 {Tensors(&weight, 1), Tensors(&weight_scale, 1), as_list(group_scale),
                  as_list(codebook), bits},
                 bias, convrot_groupsize, norm_weight, residual, residual_scale, out_dtype,
                 input_act, norm_eps);
}

Tensor multi_linear(const Tensor& x, const std::vector<Tensor>& weights,
                    const std::vector<Tensor>& weight_scales, const OptionalTensor& bias,
                    int64_t convrot_groupsize, const OptionalTensor& norm_weight,
                    const OptionalTensor& residual, const OptionalTensor& residual_scale,
                    const OptionalTensors& group_scales, const OptionalTensors& codebooks,
                    std::optional<ScalarType> out_dtype,
                    const std::optional<std::string>& input_act, double norm_eps, int64_t bits) {
  return product(x, {weights, weight_scales, as_list(group_scales), as_list(codebooks), bits}, bias,
                 convrot_groupsize, norm_weight, residual, residual_scale, out_dtype, input_act,
                 norm_eps);
}

std::tuple<Tensor, Tensor> quantize(const Tensor& w, int64_t convrot_groupsize,
                                    int64_t scale_groupsize, bool per_tensor) {
  return quantize_stochastic(w, convrot_groupsize, scale_groupsize, per_tensor, 0);
}

std::tuple<Tensor, Tensor> quantize_stochastic(const Tensor& w, int64_t convrot_groupsize,
                                               int64_t scale_groupsize, bool per_tensor,
                                               int64_t seed) {
  check_float("w", w, w);
  check_matrix("w", w);
  const int64_t n = w.size(0);
  const int64_t k = w.size(1);
  check_rotation(convrot_groupsize, k);
  STD_TORCH_CHECK(scale_groupsize == 0 || (scale_groupsize > 0 && scale_groupsize % 32 == 0 &&
                                           k > 0 && k % scale_groupsize == 0),
                  "scale_groupsize must be 0 or a multiple of 32 that divides K = ", k, ", got ",
                  scale_groupsize);
  STD_TORCH_CHECK(!per_tensor || scale_groupsize == 0,
                  "scale_groupsize must be 0 with per_tensor, got ", scale_groupsize);
  const int64_t groups = scale_groupsize == 0 ? 1 : k / scale_groupsize;
  const Tensor codes = allocate(w, {n, k}, ScalarType::Char);
  const Tensor scales =
      per_tensor ? allocate(w, {}, ScalarType::Float) : allocate(w, {n, groups}, ScalarType::Float);
  Inputs inputs;
  device::quantize(w, {inputs.rows(w), n, k, convrot_groupsize, groups, per_tensor,
                       output_rows(codes).data, scales.mutable_data_ptr<float>(), seed});
  return {codes, scales};
}

Tensor dequantize(const Tensor& weight, const Tensor& weight_scale, int64_t convrot_groupsize,
                  const OptionalTensor& group_scale, const OptionalTensor& codebook,
                  std::optional<ScalarType> out_dtype, int64_t bits) {
  Inputs inputs;
  const WeightLists lists = {Tensors(&weight, 1), Tensors(&weight_scale, 1), as_list(group_scale),
                             as_list(codebook), bits};
  const Weight checked = checked_weights(inputs, weight, lists)[0];
  check_rotation(convrot_groupsize, checked.k);
  Tensor w =
      allocate(weight, {checked.n, checked.k}, checked_out_dtype(out_dtype, ScalarType::Float));
  device::dequantize(weight, checked, convrot_groupsize, output_rows(w));
  return w;
}

Tensor attention(const Tensor& qkv, const Tensor& cache, const Tensor& starts, const Tensor& rope,
                 const OptionalTensor& q_norm, const OptionalTensor& k_norm, double norm_eps,
                 double scale, int64_t look_back, int64_t look_ahead) {
  check_float32("qkv", qkv, qkv);
  check_float32("cache", cache, qkv);
  check_float32("rope", rope, qkv);
  STD_TORCH_CHECK(cache.dim() == 5 && cache.is_contiguous() && cache.size(1) == 2 &&
                      cache.numel() > 0 && cache.size(4) % 2 == 0,
                  "cache must be dense, [batch, 2, kv_heads, capacity, an even head_dim], got ",
                  describe(cache.sizes()));
  Attention a;
  a.batch = cache.size(0);
  a.kv_heads = cache.size(2);
  a.capacity = cache.size(3);
  a.head_dim = cache.size(4);
  const int64_t kv_width = a.kv_heads * a.head_dim;
  STD_TORCH_CHECK(qkv.dim() == 3 && qkv.size(0) == a.batch && qkv.size(2) % kv_width == 0 &&
                      qkv.size(2) > 2 * kv_width,
                  "qkv must be [batch, tokens, (heads + 2 kv_heads) head_dim] for a cache of ",
                  describe(cache.sizes()), ", got ", describe(qkv.sizes()));
  a.tokens = qkv.size(1);
  a.heads = qkv.size(2) / a.head_dim - 2 * a.kv_heads;
  STD_TORCH_CHECK(rope.dim() == 2 && rope.size(0) >= a.capacity && rope.size(1) == a.head_dim,
                  "rope must be [capacity or more, head_dim], got ", describe(rope.sizes()));
  STD_TORCH_CHECK(look_back >= 0 && look_ahead >= 0,
                  "look_back and look_ahead must not be negative, got ", look_back, " and ",
                  look_ahead);
  STD_TORCH_CHECK(starts.scalar_type() == ScalarType::Long, "starts must be int64, got ",
                  describe(starts.scalar_type()));
  check_device("starts", starts, qkv);
  check_shape("starts", starts, {a.batch});

  Inputs inputs;
  a.starts = static_cast<const int64_t*>(inputs.dense(starts));
  // On a GPU the host cannot see the positions, so the kernels check them and give NaN.
  for (int64_t i = 0; i < a.batch && starts.is_cpu(); ++i) {
    STD_TORCH_CHECK(a.starts[i] >= 0 && a.starts[i] <= a.capacity - a.tokens, "starts must leave ",
                    a.tokens, " of the cache's ", a.capacity, " positions, got ", a.starts[i]);
  }
  a.q_norm = optional_rows(inputs, "q_norm", q_norm, qkv, {a.head_dim});
  a.k_norm = optional_rows(inputs, "k_norm", k_norm, qkv, {a.head_dim});
  Tensor y = allocate(qkv, {a.batch, a.tokens, a.heads * a.head_dim}, ScalarType::Float);
  a.qkv = static_cast<const float*>(inputs.dense(qkv));
  a.rope = static_cast<const float*>(inputs.dense(rope));
  a.cache = cache.mutable_data_ptr<float>();
  a.y = y.mutable_data_ptr<float>();
  a.norm_eps = static_cast<float>(norm_eps);
  a.scale = static_cast<float>(scale);
  a.look_back = look_back;
  a.look_ahead = look_ahead;
  device::attention(qkv, a);
  return y;
}

}  // namespace int8
