"""Reads a safetensors file, or the shards of a Hugging Face folder, as memory maps."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from ..files import read_json, unreadable
from .entries import Checkpoint, Entry, StoredTensor

INDEX_SUFFIX = ".safetensors.index.json"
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


def _why_unreadable(path: Path, error: Exception) -> str:
    if has_safetensors_header(path):
        return f"the file is damaged, or its download was cut short ({error})"
    return f"this is not a safetensors file ({error})"


def _map_alone(path: Path, name: str) -> torch.Tensor:
    return safe_open(path, framework="pt").get_tensor(name)


def _read_file(path: Path) -> Checkpoint:
    if not path.is_file():
        raise CheckpointError(path, "there is no such file")
    try:
        file = safe_open(path, framework="pt")
    except SafetensorError as error:
        raise unreadable(path, _why_unreadable(path, error)) from error
    entries = {}
    for name in file.keys():  # noqa: SIM118 (not a mapping)
        view = file.get_slice(name)
        if view.get_dtype() not in DTYPES:
            raise CheckpointError(path, f"its dtype {view.get_dtype()} is not supported", name)
        load = partial(file.get_tensor, name)
        entries[name] = StoredTensor(
            DTYPES[view.get_dtype()], tuple(view.get_shape()), load, partial(_map_alone, path, name)
        )
    return Checkpoint(path, entries, file.metadata() or {}, (path,))


def _shard_names(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(index, "it has no weight_map")
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CheckpointError(index, f"its shard {shard!r} is no file of this folder", name)
    return weight_map


def _read_shards(index: Path) -> Checkpoint:
    weight_map = _shard_names(index)
    shards = {name: _read_file(index.parent / name) for name in sorted(set(weight_map.values()))}
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for shard in shards.values():
        entries.update(shard.entries)
        metadata.update(shard.metadata)
    for name, file in weight_map.items():
        if name not in shards[file].entries:
            raise CheckpointError(shards[file].path, "the index lists it, but it is missing", name)
        entries[name] = shards[file].entries[name]
    return Checkpoint(index, entries, metadata, (index, *(s.path for s in shards.values())))


def find_checkpoints(folder: Path) -> list[Path]:
    """The indexes in a folder, and the files that are no shard of one."""
    indexes = sorted(folder.glob(f"*{INDEX_SUFFIX}"))
    shards = {shard for index in indexes for shard in _shard_names(index).values()}
    return indexes + [
        file for file in sorted(folder.glob("*.safetensors")) if file.name not in shards
    ]


def read_safetensors(path: Path) -> Checkpoint:
    """Takes a file, an index, any one of its shards, or a folder that leaves no doubt."""
    if path.is_dir():
        found = find_checkpoints(path)
        usual = [
            file
            for file in found
            if file.name.partition(".safetensors")[0] in ("model", "diffusion_pytorch_model")
        ]
        if len(usual or found) != 1:
            names = ", ".join(file.name for file in found)
            cause = (
                f"name one of its checkpoints: {names}" if found else "it has no safetensors file"
            )
            raise CheckpointError(path, cause)
        path = (usual or found)[0]
    if path.name.endswith(INDEX_SUFFIX):
        return _read_shards(path)
    for index in path.parent.glob(f"*{INDEX_SUFFIX}"):
        stem = index.name.removesuffix(INDEX_SUFFIX)
        if path.name.startswith(stem) and path.name in _shard_names(index).values():
            return _read_shards(index)
    return _read_file(path)
