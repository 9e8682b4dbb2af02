"""The linear layer of the package's own models."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ..quantized import Operands, Weight
from ..quantized.operands import kind_of


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Projection(nn.Module):
    """Linear layers with one input, whose outputs stand side by side. Each may be quantised or float.

    `forward` takes the fused options of `torch.ops.int8.linear`. A bias or a residual needs weights
    of one kind.
    """

    def __init__(self, weights: Sequence[Weight], bias: Tensor | None = None) -> None:
        super().__init__()
        self.bias = None if bias is None else frozen(bias)
        # For each call of the operator: its rotation, its bits, and the names of its other operands.
        self.rotations: list[int] = []
        self._calls: list[tuple[int, list[list[str]]]] = []
        first = 0
        for _, run in groupby(weights, kind_of):
            rotation, bits, *lists = operands = Operands.of(list(run))
            fields = zip(Operands._fields[2:], lists, strict=True)
            self.rotations.append(rotation)
            self._calls.append((bits, [self._hold(field, first, own) for field, own in fields]))
            first += len(operands.weight)

    def _hold(self, field: str, first: int, tensors: Sequence[Tensor]) -> list[str]:
        names = [f"{field}{first + i}" for i in range(len(tensors))]
        for name, tensor in zip(names, tensors, strict=True):
            self.register_parameter(name, frozen(tensor))
        return names

    def operands(self) -> list[Operands]:
        held: dict[str, Any] = self._parameters
        return [
            Operands(rotation, bits, *[[held[name] for name in own] for own in names])
            for rotation, (bits, names) in zip(self.rotations, self._calls, strict=True)
        ]

    def get_extra_state(self) -> Tensor:
        """Codes mean nothing without their rotation."""
        return torch.tensor(self.rotations, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.rotations = state.tolist()

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        for name, held in self.named_parameters():
            given = state_dict.get(prefix + name, held)
            if given.is_floating_point() != held.is_floating_point():
                raise RuntimeError(
                    f"{prefix}{name} is {given.dtype}, and the model's is {held.dtype}"
                )
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)

    def forward(self, x: Tensor, **fused: Any) -> Tensor:
        parts = [operands.linear(x, self.bias, **fused) for operands in self.operands()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
