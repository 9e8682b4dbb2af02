"""Writes audio in the format that a file's name asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".mp3": "MP3", ".ogg": "OGG"}
Writer = Callable[[Tensor], None]


def check_audio_name(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} must end in {', '.join(FORMATS)}")


@contextmanager
def _wav_writer(file: BinaryIO, name: Path, sample_rate: int, channels: int) -> Iterator[Writer]:
    """Through PyAV, which turns the file into RF64 once it passes the 4 GiB that WAV can hold."""
    import av

    layout = "mono" if channels == 1 else "stereo"
    options = {"rf64": "auto", "fflags": "+bitexact", "flush_packets": "1"}
    try:
        # By its name, since PyAV mangles an exception from a file object's methods.
        with av.open(f"file:{file.name}", "w", "wav", container_options=options) as container:
            stream = container.add_stream("pcm_s16le", sample_rate, layout=layout)

            def write(samples: Tensor) -> None:
                pcm = (samples * 32768).round().clamp(-32768, 32767).short().reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(pcm.contiguous().numpy(), "s16", layout)
                frame.sample_rate = sample_rate
                container.mux(stream.encode(frame))

            yield write
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror, str(name)) from error


@contextmanager
def _compressed_writer(
    file: BinaryIO, name: Path, sample_rate: int, channels: int
) -> Iterator[Writer]:
    """Through libsndfile, since PyAV's wheels have no good Vorbis encoder."""
    import soundfile

    kind = FORMATS[name.suffix.lower()]
    try:
        with soundfile.SoundFile(
            file.fileno(), "w", sample_rate, channels, format=kind, closefd=False
        ) as sound:
            yield lambda samples: sound.write(samples.numpy())
    except soundfile.LibsndfileError as error:
        raise OSError(f"{name} cannot be written; the disk may be full ({error})") from error


@contextmanager
def audio_writer(file: BinaryIO, name: Path, sample_rate: int, channels: int) -> Iterator[Writer]:
    """Yields a function that appends [samples] or [samples, channels] to `file`."""
    writer = _wav_writer if name.suffix.lower() == ".wav" else _compressed_writer
    with writer(file, name, sample_rate, channels) as write_block:

        def write(samples: Tensor) -> None:
            for block in samples.split(sample_rate):  # Vorbis fails on long ones
                write_block(block)

        yield write
