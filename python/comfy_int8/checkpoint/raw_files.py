"""Tensors in files of bare bytes, which an index or a manifest describes."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import CheckpointError
from ..files import unreadable


def check_size(path: Path, expected: int, index: Path) -> None:
    if not path.is_file():
        raise CheckpointError(path, f"this file is missing, and {index.name} needs it")
    size = path.stat().st_size
    if size != expected:
        cut = "; its download may have been cut short" if size < expected else ""
        raise unreadable(path, f"it has {size:,} bytes, and {index.name} says {expected:,}{cut}")


def map_tensor(path: Path, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """From a map of its own, whose pages leave memory with the tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(0, dtype=dtype).view(shape)
    data = torch.from_numpy(np.memmap(path, np.uint8, "c", offset, (size,)))
    return (data.clone() if offset % dtype.itemsize else data).view(dtype).view(shape)
