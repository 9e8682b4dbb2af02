"""Writes speech as it comes, so that memory does not grow with the recording."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..files import creating, free_name, put_in_place
from ..models.breeze.narration import Chunk
from ..speech.audio_files import audio_writer
from ..speech.subtitles import Cue


def write_raw(chunks: Iterable[Chunk]) -> list[Cue]:
    """Signed 16-bit samples, to standard output."""
    cues = []
    for chunk in chunks:
        sys.stdout.buffer.write((chunk.waveform * 32767).round().short().numpy().tobytes())
        sys.stdout.buffer.flush()
        cues += [chunk.cue] if chunk.cue else []
    return cues


def write_file(chunks: Iterable[Chunk], output: Path, sample_rate: int) -> list[Cue]:
    """`output` is replaced only by a whole recording.

    Until then the recording has a visible name beside it, so that keeping it after a failure needs
    neither room on the disk nor a process that is still alive.
    """
    cues: list[Cue] = []
    unfinished, started = free_name(output, "unfinished"), False
    try:
        with (
            creating(unfinished, output) as file,
            audio_writer(file, output, sample_rate, 1) as write,
        ):
            for chunk in chunks:
                started = True
                write(chunk.waveform)
                cues += [chunk.cue] if chunk.cue else []
    except FileExistsError:  # another run took the name, and the file is that run's
        raise
    except BaseException:
        if started:
            extent = f"up to {cues[-1].text[-40:]!r}" if cues else "so far"
            with suppress(OSError):  # the terminal may be gone
                print(f"The speech {extent} is in {unfinished}", file=sys.stderr)
        else:
            unfinished.unlink(missing_ok=True)
        raise
    put_in_place(unfinished, output)
    return cues
