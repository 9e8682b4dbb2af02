"""How a model takes its tensors from a checkpoint, and the linear layer that holds them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from ..checkpoint import Checkpoint, Int8Layer, Recipe, StoredTensor, quantized
from ..errors import CheckpointError
from ..ops.checks import FLOAT_DTYPES

Precision = Literal["stored", "int8", "float"]


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def default_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.empty(1, device=device)
        probe.cpu()  # fails on a device that holds no values
        return probe.device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the device {device!r} cannot be used: {error}") from error


@dataclass(frozen=True)
class Matrix:
    """An [N, K] weight: float values alone, or codes with their scale and rotation."""

    values: Tensor
    scale: Tensor | None = None
    rotation: int = 0

    def rows(self, span: slice) -> "Matrix":
        scale = self.scale[span] if self.scale is not None and self.scale.dim() else self.scale
        return Matrix(self.values[span], scale, self.rotation)

    def kind(self) -> tuple[int, int]:
        """Matrices of one kind can share one quantisation of their input."""
        if self.scale is None:
            return 0, 0
        return self.rotation, self.scale.shape[1] if self.scale.dim() else 1


class Projection(nn.Module):
    """Linear layers with one input, whose outputs stand side by side. Each may be INT8 or float.

    `forward` takes the fused options of `torch.ops.int8.linear`. A bias or a residual needs matrices
    of one kind.
    """

    def __init__(self, matrices: Sequence[Matrix], bias: Tensor | None = None) -> None:
        super().__init__()
        self.bias = None if bias is None else frozen(bias)
        # For each call of the operator: the names of its weights and scales, and its rotation.
        self.calls: list[tuple[list[str], list[str], int]] = []
        for (rotation, _), run in groupby(enumerate(matrices), lambda item: item[1].kind()):
            weights, scales = [], []
            for i, matrix in run:
                weights.append(f"weight{i}")
                self.register_parameter(weights[-1], frozen(matrix.values))
                if matrix.scale is not None:
                    scales.append(f"scale{i}")
                    self.register_parameter(scales[-1], frozen(matrix.scale))
            self.calls.append((weights, scales, rotation))

    def operands(self) -> list[tuple[list[Tensor], list[Tensor], int]]:
        """The weights, scales and rotation of each call."""
        held: dict[str, Any] = self._parameters
        return [
            ([held[n] for n in weights], [held[n] for n in scales], rotation)
            for weights, scales, rotation in self.calls
        ]

    def get_extra_state(self) -> Tensor:
        """Codes mean nothing without their rotation."""
        return torch.tensor([rotation for *_, rotation in self.calls], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.calls = [(*call[:2], r) for call, r in zip(self.calls, state.tolist(), strict=True)]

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
        parts = [
            torch.ops.int8.multi_linear.default(x, weights, scales, self.bias, rotation, **fused)
            for weights, scales, rotation in self.operands()
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. Each is checked against the shape that the model expects."""

    checkpoint: Checkpoint
    dequantize: bool = False
    prefix: str = ""

    @classmethod
    def at_precision(cls, checkpoint: Checkpoint, precision: Precision) -> "Weights":
        if precision not in get_args(Precision):
            raise ValueError(f"precision must be 'stored', 'int8' or 'float', got {precision!r}")
        if precision == "int8":
            checkpoint = quantized(checkpoint, Recipe())
        return cls(checkpoint, precision == "float")

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.entries

    def numbered(self, name: str) -> Iterator["Weights"]:
        """`name.0`, `name.1` and so on, up to the highest number in the file."""
        pattern = re.compile(re.escape(self.prefix + name) + r"\.([0-9]{1,9})\.")
        numbers = [int(match[1]) for match in map(pattern.match, self.checkpoint.entries) if match]
        return (self / f"{name}.{i}" for i in range(max(numbers, default=0) + 1))

    def shape(self, name: str, *shape: int | None) -> tuple[int, ...]:
        """The sizes of a tensor, for a model that takes its own from them."""
        found = self.checkpoint.require(self.prefix + name, *shape).shape
        if 0 in found:
            raise CheckpointError(self.checkpoint.path, "it is empty", self.prefix + name)
        return found

    def vector(self, name: str, size: int) -> Tensor:
        """Float32 values, which the file may hold with any number of axes of size 1 in front."""
        entry = self.checkpoint.entries.get(self.prefix + name)
        shape = [*[1] * len(entry.shape), size][1:] if entry else [size]
        return self.float32(name, *(shape or [size] * (size > 1))).reshape(size)

    def stored(self, name: str, *shape: int | None, briefly: bool = False) -> Tensor:
        """A float tensor as the file maps it, if the operators take its dtype.

        `briefly` is for a tensor that is only copied from.
        """
        entry = self.checkpoint.require(self.prefix + name, *shape)
        if isinstance(entry, StoredTensor) and entry.dtype in FLOAT_DTYPES:
            return entry.peek() if briefly else entry.load()
        return entry.load_as(torch.float32)

    def float32(self, name: str, *shape: int | None) -> Tensor:
        return self.stored(name, *shape).float()

    def matrix(self, layer: str, n: int | None, k: int) -> Matrix:
        entry = self.checkpoint.require(f"{self.prefix}{layer}.weight", n, k)
        if isinstance(entry, Int8Layer) and not (self.dequantize or entry.layout.full_precision):
            return Matrix(*entry.load(), entry.layout.convrot_groupsize)
        return Matrix(self.stored(f"{layer}.weight", n, k))

    def linear(self, layer: str, n: int, k: int, bias: bool = False) -> Projection:
        return Projection(
            [self.matrix(layer, n, k)], self.float32(f"{layer}.bias", n) if bias else None
        )

    def linears(self, k: int, bias: bool = False, /, **outputs: int) -> Projection:
        biases = [self.float32(f"{layer}.bias", n) for layer, n in outputs.items() if bias]
        matrices = [self.matrix(layer, n, k) for layer, n in outputs.items()]
        return Projection(matrices, torch.cat(biases) if bias else None)
