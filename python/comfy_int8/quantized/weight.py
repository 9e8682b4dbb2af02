"""The one type of a quantised weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import FLOAT_DTYPES
from .layout import TensorWiseINT8Layout

# The positive half of each codebook that we write. Lloyd's algorithm found them, with our own choice of
# group scales as its inner step, on Gaussian rows of which a quarter had an offset.
_LEVELS = {
    3: (0.1128, 0.3499, 0.6236, 1.0),
    4: (0.0516, 0.157, 0.2679, 0.3861, 0.5122, 0.6486, 0.8005, 1.0),
}
# ComfyUI's name for each tensor.
_INT8_NAMES = {"codes": "weight", "scale": "weight_scale"}
LOW_BIT_NAMES = {
    "codes": "weight",
    "scale": "weight_s_channel",
    "group_scale": "weight_s_rel",
    "codebook": "weight_codebook",
}


def default_codebook(bits: int, device: torch.device) -> Tensor | None:
    half = _LEVELS.get(bits, ())
    levels = [*(-level for level in reversed(half)), *half]
    return torch.tensor(levels, dtype=torch.float32, device=device) if half else None


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An [N, K] weight, or a bank of experts of [E, N, K], as int8 codes and float32 scales.

    `scale` has no axes if it is the only one, and otherwise has the rows' own first. With fewer than
    8 bits, `codes` is their bit planes, and `group_scale` has the bytes of float8 values.
    """

    layout: TensorWiseINT8Layout
    codes: Tensor
    scale: Tensor
    group_scale: Tensor | None = None
    codebook: Tensor | None = None

    @classmethod
    def quantize(
        cls, w: Tensor, layout: TensorWiseINT8Layout, dither: bool = False
    ) -> "QuantizedWeight":
        """Takes a weight of any floating-point dtype.

        `dither` rounds at random, on the native CPU kernels. It is for a weight that was quantised
        before a small change, which rounding to the nearest code would undo.
        """
        if w.dtype not in FLOAT_DTYPES:
            w = w.bfloat16() if w.itemsize == 1 else w.float()
        rotation, run = layout.convrot_groupsize, layout.scale_groupsize
        if layout.bits < 8:
            codebook = default_codebook(layout.bits, w.device)
            codes, scale, group_scale = torch.ops.int8._quantize_low_bits(
                w, layout.bits, rotation, run, codebook, int(dither)
            )
            weight = cls(layout, codes, scale, group_scale, codebook)
        elif dither:
            weight = cls(layout, *torch.ops.int8._quantize_stochastic(w, rotation, run, False, 1))
        else:
            weight = cls(layout, *torch.ops.int8.quantize(w, rotation, scale_groupsize=run))
        if not w.is_meta and not weight.scale.isfinite().all():
            raise ValueError("it holds NaN or infinity")
        return weight

    @classmethod
    def zeros(
        cls, layout: TensorWiseINT8Layout, n: int, k: int, device: torch.device | str | None
    ) -> "QuantizedWeight":
        """With the tensors that `quantize` would give."""
        codes = torch.zeros(n, k * layout.bits // 8, dtype=torch.int8, device=device)
        shape = layout.scale_shape(n, k)
        if layout.bits == 8:
            return cls(layout, codes, codes.new_ones(shape, dtype=torch.float32))
        scales = codes.new_ones(n, dtype=torch.float32), codes.new_zeros(shape, dtype=torch.uint8)
        return cls(layout, codes, *scales, default_codebook(layout.bits, codes.device))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.layout.bits

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by the names of their fields."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def stored(self) -> dict[str, Tensor]:
        """The same, by their names in a layer of a checkpoint."""
        names = _INT8_NAMES if self.layout.bits == 8 else LOW_BIT_NAMES
        return {names[field]: tensor for field, tensor in self.tensors().items()}

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed)

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        def pick(tensor: Tensor) -> Tensor:
            return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)

        scale = pick(self.scale) if self.scale.dim() else self.scale
        group_scale = None if self.group_scale is None else pick(self.group_scale)
        return QuantizedWeight(self.layout, pick(self.codes), scale, group_scale, self.codebook)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scale = self.scale.flatten(0, -2) if self.scale.dim() > 2 else self.scale
        w = torch.ops.int8.dequantize(
            *(self.codes.flatten(0, -2), scale, self.layout.convrot_groupsize),
            *(self.group_scale, self.codebook),
            out_dtype=dtype if dtype in FLOAT_DTYPES else None,
            bits=self.layout.bits,
        )
        return w.view(self.shape).to(dtype)

    def embedding(self, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dequantised row of each index."""
        return self[ids.reshape(-1)].dequantize(dtype).view(*ids.shape, self.shape[1])

    def linear(self, x: Tensor, bias: Tensor | None = None, **fused: Any) -> Tensor:
        """Takes the fused options of `torch.ops.int8.linear`."""
        return torch.ops.int8.linear.default(
            *(x, self.codes, self.scale, bias, self.layout.convrot_groupsize),
            group_scale=self.group_scale,
            codebook=self.codebook,
            bits=self.layout.bits,
            **fused,
        )
