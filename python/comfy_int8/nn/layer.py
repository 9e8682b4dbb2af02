"""What the quantised counterparts of `nn.Linear` and `nn.Embedding` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoint import Checkpoint, StoredTensor
from ..checkpoint.dialects import COMPANIONS, with_int8_layers
from ..errors import CheckpointError
from ..quantized import QuantizedWeight
from .weight_view import WeightView

_Self = TypeVar("_Self", bound="QuantizedLayer")
_BUFFERS = ("codes", "weight_scale", "group_scale", "codebook")


def without_casting(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `Module._apply` is given, but it may only move a tensor."""

    def move(tensor: Tensor) -> Tensor:
        result = fn(tensor)
        return result if result.dtype == tensor.dtype else tensor.to(result.device)

    return move


class QuantizedLayer(nn.Module):
    """Holds the tensors of a `QuantizedWeight` as buffers.

    Its state dict has ComfyUI's keys, with the codes as `weight` and the marker as `comfy_quant`. The
    attribute `weight` is a read-only float view, for parents that use it directly.
    """

    __jit_unused_properties__ = ["weight", "quantized", "convrot_groupsize"]  # noqa: RUF012 (TorchScript wants lists)
    __jit_ignored_attributes__ = ["layout"]  # noqa: RUF012

    codes: Tensor
    weight_scale: Tensor
    group_scale: Tensor | None
    codebook: Tensor | None

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.float_dtype = dtype or torch.get_default_dtype()
        self.set_weight(weight)

    def set_weight(self, weight: QuantizedWeight) -> None:
        tensors = weight.codes, weight.scale, weight.group_scale, weight.codebook
        for name, tensor in zip(_BUFFERS, tensors, strict=True):
            self.register_buffer(name, tensor)
        self.layout = layout = weight.layout
        self._scriptable_layout = layout.convrot_groupsize, layout.bits, layout.full_precision

    @property
    def convrot_groupsize(self) -> int:
        return self.layout.convrot_groupsize

    @property
    def quantized(self) -> QuantizedWeight:
        held: dict[str, Any] = self._buffers  # several times as fast as reading attributes
        return QuantizedWeight(self.layout, *[held[name] for name in _BUFFERS])

    @property
    def weight(self) -> Tensor:
        # A compiler drops the dequantising by itself if only the dtype or shape is read.
        return self.dequantize() if torch.compiler.is_compiling() else WeightView(self)

    def dequantize(self) -> Tensor:
        return self.quantized.dequantize(self.float_dtype)

    def apply_weight(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """As `F.linear`. TorchScript cannot use a `QuantizedWeight`, so it calls the operators."""
        rotation, bits, full_precision = self._scriptable_layout
        codes, scale = self.codes, self.weight_scale
        if full_precision:
            w = torch.ops.int8.dequantize(
                codes, scale, rotation, self.group_scale, self.codebook, bits=bits
            )
            return F.linear(x, w.to(self.float_dtype), bias)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a test on its own)
            if not x.is_meta and torch.is_autocast_enabled(x.device.type):
                dtype = torch.get_autocast_dtype(x.device.type)
                return self.quantized.linear(x, bias, out_dtype=dtype)
        if bits == 8:
            return torch.ops.int8.linear(x, codes, scale, bias, rotation)
        return torch.ops.int8.linear(
            x,
            codes,
            scale,
            bias,
            rotation,
            None,
            None,
            None,
            self.group_scale,
            self.codebook,
            bits=bits,
        )

    def extra_repr(self) -> str:
        return f"convrot_groupsize={self.convrot_groupsize}, bits={self.layout.bits}"

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        """Follows `.to()` and its kin to other devices, but casts only a bias."""

        def convert(tensor: Tensor) -> Tensor:
            is_weight = any(tensor is self._buffers[name] for name in _BUFFERS)
            return (without_casting(fn) if is_weight else fn)(tensor)

        self.float_dtype = fn(self.codes.new_empty(0, dtype=self.float_dtype)).dtype
        return super()._apply(convert, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        held = [destination.pop(prefix + name) for name in _BUFFERS if prefix + name in destination]
        names = (prefix + name for name in self.quantized.stored())
        destination.update(zip(names, held, strict=True))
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
        """The weight, its scales and its marker are read together, as from a file."""
        name = prefix + "weight"
        keys = [key for key in (name, *(prefix + own for own in COMPANIONS)) if key in state_dict]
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
        layer = given.require(name, *self.quantized.shape)
        if isinstance(layer, StoredTensor):
            raise CheckpointError(given.path, f"it is {layer.dtype}, and the layer is INT8", name)
        weight = layer.load()
        if not local_metadata.get("assign_to_params_buffers"):
            weight = weight.map(lambda tensor: tensor.to(self.codes.device, copy=True))
        self.set_weight(weight)
