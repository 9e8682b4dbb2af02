"""Weights that share their input, as `torch.ops.int8.multi_linear` takes them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layout import TensorWiseINT8Layout
from .weight import QuantizedWeight

Weight = Tensor | QuantizedWeight  # [N, K]


def kind_of(weight: Weight) -> Hashable:
    """Weights of one kind can share one call."""
    if isinstance(weight, Tensor):
        return None
    layout = weight.layout
    return layout.convrot_groupsize, layout.scale_groupsize, layout.bits, weight.codebook is None


class Operands(NamedTuple):
    """Each list has a tensor of every weight, or is empty. Float weights have only the first."""

    rotation: int
    bits: int
    weight: list[Tensor]
    scale: list[Tensor]
    group_scale: list[Tensor]
    codebook: list[Tensor]

    @classmethod
    def of(cls, weights: Sequence[Weight]) -> "Operands":
        """The weights must be of one kind."""
        quantized = [w for w in weights if isinstance(w, QuantizedWeight)]
        layout = quantized[0].layout if quantized else TensorWiseINT8Layout()
        return cls(
            layout.convrot_groupsize,
            layout.bits,
            [w if isinstance(w, Tensor) else w.codes for w in weights],
            [w.scale for w in quantized],
            [w.group_scale for w in quantized if w.group_scale is not None],
            [w.codebook for w in quantized if w.codebook is not None],
        )

    def linear(self, x: Tensor, bias: Tensor | None = None, **fused: Any) -> Tensor:
        if self.bits < 8:  # each argument costs time, so INT8 goes without these
            fused.update(group_scales=self.group_scale, codebooks=self.codebook, bits=self.bits)
        return torch.ops.int8.multi_linear.default(
            x, self.weight, self.scale, bias, self.rotation, **fused
        )
