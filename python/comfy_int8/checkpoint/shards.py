"""Joins the shards of a Hugging Face checkpoint, whether they are safetensors or pickles."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import CheckpointError
from ..files import read_json
from .entries import Checkpoint, Entry

Reader = Callable[[Path], Checkpoint]

_INDEX = re.compile(r"(.+)\.(safetensors|bin)\.index(\.\w+)?\.json")
_NUMBERED = re.compile(r"(.+-)[0-9]{5}(-of-([0-9]{5})\..+)")
_UNCOUNTED = re.compile(r"pytorch_model-[0-9]+\.bin")


def _shard_names(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(index, "it has no weight_map")
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CheckpointError(index, f"its shard {shard!r} is no file of this folder", name)
    return weight_map


def _siblings(path: Path) -> list[Path]:
    """Every shard that this file's name implies, itself included."""
    match = _NUMBERED.fullmatch(path.name)
    numbers = range(1, int(match[3]) + 1) if match else ()
    found = [path.with_name(f"{match[1]}{i:05}{match[2]}") for i in numbers if match]
    return found if path in found else [path]


def _joined(path: Path, shards: Iterable[Checkpoint], owners: dict[str, str]) -> Checkpoint:
    """`owners` says which shard has each tensor, as far as an index does."""
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    files = {path: None}
    for shard in shards:
        for name, entry in shard.entries.items():
            if name in entries and name not in owners:
                raise CheckpointError(shard.path, "another shard has this tensor too", name)
            if owners.get(name, shard.path.name) == shard.path.name:
                entries[name] = entry
        metadata.update(shard.metadata)
        files[shard.path] = None
    for name in owners.keys() - entries.keys():
        cause = "the index lists it, but it is missing"
        raise CheckpointError(path.with_name(owners[name]), cause, name)
    return Checkpoint(path, entries, metadata, tuple(files))


def read_with_shards(path: Path, read: Reader) -> Checkpoint:
    """Takes an index, any one shard, or a file that stands alone. `read` reads one file."""
    for index in sorted(path.parent.glob("*.index*.json")):
        match = _INDEX.fullmatch(index.name)
        if match and path.name.startswith(match[1]):
            owners = _shard_names(index)
            if index == path or path.name in owners.values():
                files = sorted(set(owners.values()))
                return _joined(index, (read(index.with_name(name)) for name in files), owners)
    if _UNCOUNTED.fullmatch(path.name):
        cause = "it is one shard of a model, and needs pytorch_model.bin.index.json beside it"
        raise CheckpointError(path, cause)
    shards = _siblings(path)
    if shards == [path]:
        return read(path)
    if missing := next((shard for shard in shards if not shard.is_file()), None):
        cause = f"it is one of {len(shards)} shards, and {missing.name} is missing"
        raise CheckpointError(path, cause)
    return _joined(path, map(read, shards), {})


def find_checkpoints(folder: Path, pattern: str = "*.safetensors") -> list[Path]:
    """One path for each checkpoint whose files match: its index, its first shard, or its only file."""
    indexes = sorted(folder.glob(f"{pattern}.index*.json"))
    listed = {shard for index in indexes for shard in _shard_names(index).values()}
    others = (file for file in sorted(folder.glob(pattern)) if file.name not in listed)
    return indexes + list({_siblings(file)[0]: file for file in others}.values())
