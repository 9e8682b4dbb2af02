"""Reads the archives of `torch.save`, and never runs code from them.

PyTorch's own safe loader refuses a file with any foreign object in it, and what it allows depends on
the rest of the process. Here every name in the pickle stands for something inert, and the tensors
are built afterwards, from checked numbers.
"""

import io
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from .entries import EXTRAS_KEY, Checkpoint, StoredTensor
from .pickled_objects import Inert, tensor_calls
from .safetensors_files import DTYPES

SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
_KINDS = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64"}
_KINDS |= {"Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_DTYPES = {f"torch.{kind}Storage": DTYPES[code] for kind, code in _KINDS.items()}
_DTYPES |= {str(dtype): dtype for dtype in DTYPES.values()}


# Python's implementation, because the one in C allocates as much as an index in the file says.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _DTYPES.get(f"{module}.{name}") or type("Inert", (Inert,), {"name": name})

    def persistent_load(self, pid: Any) -> Any:
        return pid


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # damage surfaces as almost any exception
        cause = f"it is damaged, was cut short, or is no archive of torch.save ({error!r:.150})"
        raise CheckpointError(path, cause) from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    info = archive.getinfo(f"{archive.filelist[0].filename.partition('/')[0]}/{name}")
    if info.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it has been compressed")
    if info.CRC == 0:  # torch.save can leave the checksums out
        info.CRC = None  # type: ignore[assignment]
    with archive.open(info) as data:
        return data.read(min(info.file_size, Path(archive.filename or "").stat().st_size))


def _unreadable_form(path: Path, name: str) -> StoredTensor:
    """It is refused only when it is used, since a latent's reader has no need of it."""

    def load() -> Tensor:
        raise CheckpointError(path, "its dtype or form is not supported", name)

    return StoredTensor(torch.uint8, (), load)


def _tensor(path: Path, name: str, call: Inert, storage: Callable[[str], Tensor]) -> StoredTensor:
    if call.name not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):  # sparse or quantised, say
        return _unreadable_form(path, name)
    (_, kind, key, *_), offset, shape, strides, _, _, *rest = call.arguments
    dtype = rest.pop(0) if call.name.endswith("v3") else kind
    if not isinstance(dtype, torch.dtype) or any(rest):
        return _unreadable_form(path, name)
    if not all(
        type(number) is int and 0 <= number < 2**63 for number in (offset, *shape, *strides)
    ):
        raise CheckpointError(path, "its sizes are damaged", name)

    def load() -> Tensor:
        with _reading(path):
            data = storage(key)
            if math.prod(shape) * dtype.itemsize > max(len(data), 1 << 24):
                raise CheckpointError(path, "the file does not hold its values one by one", name)
            return (data.view(dtype) if len(data) else data.to(dtype)).as_strided(
                shape, strides, offset
            )

    return StoredTensor(dtype, tuple(shape), load)


def read_pickle(path: Path) -> Checkpoint:
    """Every tensor is kept, and nothing else. A lone tensor has the empty name."""
    with _reading(path):
        archive = zipfile.ZipFile(path)

        @lru_cache(1)
        def storage(key: str) -> Tensor:
            data = bytearray(_member(archive, f"data/{key}"))
            return (
                torch.frombuffer(data, dtype=torch.uint8)
                if data
                else torch.empty(0, dtype=torch.uint8, device="cpu")
            )

        calls, extras = tensor_calls(
            path, _Unpickler(io.BytesIO(_member(archive, "data.pkl"))).load()
        )
        tensors = {name: _tensor(path, name, call, storage) for name, call in calls.items()}
    return Checkpoint(path, tensors, {EXTRAS_KEY: "\n".join(extras)} if extras else {}, (path,))
