"""Norms and activations in one pass each, where PyTorch takes several or faults in fresh pages."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...python.comfy_int8.ops.checks import FLOAT_DTYPES
from .base import Patch, Trials, class_name, is_close, is_plain, probe

_LEAST_VALUES = 1 << 14  # below which the patch's own Python costs more than it saves
_AGREEMENT = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_modulate = torch.ops.int8._modulate.default


def _wide(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype in FLOAT_DTYPES else tensor.float()


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _modulate(
        x, "rms_norm", x.new_ones(x.shape[-1]) if weight is None else _wide(weight), eps
    )


# By the full name of the class.
_FORWARDS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "comfy.ops.RMSNorm": lambda m, x: _rms_norm(
        x, m.weight, torch.finfo(torch.float32).eps if m.eps is None else m.eps
    ),
    "comfy.ops.LayerNorm": lambda m, x: _modulate(
        x, "layer_norm", None, m.eps, _wide(m.weight), _wide(m.bias)
    ),
    "comfy.text_encoders.llama.RMSNorm": lambda m, x: _rms_norm(
        x, m.weight + 1 if m.add else m.weight, m.eps
    ),
    "comfy.text_encoders.t5.T5LayerNorm": lambda m, x: _rms_norm(x, m.weight, m.variance_epsilon),
    "comfy.ldm.flux.layers.SiLUActivation": lambda _, x: _modulate(x, "swiglu"),
    "torch.nn.modules.activation.GELU": lambda m, x: _modulate(
        x, "gelu_tanh" if m.approximate == "tanh" else "gelu"
    ),
}


class ElementwisePatch(Patch):
    @staticmethod
    def fits(module: nn.Module) -> bool:
        return (
            class_name(module) in _FORWARDS and len(getattr(module, "normalized_shape", (0,))) == 1
        )

    def __init__(self, module: nn.Module, trials: Trials) -> None:
        super().__init__(module, trials)
        self._forward = _FORWARDS[class_name(module)]

    def _serves(self, x: Tensor) -> bool:
        module = self.module
        if not is_plain(x) or x.dim() < 2 or x.numel() < _LEAST_VALUES:
            return False
        if getattr(module, "weight_function", None) or getattr(module, "bias_function", None):
            return False
        parameters = [t for t in module._parameters.values() if t is not None]
        if not all(type(t) is nn.Parameter and t.is_cpu for t in parameters):
            return False
        if torch.is_grad_enabled() and any(t.requires_grad for t in parameters):
            return False

        def agrees() -> bool:
            rows = probe(2, x.shape[-1], dtype=x.dtype) + 1
            return is_close(self._forward(module, rows), self.stock(rows), _AGREEMENT[x.dtype])

        return self.is_trusted((type(module), x.dtype, x.shape[-1]), agrees)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self._serves(args[0]):
            return self._forward(self.module, args[0])
        return self.stock(*args, **kwargs)
