"""ComfyUI's linear layers on our kernel."""

from dataclasses import fields
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...python.comfy_int8.kitchen.low_bits import low_bit_weight
from ...python.comfy_int8.nn.int8_copy import Int8Copy
from ...python.comfy_int8.ops.checks import FLOAT_DTYPES
from ...python.comfy_int8.quantized import QuantizedWeight, TensorWiseINT8Layout, Weight
from ...python.comfy_int8.quantized.layout import LOW_BIT_FORMATS, TENSORWISE
from .base import INT8_AGREEMENT, Patch, Trials, class_name, is_close, is_plain, is_untouched, probe

_QUANTIZED_FORMATS = (TENSORWISE, *LOW_BIT_FORMATS.values())
_COPIED_FORMATS = (None, "float8_e4m3fn", "float8_e5m2")
_KNOWN_TENSORS = {"weight", "bias", "input_scale"}
_KNOWN_SETTINGS = {
    "scale",
    "orig_dtype",
    "orig_shape",
    "is_weight",
    "convrot",
    "convrot_groupsize",
    "transposed",
    "s_channel",
    "codebook",
    "group_size",
}


def is_linear(module: nn.Module) -> bool:
    return class_name(module) == "comfy.ops.Linear"


def quant_format(module: nn.Module) -> str | None:
    return getattr(module, "quant_format", None)


def is_int8(module: nn.Module) -> bool:
    """With 8 bits or fewer."""
    return quant_format(module) in _QUANTIZED_FORMATS


def _own_weight(weight: Any) -> QuantizedWeight | None:
    """One of comfy-kitchen's tensors as ours. None for a variant that we do not serve."""
    params = weight._params
    if not hasattr(params, "s_channel"):
        layout = TensorWiseINT8Layout(params.convrot_groupsize if params.convrot else 0)
        return QuantizedWeight(layout, weight._qdata, params.scale)
    try:
        return low_bit_weight({**vars(params), "qdata": weight._qdata, "s_rel": params.scale})
    except RuntimeError:
        return None


def is_readable(module: Any) -> bool:
    """Whether we know all that the weight of this linear layer or embedding means."""
    weight = module.weight
    if weight is None or weight.dim() != 2 or getattr(module, "_full_precision_mm_config", False):
        return False
    tensors = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if quant_format(module) is None:  # other packs' quantised weights are subclasses of Tensor
        known = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
    else:
        params = weight._params
        known = (
            quant_format(module) in (*_QUANTIZED_FORMATS, *_COPIED_FORMATS)
            and not getattr(params, "transposed", False)
            and all(
                f.name in _KNOWN_SETTINGS or getattr(params, f.name) is f.default
                for f in fields(params)
            )
        )
    return known and tensors <= _KNOWN_TENSORS


class Int8Weight:
    """A module's weight of the moment as INT8: its own codes if it has them, or else a copy."""

    def __init__(self, patcher: Any, name: str, layout: TensorWiseINT8Layout) -> None:
        self.module: Any = patcher.model.get_submodule(name)
        # ComfyUI's records of the weights that it has changed, which all clones share.
        self._key, self._hooked, self._backup = (
            f"{name}.weight",
            patcher.hook_backup,
            patcher.backup,
        )
        self._copy = Int8Copy(layout)

    def current(self) -> QuantizedWeight | None:
        """None if ComfyUI streams the weight, or may change it in a way that a copy would miss."""
        module = self.module
        weight, functions = module.weight, module.weight_function
        stored = getattr(weight, "_qdata", weight)
        if not stored.is_cpu or "_v" in vars(module):
            return None
        if stored.dtype == torch.int8 and not functions:
            own = _own_weight(weight)
            # Without a rotation, outliers spoil INT8 activations. So where ComfyUI would keep those
            # in float, as in text encoders, the layer gets a rotated copy.
            if (
                own is None
                or own.layout.convrot_groupsize
                or not getattr(module, "_full_precision_mm", True)
            ):
                return own
        if not all(getattr(function, "is_lowvram_patch", False) for function in functions):
            return None
        if self._key in self._hooked or getattr(
            self._backup.get(self._key), "inplace_update", False
        ):
            return None
        try:
            return self._copy.of(stored, self._as_floats, functions)
        except ValueError:  # NaN or infinity, which the stock layer passes on in its own way
            return None

    def _as_floats(self) -> Tensor:
        weight, functions = self.module.weight, self.module.weight_function
        if functions:  # an offloaded layer's LoRAs, which change their argument
            weight = weight.to(torch.float32, copy=True)
        weight = weight.dequantize() if hasattr(weight, "_qdata") else weight.detach()
        for function in functions:
            weight = function(weight)
        return weight

    def bias(self) -> Tensor | None:
        bias = self.module.bias
        if bias is None or (bias.dtype in FLOAT_DTYPES and not self.module.bias_function):
            return bias
        bias = bias.to(torch.float32, copy=True)
        for function in self.module.bias_function:
            bias = function(bias)
        return bias


class LinearPatch(Patch):
    def __init__(self, module: nn.Module, weight: Int8Weight, trials: Trials) -> None:
        super().__init__(module, trials)
        self.weight = weight
        self._kind = (type(module), quant_format(module), module.bias is None)

    def matrix(self) -> QuantizedWeight | None:
        """The weight, if our kernel may stand in for the layer now."""
        matrix = self.weight.current()
        if matrix is None:
            return None

        def agrees() -> bool:
            casts = self.module.comfy_cast_weights or quant_format(self.module)
            x = probe(
                2,
                matrix.shape[1],
                dtype=torch.float32 if casts else self.module.weight.dtype,
            )
            return is_close(matrix.linear(x, self.weight.bias()), self.stock(x), INT8_AGREEMENT)

        return matrix if self.is_trusted(self._kind, agrees) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        matrix = self.matrix() if len(args) == 1 and not kwargs and is_plain(args[0]) else None
        if matrix is None:
            return self.stock(*args, **kwargs)
        comfy.ops.run_every_op()
        return matrix.linear(args[0], self.weight.bias())


def operands(module: Any) -> tuple[Weight, Tensor | None] | None:
    """The weight and bias with which a fused call may go around a linear layer, if it may."""
    if not (is_linear(module) and is_untouched(module)):
        return None
    if isinstance(module.forward, LinearPatch):
        matrix = module.forward.matrix()
        return None if matrix is None else (matrix, module.forward.weight.bias())
    is_float = (
        is_readable(module) and not quant_format(module) and module.weight.dtype in FLOAT_DTYPES
    )
    if is_float and module.weight.is_cpu and not (module.weight_function or module.bias_function):
        return module.weight, module.bias
    return None
