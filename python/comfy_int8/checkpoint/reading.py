"""Opens a checkpoint with the reader for its file format."""

import re
from pathlib import Path

from ..errors import CheckpointError
from ..files import PathLike, unreadable
from . import mlc_cache, numpy_files, pickles
from .dialects import with_int8_layers
from .entries import Checkpoint
from .families import file_formats
from .safetensors_files import has_safetensors_header, read_safetensors
from .shards import find_checkpoints, read_with_shards

_USUAL_NAME = re.compile(r"(diffusion_pytorch_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


def _checkpoint_in(folder: Path) -> Path:
    for name in mlc_cache.INDEX_NAMES:
        if (folder / name).is_file():
            return folder / name
    others = [
        *(file for own in file_formats() for file in folder.glob(own.pattern)),
        *find_checkpoints(folder, "*pytorch_model*.bin"),
    ]
    found = (
        find_checkpoints(folder)
        if not others or any(folder.glob("*model*.safetensors*"))
        else others
    )
    usual = [file for file in found if _USUAL_NAME.match(file.name)]
    if len(usual or found) != 1:
        names = ", ".join(sorted(file.name for file in found))
        cause = f"name one of its checkpoints: {names}" if found else "it has no safetensors file"
        raise CheckpointError(folder, cause)
    return (usual or found)[0]


def _read_file(path: Path) -> Checkpoint:
    if not path.is_file():
        raise CheckpointError(path, "there is no such file")
    for own in file_formats():
        if checkpoint := own.read(path):
            return checkpoint
    suffix = path.suffix.lower()
    if has_safetensors_header(path):
        return read_safetensors(path)
    if suffix == ".json":
        return mlc_cache.read_mlc_cache(path)
    if suffix in numpy_files.SUFFIXES:
        return numpy_files.read_numpy(path)
    with path.open("rb") as file:
        is_archive = file.read(4) == b"PK\3\4"
    if is_archive:
        return pickles.read_pickle(path)
    if suffix in pickles.SUFFIXES:
        advice = [
            *(own.advice(path) for own in file_formats()),
            "for an MLC shard, give its folder",
        ]
        cause = "it is no archive of torch.save from PyTorch 1.6 or later"
        raise unreadable(path, cause + f". {'; '.join(advice)}" * (suffix == ".bin"))
    return read_safetensors(path)


def read_tensors(path: PathLike) -> Checkpoint:
    """A file's tensors as they are stored."""
    try:
        given = Path(path).expanduser()
        return read_with_shards(_checkpoint_in(given) if given.is_dir() else given, _read_file)
    except OSError as error:
        cause = f"it, or a file that it names, cannot be read ({error!s:.300})"
        raise CheckpointError(path, cause) from error


def open_checkpoint(path: PathLike, legacy_convrot_groupsize: int | None = None) -> Checkpoint:
    """Reads the names, shapes and markers of a file or a folder, in any format of docs/formats.md.

    `legacy_convrot_groupsize` says how INT8 layers without a marker were rotated: 0 for not at all.
    """
    return with_int8_layers(read_tensors(path), legacy_convrot_groupsize)
