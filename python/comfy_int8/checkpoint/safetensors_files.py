"""Reads a safetensors file: the length of a JSON header, the header, and then the tensors' bytes.

The safetensors library maps the whole file at once, which a system may refuse for one that is larger
than its memory.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from ..files import unreadable
from .entries import Checkpoint, Entry
from .raw_files import MappedFile

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def has_safetensors_header(path: Path) -> bool:
    """It starts with the length of its JSON, whose upper half is zero."""
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def _header(source: MappedFile) -> dict[str, Any]:
    length = int.from_bytes(source.file.read(8), "little")
    if length > min(_MAX_HEADER_BYTES, source.size - 8):
        raise ValueError(f"its header would have {length:,} bytes")
    return dict(json.loads(source.file.read(length)))


def _entries(path: Path, source: MappedFile, header: dict[str, Any]) -> dict[str, Entry]:
    """The tensors must fill the rest of the file, without a gap or an overlap."""
    entries: dict[str, Entry] = {}
    base = position = source.file.tell()
    for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        code, shape, offsets = fields["dtype"], list(fields["shape"]), fields["data_offsets"]
        if code not in DTYPES:
            raise CheckpointError(path, f"its dtype {code!s:.20} is not supported", name)
        if len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"{name} has no valid shape")
        size = math.prod(shape) * DTYPES[code].itemsize
        too_large = math.prod(filter(None, shape)) >= 1 << 60
        if too_large or offsets != [position - base, position - base + size]:
            raise ValueError(f"the offsets of {name} do not fit its shape and its place")
        entries[name] = source.stored(position, DTYPES[code], shape)
        position += size
    if position != source.size:
        raise ValueError(f"it has {source.size:,} bytes, and its header says {position:,}")
    return dict(sorted(entries.items()))


def read_safetensors(path: Path) -> Checkpoint:
    if not has_safetensors_header(path):
        raise unreadable(path, "this is not a safetensors file")
    source = MappedFile(path)
    try:
        header = _header(source)
        metadata = dict(header.pop("__metadata__", None) or {})
        if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
            raise ValueError("its metadata is not all text")
        return Checkpoint(path, _entries(path, source, header), metadata, (path,))
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"the file is damaged, or its download was cut short ({error!s:.200})"
        raise CheckpointError(path, cause) from error
