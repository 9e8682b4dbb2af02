"""Writes speech as it comes, so that memory does not grow with the recording."""

import itertools
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from ..files import replacing
from ..models.breeze.narration import Chunk
from ..speech.subtitles import Cue
from .audio_files import audio_writer


def write_raw(chunks: Iterable[Chunk]) -> list[Cue]:
    """Signed 16-bit samples, to standard output."""
    cues = []
    for chunk in chunks:
        sys.stdout.buffer.write((chunk.waveform * 32767).round().short().numpy().tobytes())
        sys.stdout.buffer.flush()
        cues += [chunk.cue] if chunk.cue else []
    return cues


def _keep_unfinished(partial: Path, output: Path, last: Cue) -> None:
    names = (output.with_stem(f"{output.stem}-unfinished-{i}") for i in itertools.count(1))
    kept = shutil.copyfile(partial, next(name for name in names if not name.exists()))
    print(f"The speech up to {last.text[-40:]!r} is in {kept}", file=sys.stderr)


def write_file(chunks: Iterable[Chunk], output: Path, sample_rate: int) -> list[Cue]:
    """`output` is replaced only by a whole recording. After a failure, what was made is kept beside it."""
    cues: list[Cue] = []
    with replacing(output) as file:
        try:
            with audio_writer(file, output, sample_rate, 1) as write:
                for chunk in chunks:
                    write(chunk.waveform)
                    cues += [chunk.cue] if chunk.cue else []
        except (ValueError, RuntimeError, KeyboardInterrupt):
            if cues:
                _keep_unfinished(Path(file.name), output, cues[-1])
            raise
    return cues
