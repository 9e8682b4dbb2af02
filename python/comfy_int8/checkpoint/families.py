"""What a model tells the shared code about its own files. Each model registers itself."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path

from .entries import Checkpoint


@dataclass(frozen=True)
class FileFormat:
    """A file format that only one model has."""

    pattern: str  # finds one of its files in a folder
    read: Callable[[Path], Checkpoint | None]  # gives None for a file of another format
    advice: Callable[[Path], str]  # for a `.bin` file that nothing could read


@dataclass(frozen=True)
class Family:
    signature: str  # the name of a tensor that only this model has
    # Whether a layer is quantised by default, given its name and what any other model would get.
    quantizes: Callable[[str, bool], bool]
    always_float: tuple[str, ...] = ()  # how the names of such tensors start
    is_read_right: bool = False  # by all its other loaders, so that its files need no guard
    # Sees every checkpoint before it is converted, and gives back those of other models as they are.
    prepare: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
    file_format: FileFormat | None = None


FAMILIES: list[Family] = []


def family_of(names: Container[str]) -> Family | None:
    return next((family for family in FAMILIES if family.signature in names), None)


def file_formats() -> list[FileFormat]:
    return [family.file_format for family in FAMILIES if family.file_format]


def prepared(checkpoint: Checkpoint) -> Checkpoint:
    """The tensors that converting this checkpoint starts from."""
    for family in FAMILIES:
        checkpoint = family.prepare(checkpoint)
    return checkpoint
