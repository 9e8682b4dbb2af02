// The driver of every linear layer: it prepares the tokens once, then runs each weight's kernel.
#include "cuda/launches.h"

namespace int8::cuda {

void linear(const Context& context, const Linear& problem) {
  if (problem.m == 0) return;
  const int64_t k = problem.weights[0].k;
  const auto family_of = [&](const Weight& weight) {
    return choose_family(context.card, context.allowed, problem.m, weight);
  };
  Prologue prologue = problem.prologue;
  Product product = {{nullptr, 0, nullptr, problem.m}, {}, 0, problem.epilogue};
  if (family_of(problem.weights[0]) != Family::kFloat) {
    prologue = with_near_rotation(context, prologue, problem.m, k);
    if (family_of(problem.weights[0]) == Family::kDecode) return decode(context, prologue, problem);
    product.codes = quantize_tokens(context, prologue, problem.m, k);
  } else if (prologue.activation != Activation::kNone || prologue.rotation != 0 ||
             prologue.x.dtype != DType::kFloat32) {
    prologue = materialize(context, prologue, problem.m, k);
  }
  for (const Weight& weight : problem.weights) {
    if (weight.n == 0) continue;
    product.weight = weight;
    switch (family_of(weight)) {
      case Family::kFloat: gemm_float(context, prologue.x, product); break;
      case Family::kWgmma: gemm_wgmma(context, product); break;
      case Family::kMma: gemm_mma(context, product); break;
      default: gemm_direct(context, product);
    }
    product.column += weight.n;
  }
}

}  // namespace int8::cuda
