"""What a checkpoint holds, whatever file it came from. Nothing is read until `load` is called."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..quantized import QuantizedWeight, TensorWiseINT8Layout

EXTRAS_KEY = "comfy_int8_extras"  # in the metadata: the first parts of their names, one to a line


@dataclass(frozen=True)
class StoredTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    load: Callable[[], Tensor]
    # From a map of its own, whose pages leave memory with the tensor.
    load_briefly: Callable[[], Tensor] | None = None
    full_precision: bool = False  # its file asks for a float product with it

    @classmethod
    def of(cls, tensor: Tensor) -> "StoredTensor":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.detach)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def peek(self) -> Tensor:
        """For a caller that only copies from it."""
        return (self.load_briefly or self.load)()

    def load_as(self, dtype: torch.dtype) -> Tensor:
        return self.load().to(dtype)

    def copied(self) -> "StoredTensor":
        return replace(self, load=lambda: self.peek().clone(), load_briefly=self.peek)


@dataclass(frozen=True)
class StoredWeight:
    """A quantised weight. `outline` is the same on the meta device."""

    outline: QuantizedWeight
    load: Callable[[], QuantizedWeight]
    converted: bool = False  # its file holds it as floats, or in a dialect that we do not write
    guarded: bool = False  # it is stored in the form that other loaders refuse: see guard.py

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "StoredWeight":
        return cls(weight.map(lambda tensor: tensor.to("meta")), lambda: weight)

    @property
    def layout(self) -> TensorWiseINT8Layout:
        return self.outline.layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outline.shape

    @property
    def nbytes(self) -> int:
        return self.outline.nbytes

    def load_as(self, dtype: torch.dtype) -> Tensor:
        return self.load().dequantize(dtype)

    def copied(self) -> "StoredWeight":
        return replace(self, load=lambda: self.load().map(torch.clone))


Entry = StoredTensor | StoredWeight


def stored_scale(tensors: Mapping[str, StoredTensor], prefix: str) -> StoredTensor:
    """A quantised layer's scale, under either of its names."""
    stored = tensors.get(prefix + "weight_scale") or tensors.get(prefix + "scale_weight")
    if stored is None or not stored.dtype.is_floating_point:
        raise ValueError(f"it has no floating-point {prefix}weight_scale")
    return stored


def finite_scale(stored: Entry, path: Path, layer: str, kind: str = "scale") -> Tensor:
    scale = stored.load_as(torch.float32)
    if not scale.isfinite().all():
        raise CheckpointError(path, f"its {kind} holds NaN or infinity", layer)
    return scale


@dataclass(frozen=True)
class Checkpoint:
    """Entries by tensor name. A quantised layer stands under the name of its weight."""

    path: Path
    entries: Mapping[str, Entry]
    metadata: Mapping[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()  # all that it is read from

    def copied(self) -> "Checkpoint":
        """The same, but what it loads owns its memory, so the file may then change or go."""
        return replace(self, entries={name: e.copied() for name, e in self.entries.items()})

    def is_extra(self, name: str) -> bool:
        """Whether a training script saved it beside the weights, as it does its optimiser's state."""
        return name.partition(".")[0] in self.metadata.get(EXTRAS_KEY, "").splitlines()

    def int8_layers(self) -> dict[str, StoredWeight]:
        return {
            name: entry for name, entry in self.entries.items() if isinstance(entry, StoredWeight)
        }

    def require(self, name: str, *shape: int | None) -> Entry:
        """The weight of this name and shape, where None stands for any size."""
        entry = self.entries.get(name)
        if entry is None:
            raise CheckpointError(self.path, "this tensor is missing", name)
        if len(shape) != len(entry.shape) or any(
            wanted not in (None, size) for wanted, size in zip(shape, entry.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            cause = f"its shape is {list(entry.shape)}, and the model needs [{wanted}]"
            raise CheckpointError(self.path, cause, name)
        if isinstance(entry, StoredTensor) and not entry.dtype.is_floating_point:
            raise CheckpointError(self.path, f"it is {entry.dtype}, not floating point", name)
        return entry
