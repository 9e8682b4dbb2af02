"""Weights that share their input, as `torch.ops.int8.multi_linear` takes them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .weight import QuantizedWeight

Weight = Tensor | QuantizedWeight  # [N, K]


def kind_of(weight: Weight) -> Hashable:
    """Weights of one kind can share one call."""
    if isinstance(weight, Tensor):
        return None
    return weight.layout.convrot_groupsize, weight.layout.scale_groupsize


class Operands(NamedTuple):
    """Each list has a tensor of every weight, or is empty. Float weights have only the first."""

    rotation: int
    weight: list[Tensor]
    scale: list[Tensor]

    @classmethod
    def of(cls, weights: Sequence[Weight]) -> "Operands":
        """The weights must be of one kind."""
        quantized = [w for w in weights if isinstance(w, QuantizedWeight)]
        return cls(
            quantized[0].layout.convrot_groupsize if quantized else 0,
            [w if isinstance(w, Tensor) else w.codes for w in weights],
            [w.scale for w in quantized],
        )

    def linear(self, x: Tensor, bias: Tensor | None = None, **fused: Any) -> Tensor:
        return torch.ops.int8.multi_linear.default(
            x, self.weight, self.scale, bias, self.rotation, **fused
        )
