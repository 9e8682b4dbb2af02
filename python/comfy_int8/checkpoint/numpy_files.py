"""Reads NumPy's .npy and .npz files. Arrays of objects, which are pickles, are left out."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ..files import unreadable
from .entries import Checkpoint, StoredTensor

SUFFIXES = (".npy", ".npz")
_MAX_HEADER_BYTES = 1 << 14
_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    KeyError,
    SyntaxError,
    TokenError,
    RuntimeError,
    OSError,
)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise unreadable(path, f"it is no whole NumPy file ({error})") from error


def _array(path: Path, opener: Callable[[], IO[bytes]], size: int) -> StoredTensor | None:
    npy = np.lib.format
    with opener() as whole, io.BytesIO(whole.read(_MAX_HEADER_BYTES)) as file:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
        if dtype.kind not in "biuf":
            return None
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != size - file.tell():
            raise ValueError(f"its size does not fit an array of {list(shape)}")
    native = dtype.newbyteorder("=")

    def load() -> Tensor:
        with _reading(path), opener() as file:
            # Only reading to its end verifies the checksum of an archive's member.
            return torch.from_numpy(np.load(io.BytesIO(file.read(size))).astype(native, copy=False))

    return StoredTensor(torch.from_numpy(np.empty(0, native)).dtype, shape, load)


def read_numpy(path: Path) -> Checkpoint:
    """The array of an .npy file has the empty name."""
    with _reading(path):
        if path.suffix.lower() == ".npy":
            arrays = {"": _array(path, lambda: path.open("rb"), path.stat().st_size)}
        else:
            archive = zipfile.ZipFile(path)
            arrays = {
                item.filename.removesuffix(".npy"): _array(
                    path, partial(archive.open, item), item.file_size
                )
                for item in archive.infolist()
            }
    return Checkpoint(path, {name: array for name, array in arrays.items() if array}, {}, (path,))
