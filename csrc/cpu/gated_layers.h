// A whole stack of the package's GatedLayer in one call.
//
// Each product sweeps the interpreter out of the CPU's caches, so a call from Python costs tens of
// microseconds, and a frame of Breeze makes a thousand. GatedLayer.forward is the definition.
#pragma once

#include "csrc/operators.h"

namespace int8 {

inline constexpr const char* kGatedLayersSchema =
    "_gated_layers(Tensor x, Tensor(a!)[] caches, Tensor starts, Tensor rope, Tensor[] weights, "
    "Tensor[] scales, int[] rotations, Tensor[] norms, Tensor[] head_norms, Tensor[] gains, "
    "float eps, float scale, int look_back, int look_ahead) -> Tensor";

// For each layer: a cache; the weights q, k, v, out, gate, up and down; their scales (or none); the
// rotations of its four products; two norms; the query and key norms (or none); and the gains of
// its two branches (or none).
Tensor gated_layers(Tensor x, const std::vector<Tensor>& caches, const Tensor& starts,
                    const Tensor& rope, const std::vector<Tensor>& weights,
                    const std::vector<Tensor>& scales, const std::vector<int64_t>& rotations,
                    const std::vector<Tensor>& norms, const std::vector<Tensor>& head_norms,
                    const std::vector<Tensor>& gains, double eps, double scale, int64_t look_back,
                    int64_t look_ahead);

}  // namespace int8
