"""Reading small JSON files, and writing any file all at once or not at all."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .errors import CheckpointError

PathLike = str | os.PathLike[str]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(path, f"cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(path, f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise CheckpointError(path, "does not hold a JSON object")
    return value


def check_destination(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuses, before any work is done, a path that cannot be written or that is one of `inputs`."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the name of a file")
    for other in inputs:
        if path.resolve() == other.resolve() or (
            path.exists() and other.exists() and path.samefile(other)
        ):
            raise ValueError(f"writing {path} would overwrite {other}; choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
