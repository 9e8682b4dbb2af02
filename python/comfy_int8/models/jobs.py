"""Decoding from one file to another. Each decoder has a `job.py` that does it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint import Checkpoint, Progress
from ..files import check_destination
from .weights import Precision


@dataclass(frozen=True)
class DecodeJob:
    checkpoint: Checkpoint
    latent: Path
    output: Path
    device: str | None
    precision: Precision
    placing: str | None  # of a 3D object: "pose" or "upright"
    progress_bar: Callable[..., AbstractContextManager[Progress]]  # takes tqdm's keywords

    def outputs(self, count: int) -> list[Path]:
        """A file for each item of a batch. None may replace an input."""
        numbered = [self.output.with_stem(f"{self.output.stem}-{i}") for i in range(count)]
        names = numbered if count > 1 else [self.output]
        for name in names:
            check_destination(name, [*self.checkpoint.files, self.latent])
        return names
