"""Reads the files of `torch.save`, and never runs code from them."""

import re
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..files import unreadable
from .entries import Checkpoint, StoredTensor

SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
_MAX_DEPTH = 4
_allowing = threading.Lock()  # PyTorch keeps one list of allowed classes for the whole process


class _Inert:
    """Stands in for any class or function that a pickle names. It only keeps an object's fields."""

    fields: Any = None

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _check_archive(path: Path) -> None:
    """PyTorch verifies no checksum of a file that it maps."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise zipfile.BadZipFile("Unsupported compression")
            with archive.open(member) as data:
                while member.CRC and data.read(1 << 20):  # torch.save can leave them zero
                    pass


def _load(path: Path) -> Any:
    _check_archive(path)
    with _allowing:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
            return torch.load(path, "cpu", weights_only=True, mmap=True)


def _dense_tensors(root: Any) -> dict[str, Tensor]:
    """The tensors among nested dicts and objects' fields, with their keys joined by dots."""
    found, level, seen = {}, [("", root)], set()
    for _ in range(_MAX_DEPTH + 1):
        nodes, level = level, []
        for name, node in nodes:
            node = node.fields if isinstance(node, _Inert) else node
            if isinstance(node, Tensor) and node.layout == torch.strided and node.is_cpu:
                found[name[1:]] = node
            elif isinstance(node, Mapping) and id(node) not in seen:
                seen.add(id(node))
                level += [
                    (f"{name}.{key}", value) for key, value in node.items() if isinstance(key, str)
                ]
    return found


def read_pickle(path: Path) -> Checkpoint:
    """Everything but tensors is left out. A lone tensor has the empty name."""
    if not is_archive(path):
        raise unreadable(path, "it is no archive of torch.save from PyTorch 1.6 or later")
    try:
        tensors = _dense_tensors(_load(path))
    except Exception as error:  # damage surfaces as almost any exception
        # PyTorch's advice, to load the file unsafely, is left out.
        detail = re.search(
            r"(Bad CRC|Unsupported|Trying to load|PytorchStreamReader).*", str(error)
        )
        cause = "it is damaged, was cut short, or holds more than torch.save's tensors"
        raise unreadable(
            path, f"{cause} ({detail[0][:120] if detail else type(error).__name__})"
        ) from error
    for name, tensor in tensors.items():
        if tensor.is_quantized or tensor.nbytes > max(tensor.untyped_storage().nbytes(), 1 << 20):
            raise CheckpointError(path, "the file does not hold its values one by one", name)
    if all(name.startswith("state_dict.") for name in tensors):
        tensors = {name.removeprefix("state_dict."): tensor for name, tensor in tensors.items()}
    return Checkpoint(path, {name: StoredTensor.of(t) for name, t in tensors.items()}, {}, (path,))
