"""Fetches Breeze-TTS-2 from Hugging Face, and resumes a download that was cut short."""

import hashlib
import io
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...checkpoint.safetensors_files import read_safetensors
from ...errors import CheckpointError
from .files import COMPANIONS, REPOSITORY

logger = logging.getLogger("comfy_int8")

# The published weights, fastest first.
WEIGHTS = tuple(
    f"Breeze-TTS-2-{kind}.safetensors"
    for kind in ("int8-convrot", "int8-hybrid", "int8-text-encoder", "bf16")
)
FOLDER = REPOSITORY.replace("/", "_")  # where other Breeze node packs keep it too
LICENCE = (
    "Breeze-TTS-2's weights, and the speech made with them, are under the BreezeBlue Research and "
    "Non-Commercial License. Commercial use needs written permission from RESONIA, INC., and "
    "cloning a voice needs its owner's consent."
)


class _Appender(io.FileIO):
    """Reports the file's size after each write."""

    def __init__(self, path: Path, report: Callable[[int], None]) -> None:
        super().__init__(path, "a")
        self.report = report

    def write(self, data: Any) -> int:
        written = super().write(data)
        self.report(self.tell())
        return written


def _is_present(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_whole(path: Path, suffix: str, size: int | None, etag: str) -> bool:
    """The hub's tag for a large file is its SHA-256. A file with no such tag must at least parse."""
    if size is not None and path.stat().st_size != size:
        return False
    if re.fullmatch("[0-9a-f]{64}", etag):
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest() == etag
    try:
        json.loads(path.read_bytes()) if suffix == ".json" else read_safetensors(path)
    except ValueError:
        return False
    return True


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    """The hub's library has changed its HTTP client between releases, and lets that one's errors out."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(
            ("http", "requests", "urllib3", "huggingface_hub")
        ):
            raise
        raise ConnectionError(
            f"{name} could not be downloaded ({error!s:.300}). Try again, and it goes on where it stopped"
        ) from error


def download(
    folder: Path, weights: str = WEIGHTS[0], progress: Callable[[int, int], None] | None = None
) -> Path:
    """Fetches the files that `folder` lacks, and returns the weights' path. Progress is in bytes."""
    # The library's own hf_hub_download starts again from zero after an interruption.
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers

    if weights not in WEIGHTS:
        raise ValueError(f"the weights must be one of {', '.join(WEIGHTS)}, got {weights!r}")
    missing = [name for name in (*COMPANIONS, weights) if not _is_present(folder / name)]
    if missing:
        logger.warning("%s", LICENCE)
    urls = {name: hf_hub_url(REPOSITORY, name) for name in missing}
    with _fetching(REPOSITORY):
        facts = {name: get_hf_file_metadata(url) for name, url in urls.items()}
    done, total = 0, sum(fact.size or 0 for fact in facts.values())

    def report(size: int) -> None:
        if progress:
            progress(done + size, max(total, done + size))

    for name, fact in facts.items():
        target, size, etag = folder / name, fact.size or None, fact.etag or ""
        target.parent.mkdir(parents=True, exist_ok=True)
        # The tag in the name keeps the start of an older version from being continued.
        partial = target.with_name(f".{target.name}.{re.sub(r'[^0-9a-f]', '', etag)[:16]}.partial")
        if size is None:  # nothing then says whether it has more to come
            partial.unlink(missing_ok=True)
        with _Appender(partial, report) as file, _fetching(name):
            if size is None or file.tell() < size:
                http_get(
                    urls[name],
                    file,
                    resume_size=file.tell(),
                    headers=build_hf_headers(),
                    expected_size=size,
                )
        if not _is_whole(partial, target.suffix, size, etag):
            partial.unlink()
            raise CheckpointError(target, "the download is damaged, and was discarded; try again")
        done += partial.replace(target).stat().st_size
    return folder / weights
