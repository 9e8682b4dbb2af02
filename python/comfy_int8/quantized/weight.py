"""The one type of a quantised weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import FLOAT_DTYPES
from .layout import TensorWiseINT8Layout


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An [N, K] weight, or a bank of experts of [E, N, K], as codes and float32 scales.

    `scale` has no axes if it is the only one, and otherwise has the rows' own first.
    """

    layout: TensorWiseINT8Layout
    codes: Tensor
    scale: Tensor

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
        codes, scale = (
            torch.ops.int8._quantize_stochastic(w, rotation, run, False, 1)
            if dither
            else torch.ops.int8.quantize(w, rotation, scale_groupsize=run)
        )
        if not scale.is_meta and not scale.isfinite().all():
            raise ValueError("it holds NaN or infinity")
        return cls(layout, codes, scale)

    @classmethod
    def zeros(
        cls, layout: TensorWiseINT8Layout, n: int, k: int, device: torch.device | str | None
    ) -> "QuantizedWeight":
        codes = torch.zeros(n, k, dtype=torch.int8, device=device)
        return cls(layout, codes, codes.new_ones(layout.scale_shape(n, k), dtype=torch.float32))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by the names of their fields."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed)

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        scale = self.scale[rows] if self.scale.dim() else self.scale
        return replace(self, codes=self.codes[rows], scale=scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scale = self.scale.flatten(0, -2) if self.scale.dim() > 2 else self.scale
        w = torch.ops.int8.dequantize(
            self.codes.flatten(0, -2), scale, self.layout.convrot_groupsize
        )
        return w.view(self.shape).to(dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None, **fused: Any) -> Tensor:
        """Takes the fused options of `torch.ops.int8.linear`."""
        return torch.ops.int8.linear.default(
            x, self.codes, self.scale, bias, self.layout.convrot_groupsize, **fused
        )
