"""Tensors in files of bare bytes, which a header, an index or a manifest describes."""

import math
import mmap
import os
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..files import unreadable
from .entries import StoredTensor

# A system may refuse a writable map that is larger than its memory, and each map holds a file
# descriptor. So a file is mapped neither whole nor by the tensor, but in spans of this size.
_SPAN_BYTES = 1 << 30
_COPIED_BYTES = 1 << 16  # a tensor this small is not worth keeping a map for


def check_size(path: Path, expected: int, index: Path) -> None:
    if not path.is_file():
        raise CheckpointError(path, f"this file is missing, and {index.name} needs it")
    size = path.stat().st_size
    if size != expected:
        cut = "; its download may have been cut short" if size < expected else ""
        raise unreadable(path, f"it has {size:,} bytes, and {index.name} says {expected:,}{cut}")


class MappedFile:
    """An open file. Its maps are copy-on-write, and each lasts as long as a tensor uses it."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        weakref.finalize(self, self.file.close)
        self.size = os.fstat(self.file.fileno()).st_size
        self._maps = weakref.WeakValueDictionary[tuple[int, int], mmap.mmap]()

    def stored(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> StoredTensor:
        load = partial(self.tensor, offset, dtype, shape)
        return StoredTensor(dtype, tuple(shape), partial(load, shared=True), load)

    def tensor(
        self, offset: int, dtype: torch.dtype, shape: Sequence[int], shared: bool = False
    ) -> Tensor:
        """Unless it is `shared`, the map is the tensor's own, and its pages leave memory with it."""
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(0, dtype=dtype, device="cpu").view(shape)
        copied = size <= _COPIED_BYTES or offset % dtype.itemsize != 0
        start, end = offset - offset % mmap.ALLOCATIONGRANULARITY, offset + size
        span = offset - offset % _SPAN_BYTES
        if shared and not copied and end <= span + _SPAN_BYTES:
            start, end = span, min(span + _SPAN_BYTES, self.size)
        pages = self._maps.get((start, end))
        if pages is None:
            pages = self._maps[start, end] = mmap.mmap(
                self.file.fileno(), end - start, access=mmap.ACCESS_COPY, offset=start
            )
        data = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=offset - start)
        return (data.clone() if copied else data).view(dtype).view(shape)


def map_tensor(path: Path, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """For a file that is opened only when a tensor of it is used."""
    return MappedFile(path).tensor(offset, dtype, shape)
