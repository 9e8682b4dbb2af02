"""Writes audio in the format that a file's name asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".mp3": "MP3", ".ogg": "OGG"}


def check_audio_name(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} must end in {', '.join(FORMATS)}")


@contextmanager
def audio_writer(
    file: BinaryIO, name: Path, sample_rate: int, channels: int
) -> Iterator[Callable[[Tensor], None]]:
    """Yields a function that appends [samples] or [samples, channels] to `file`."""
    import soundfile

    kind = FORMATS[name.suffix.lower()]
    try:
        with soundfile.SoundFile(
            file.fileno(), "w", sample_rate, channels, format=kind, closefd=False
        ) as sound:

            def write(samples: Tensor) -> None:
                for block in samples.split(sample_rate):  # Vorbis fails on long ones
                    sound.write(block.numpy())

            yield write
    except soundfile.LibsndfileError as error:
        raise OSError(f"{name} cannot be written; the disk may be full ({error})") from error
