"""The INT8 counterpart of `nn.Linear`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoint import Checkpoint, StoredTensor
from ..checkpoint.dialects import with_int8_layers
from ..errors import CheckpointError
from ..quantized import QuantizedWeight, TensorWiseINT8Layout
from .weight_view import WeightView


def without_casting(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `Module._apply` is given, but it may only move a tensor."""

    def move(tensor: Tensor) -> Tensor:
        result = fn(tensor)
        return result if result.dtype == tensor.dtype else tensor.to(result.device)

    return move


class Int8Linear(nn.Module):
    """A linear layer whose weight is int8 `codes` and float32 `weight_scale`.

    Its state dict has ComfyUI's keys: `weight` (the codes), `weight_scale`, `comfy_quant` and
    `bias`. The attribute `weight` is a read-only float view, for parents that use it directly.
    """

    __jit_unused_properties__ = ["weight", "quantized"]  # noqa: RUF012 (TorchScript wants lists)
    __jit_ignored_attributes__ = ["layout"]  # noqa: RUF012

    codes: Tensor
    weight_scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        convrot_groupsize: int = 0,
    ) -> None:
        """A layer of zeros, for `load_state_dict` to fill."""
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.float_dtype = dtype or torch.get_default_dtype()
        layout = TensorWiseINT8Layout(convrot_groupsize)
        self.set_weight(QuantizedWeight.zeros(layout, out_features, in_features, device))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.bias = nn.Parameter(zeros) if bias else None

    @classmethod
    def from_weight(cls, like: nn.Linear, weight: QuantizedWeight) -> "Int8Linear":
        """A layer with this weight, that shares the bias of `like` and takes its dtype and mode."""
        layer = cls(like.in_features, like.out_features, False, "meta", like.weight.dtype)
        layer.set_weight(weight)
        layer.bias = like.bias
        return layer.train(like.training)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, layout: TensorWiseINT8Layout | None = None
    ) -> "Int8Linear":
        """Quantises a layer. The default rotation is 256, else 64, else none."""
        if layout is None:
            sizes = (size for size in (256, 64) if linear.in_features % size == 0)
            layout = TensorWiseINT8Layout(next(sizes, 0))
        return cls.from_weight(linear, QuantizedWeight.quantize(linear.weight.detach(), layout))

    def set_weight(self, weight: QuantizedWeight) -> None:
        self.register_buffer("codes", weight.codes)
        self.register_buffer("weight_scale", weight.scale)
        self.layout = layout = weight.layout
        self._scriptable_layout = layout.convrot_groupsize, layout.full_precision

    @property
    def quantized(self) -> QuantizedWeight:
        return QuantizedWeight(self.layout, self.codes, self.weight_scale)

    @property
    def weight(self) -> Tensor:
        # A compiler drops the dequantising by itself if only the dtype or shape is read.
        return self.dequantize() if torch.compiler.is_compiling() else WeightView(self)

    def dequantize(self) -> Tensor:
        return self.quantized.dequantize(self.float_dtype)

    def apply_weight(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rotation, full_precision = self._scriptable_layout
        if full_precision:
            w = torch.ops.int8.dequantize(self.codes, self.weight_scale, rotation)
            return F.linear(x, w.to(self.float_dtype), bias)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a test on its own)
            if not x.is_meta and torch.is_autocast_enabled(x.device.type):
                dtype = torch.get_autocast_dtype(x.device.type)
                return self.quantized.linear(x, bias, out_dtype=dtype)
        return torch.ops.int8.linear(x, self.codes, self.weight_scale, bias, rotation)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_weight(x, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, convrot_groupsize={self.layout.convrot_groupsize}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Int8Linear":
        """Follows `.to()` and its kin to other devices, but casts only the bias."""

        def convert(tensor: Tensor) -> Tensor:
            is_weight = tensor is self.codes or tensor is self.weight_scale
            return (without_casting(fn) if is_weight else fn)(tensor)

        self.float_dtype = fn(self.codes.new_empty(0, dtype=self.float_dtype)).dtype
        return super()._apply(convert, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination.pop(prefix + "codes")
        destination[prefix + "comfy_quant"] = self.layout.to_marker()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The weight, its scale and its marker are read together, as from a file."""
        name = prefix + "weight"
        keys = [key for key in (name, name + "_scale", prefix + "comfy_quant") if key in state_dict]
        given = Checkpoint(
            Path("state dict"), {k: StoredTensor.of(state_dict.pop(k)) for k in keys}
        )
        if name not in keys:
            missing_keys.append(name)
        else:
            try:
                self._take(with_int8_layers(given), name, local_metadata)
            except CheckpointError as error:
                error_msgs.append(str(error))
        state_dict.update({prefix + key: value for key, value in self.named_buffers()})
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _take(self, given: Checkpoint, name: str, local_metadata: dict[str, Any]) -> None:
        layer = given.require(name, self.out_features, self.in_features)
        if isinstance(layer, StoredTensor):
            raise CheckpointError(given.path, f"it is {layer.dtype}, and the layer is INT8", name)
        weight = layer.load()
        if not local_metadata.get("assign_to_params_buffers"):
            weight = weight.map(lambda tensor: tensor.to(self.codes.device, copy=True))
        self.set_weight(weight)
