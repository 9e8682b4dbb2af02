"""A gated MLP as two calls: the input is quantised once, and the gate takes no pass."""

from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...python.comfy_int8.quantized import Operands, QuantizedWeight
from ...python.comfy_int8.quantized.operands import kind_of
from .base import Patch, Trials, class_name, is_close, is_plain, probe
from .linear import operands

# The names of the gate, up and down layers, by the full name of the class.
_LAYERS = {
    "comfy.text_encoders.llama.MLP": ("gate_proj", "up_proj", "down_proj"),
    "comfy.text_encoders.t5.T5DenseGatedActDense": ("wi_0", "wi_1", "wo"),
    "comfy.ldm.lumina.model.FeedForward": ("w1", "w3", "w2"),
}
_AGREEMENT = 0.03  # the stock method runs on the same codes


class MlpPatch(Patch):
    @staticmethod
    def fits(module: nn.Module) -> bool:
        layers = _LAYERS.get(class_name(module))
        return layers is not None and {name for name, _ in module.named_children()} == set(layers)

    def __init__(self, module: nn.Module, trials: Trials) -> None:
        super().__init__(module, trials)
        self._layers = _LAYERS[class_name(module)]
        function = getattr(module, "activation", getattr(module, "act", F.silu))
        self._activation = "swiglu" if function is F.silu else "geglu_tanh"

    def _matrices(self, x: Tensor) -> list[QuantizedWeight]:
        """All three, or none if the layers cannot be fused."""
        if not is_plain(x) or x.dtype == torch.float16:  # for which models clamp the gate
            return []
        found = filter(None, (operands(getattr(self.module, name)) for name in self._layers))
        matrices = [w for w, bias in found if isinstance(w, QuantizedWeight) and bias is None]
        fit = len(matrices) == 3 and kind_of(matrices[0]) == kind_of(matrices[1])
        return matrices if fit else []

    def _fused(
        self, x: Tensor, gate: QuantizedWeight, up: QuantizedWeight, down: QuantizedWeight
    ) -> Tensor:
        return down.linear(Operands.of([gate, up]).linear(x), input_act=self._activation)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        matrices = self._matrices(args[0]) if len(args) == 1 and not kwargs else []

        def agrees() -> bool:
            x = probe(2, args[0].shape[-1], dtype=args[0].dtype)
            return is_close(self._fused(x, *matrices), self.stock(x), _AGREEMENT)

        kind = type(self.module), self._activation
        if not (matrices and self.is_trusted(kind, agrees)):
            return self.stock(*args, **kwargs)
        comfy.ops.run_every_op()
        return self._fused(args[0], *matrices)
