"""Opens a checkpoint with the reader for its file format."""

from pathlib import Path

from ..errors import CheckpointError
from ..files import PathLike, unreadable
from . import cpu_amx, mlc_cache, numpy_files, pickles
from .dialects import with_int8_layers
from .entries import Checkpoint
from .safetensors_files import INDEX_SUFFIX, read_safetensors


def _index_in(folder: Path) -> Path | None:
    """An MLC index, or the only cpu-amx manifest, in a folder that has no safetensors file."""
    if any(folder.glob("*.safetensors")):
        return None
    indexes = [folder / name for name in mlc_cache.INDEX_NAMES if (folder / name).is_file()]
    manifests = list(folder.glob(f"*{cpu_amx.MANIFEST_SUFFIX}"))
    return next(iter(indexes or manifests * (len(manifests) == 1)), None)


def _read(path: Path) -> Checkpoint:
    path = (path.is_dir() and _index_in(path)) or path
    if path.is_dir() or path.name.endswith(INDEX_SUFFIX):
        return read_safetensors(path)
    if not path.is_file():
        raise CheckpointError(path, "there is no such file")
    suffix, manifest = path.suffix.lower(), cpu_amx.manifest_of(path)
    if suffix in (".bin", ".txt") and manifest.is_file():
        return cpu_amx.read_cpu_amx(manifest)
    if suffix == ".bin" and not pickles.is_archive(path):
        raise unreadable(
            path, f"it is no archive of torch.save, and has no {manifest.name} beside it"
        )
    if suffix == ".json":
        return mlc_cache.read_mlc_cache(path)
    if suffix in pickles.SUFFIXES:
        return pickles.read_pickle(path)
    return (
        numpy_files.read_numpy(path) if suffix in numpy_files.SUFFIXES else read_safetensors(path)
    )


def read_tensors(path: PathLike) -> Checkpoint:
    """A file's tensors as they are stored."""
    try:
        return _read(Path(path).expanduser())
    except OSError as error:
        raise CheckpointError(
            path, f"it, or a file that it names, cannot be read ({error!s:.300})"
        ) from error


def open_checkpoint(path: PathLike, legacy_convrot_groupsize: int | None = None) -> Checkpoint:
    """Reads the names, shapes and markers of a file or a folder, in any format of docs/formats.md.

    `legacy_convrot_groupsize` says how INT8 layers without a marker were rotated: 0 for not at all.
    """
    return with_int8_layers(read_tensors(path), legacy_convrot_groupsize)
