"""Opens a checkpoint with the reader for its file format."""

from pathlib import Path

from ..files import PathLike
from .dialects import with_int8_layers
from .entries import Checkpoint
from .safetensors_files import read_safetensors


def open_checkpoint(path: PathLike, legacy_convrot_groupsize: int | None = None) -> Checkpoint:
    """Reads the names, shapes and markers of a safetensors file or a Hugging Face folder.

    `legacy_convrot_groupsize` says how INT8 layers without a marker were rotated: 0 for not at all.
    """
    return with_int8_layers(read_safetensors(Path(path).expanduser()), legacy_convrot_groupsize)
