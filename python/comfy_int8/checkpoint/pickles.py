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
from .entries import Checkpoint, StoredTensor
from .safetensors_files import DTYPES

SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
_MAX_DEPTH = 4
_WRAPPERS = ("state_dict", "model_state_dict", "model")  # where training scripts keep the weights
_KINDS = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64"}
_KINDS |= {"Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_DTYPES = {f"torch.{kind}Storage": DTYPES[code] for kind, code in _KINDS.items()}
_DTYPES |= {str(dtype): dtype for dtype in DTYPES.values()}


class _Inert(dict[Any, Any]):
    """Stands in for a class or a function. It keeps the call's arguments, and any items and fields."""

    name = ""
    arguments: tuple[Any, ...] = ()
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, _: Any) -> None:
        """For a list's items."""

    append = add = extend


# Python's implementation, because the one in C allocates as much as an index in the file says.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _DTYPES.get(f"{module}.{name}") or type("Inert", (_Inert,), {"name": name})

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
    info = archive.getinfo(f"{archive.namelist()[0].partition('/')[0]}/{name}")
    if info.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it has been compressed")
    if info.CRC == 0:  # torch.save can leave the checksums out
        info.CRC = None  # type: ignore[assignment]
    with archive.open(info) as data:
        return data.read(min(info.file_size, Path(archive.filename or "").stat().st_size))


def _unwrapped(node: Any) -> Any:
    """A parameter's or a subclass's own tensor."""
    if isinstance(node, _Inert) and node.name.startswith("_rebuild_parameter"):
        return node.arguments[0]
    if isinstance(node, _Inert) and node.name == "_rebuild_from_type_v2":
        return node.arguments[0](*node.arguments[2])
    return node


def _tensor_calls(root: Any) -> dict[str, _Inert]:
    """The tensors among nested dicts and objects' fields, with their keys joined by dots."""
    if isinstance(root, dict):
        root = next(
            (root[key] for key in _WRAPPERS if isinstance(root.get(key), dict) and root[key]), root
        )
    found, level, seen = {}, [("", root)], set()
    for _ in range(_MAX_DEPTH + 1):
        nodes, level = level, []
        for name, node in ((name, _unwrapped(node)) for name, node in nodes):
            if isinstance(node, _Inert) and node.name in (
                "_rebuild_tensor_v2",
                "_rebuild_tensor_v3",
            ):
                found[name[1:]] = node
            elif isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                level += [
                    (f"{name}.{key}", value) for key, value in node.items() if isinstance(key, str)
                ]
    return found


def _tensor(path: Path, name: str, call: _Inert, storage: Callable[[str], Tensor]) -> StoredTensor:
    (_, kind, key, *_), offset, shape, strides, _, _, *rest = call.arguments
    dtype = rest.pop(0) if call.name.endswith("v3") else kind
    if not isinstance(dtype, torch.dtype) or any(rest):
        raise CheckpointError(path, "its dtype or form is not supported", name)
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
    """Everything but dense tensors is left out. A lone tensor has the empty name."""
    with _reading(path):
        archive = zipfile.ZipFile(path)

        @lru_cache(1)
        def storage(key: str) -> Tensor:
            data = bytearray(_member(archive, f"data/{key}"))
            return (
                torch.frombuffer(data, dtype=torch.uint8)
                if data
                else torch.empty(0, dtype=torch.uint8)
            )

        root = _Unpickler(io.BytesIO(_member(archive, "data.pkl"))).load()
        if isinstance(root, _Inert) and "_modules" in root:
            raise CheckpointError(
                path, "it holds a whole pickled module; save its state_dict() instead"
            )
        tensors = {
            name: _tensor(path, name, call, storage) for name, call in _tensor_calls(root).items()
        }
    return Checkpoint(path, tensors, {}, (path,))
