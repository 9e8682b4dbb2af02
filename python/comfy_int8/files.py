"""Reading small JSON files, and writing any file all at once or not at all."""

import itertools
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .errors import CheckpointError

PathLike = str | os.PathLike[str]
MAX_TEXT_BYTES = 16 << 20


def unreadable(path: Path, cause: str) -> CheckpointError:
    """The error for a file that does not parse. A failed download is told by how the file starts."""
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the file itself; run `git lfs pull` or download the file"
    elif (
        start.removeprefix(b"\xef\xbb\xbf")
        .lstrip()
        .lower()
        .startswith((b"<!doctype", b"<html", b"<?xml"))
    ):
        cause = "this is a web page saved under the file's name; download the file itself"
    elif not start:
        cause = "the file is empty; its download may have failed"
    return CheckpointError(path, cause)


def read_small(path: Path) -> bytes:
    """An index, a manifest or a configuration."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise CheckpointError(path, f"cannot be read ({error.strerror})") from error
    if len(data) > MAX_TEXT_BYTES:
        raise CheckpointError(path, f"such a file may have at most {MAX_TEXT_BYTES >> 20} MB")
    return data


def read_json(path: Path) -> dict[str, Any]:
    data = read_small(path)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise CheckpointError(path, "does not hold a JSON object")
    return value


def check_destination(path: Path, inputs: Iterable[Path] = (), overwrite: bool = True) -> None:
    """Refuses, before any work is done, a path that cannot be written or that is one of `inputs`."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the name of a file")
    for other in inputs:
        if path.resolve() == other.resolve() or (
            path.exists() and other.exists() and path.samefile(other)
        ):
            raise ValueError(f"writing {path} would overwrite {other}; choose another name")
    if path.exists():
        if not overwrite:
            raise FileExistsError(f"{path} exists; give --overwrite to replace it")
        try:
            path.replace(path)  # changes nothing, but Windows refuses it for a file that is open
        except PermissionError as error:
            raise PermissionError(
                f"{path} is in use, so it cannot be replaced; unload or close it, or choose another name"
            ) from error
    path.parent.mkdir(parents=True, exist_ok=True)


def free_name(path: Path, word: str) -> Path:
    """The first of NAME-word-1, NAME-word-2 and so on that no file has."""
    names = (path.with_stem(f"{path.stem}-{word}-{i}") for i in itertools.count(1))
    return next(name for name in names if not name.exists())


def _replace_mapped(new: Path, path: Path) -> None:
    """Windows lets a mapped file be renamed, but neither replaced nor deleted until it is unloaded."""
    aside = path.replace(path.with_name(f".{uuid.uuid4().hex}.replaced"))
    try:
        new.replace(path)
    except OSError:
        aside.replace(path)
        raise


def put_in_place(new: Path, path: Path) -> None:
    """Renames a finished file. If that is refused, the file is kept where its owner will see it."""
    try:
        try:
            new.replace(path)
        except PermissionError:
            _replace_mapped(new, path)
    except OSError as error:
        kept = new.replace(free_name(path, "new"))
        raise OSError(
            f"{path} cannot be replaced ({error.strerror}); the result is {kept}"
        ) from error
    for old in path.parent.glob(f".{'[0-9a-f]' * 32}.replaced"):
        with suppress(OSError):
            old.unlink()


@contextmanager
def creating(new: Path, path: Path) -> Iterator[BinaryIO]:
    """Yields the file `new`, which is on disk by the end. Errors name `path`, which it is to become."""
    try:
        with new.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(new)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with creating(partial, path) as file:
            yield file
        put_in_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)
