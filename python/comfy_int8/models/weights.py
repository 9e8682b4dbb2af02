"""How a model takes its tensors from a checkpoint."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from ..checkpoint import Checkpoint, Recipe, StoredTensor, StoredWeight, quantized
from ..errors import CheckpointError
from ..ops.checks import FLOAT_DTYPES
from ..quantized import Weight
from .projection import Projection
from .table import Table

Precision = Literal["stored", "int8", "float"]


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

    def matrix(self, layer: str, n: int | None, k: int) -> Weight:
        entry = self.checkpoint.require(f"{self.prefix}{layer}.weight", n, k)
        if isinstance(entry, StoredWeight) and not (self.dequantize or entry.layout.full_precision):
            return entry.load()
        return self.stored(f"{layer}.weight", n, k)

    def table(self, layer: str, rows: int | None, width: int) -> Table:
        return Table(self.matrix(layer, rows, width))

    def linear(self, layer: str, n: int, k: int, bias: bool = False) -> Projection:
        return Projection(
            [self.matrix(layer, n, k)], self.float32(f"{layer}.bias", n) if bias else None
        )

    def linears(self, k: int, bias: bool = False, /, **outputs: int) -> Projection:
        biases = [self.float32(f"{layer}.bias", n) for layer, n in outputs.items() if bias]
        matrices = [self.matrix(layer, n, k) for layer, n in outputs.items()]
        return Projection(matrices, torch.cat(biases) if bias else None)
