"""Opens a checkpoint with the reader for its file format."""

from pathlib import Path

from ..errors import CheckpointError
from ..files import PathLike, unreadable
from . import cpu_amx, mlc_cache, numpy_files, pickles
from .dialects import with_int8_layers
from .entries import Checkpoint
from .safetensors_files import INDEX_SUFFIX, has_safetensors_header, read_safetensors


def _read_folder(folder: Path) -> Checkpoint:
    for name in mlc_cache.INDEX_NAMES:
        if (folder / name).is_file():
            return mlc_cache.read_mlc_cache(folder / name)
    others = [*folder.glob(f"*{cpu_amx.MANIFEST_SUFFIX}"), *folder.glob("pytorch_model.bin")]
    if not others or any(folder.glob("*model*.safetensors*")):
        return read_safetensors(folder)
    if len(others) > 1:
        names = ", ".join(sorted(file.name for file in others))
        raise CheckpointError(folder, f"name one of its checkpoints: {names}")
    return _read(others[0])


def _read(path: Path) -> Checkpoint:
    if path.is_dir():
        return _read_folder(path)
    if not path.is_file():
        raise CheckpointError(path, "there is no such file")
    suffix, manifest = path.suffix.lower(), cpu_amx.manifest_of(path)
    if suffix in (".bin", ".txt") and manifest.is_file():
        return cpu_amx.read_cpu_amx(manifest)
    if path.name.endswith(INDEX_SUFFIX) or has_safetensors_header(path):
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
        blob = (
            f". A cpu-amx blob needs {manifest.name} beside it; for an MLC shard, give its folder"
        )
        cause = "it is no archive of torch.save from PyTorch 1.6 or later"
        raise unreadable(path, cause + blob * (suffix == ".bin"))
    return read_safetensors(path)


def read_tensors(path: PathLike) -> Checkpoint:
    """A file's tensors as they are stored."""
    try:
        return _read(Path(path).expanduser())
    except OSError as error:
        cause = f"it, or a file that it names, cannot be read ({error!s:.300})"
        raise CheckpointError(path, cause) from error


def open_checkpoint(path: PathLike, legacy_convrot_groupsize: int | None = None) -> Checkpoint:
    """Reads the names, shapes and markers of a file or a folder, in any format of docs/formats.md.

    `legacy_convrot_groupsize` says how INT8 layers without a marker were rotated: 0 for not at all.
    """
    return with_int8_layers(read_tensors(path), legacy_convrot_groupsize)
