// A whole stack of the package's GatedLayer in one call.
//
// Each product sweeps the interpreter out of the CPU's caches, so a call from Python costs tens of
// microseconds, and a frame of Breeze makes a thousand. GatedLayer.forward is the definition.
#pragma once

#include "csrc/operators.h"

namespace int8 {

inline constexpr const char* kGatedLayersSchema =
    "_gated_layers(Tensor x, Tensor(a!)[] caches, Tensor starts, Tensor rope, Tensor[] operands, "
    "int[] products, Tensor[] norms, Tensor[] head_norms, Tensor[] gains, "
    "float eps, float scale, int look_back, int look_ahead) -> Tensor";

// For each layer: a cache; four products (q, k and v; out; gate and up; down); two norms; the query
// and key norms (or none); and the gains of its two branches (or none). A product is six numbers:
// its rotation, its bits, and the lengths of multi_linear's four lists, which follow one another
// in `operands`.
Tensor gated_layers(Tensor x, const std::vector<Tensor>& caches, const Tensor& starts,
                    const Tensor& rope, const std::vector<Tensor>& operands,
                    const std::vector<int64_t>& products, const std::vector<Tensor>& norms,
                    const std::vector<Tensor>& head_norms, const std::vector<Tensor>& gains,
                    double eps, double scale, int64_t look_back, int64_t look_ahead);

}  // namespace int8
