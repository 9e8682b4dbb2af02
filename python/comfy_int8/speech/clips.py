"""Reference clips as users bring them: any common file, rate and number of channels."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

MAX_SECONDS = 60
_MIN_SECONDS = 0.1
_MAX_CHANNELS = 8
_KINDS = "WAV, FLAC, MP3, OGG, M4A or WebM"
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,ogg,aac,mov,matroska"  # FFmpeg's names
_SILENCE = 1e-4  # -80 dB, which is above the dither of 16-bit audio


def _check_length(samples: int, sample_rate: float) -> None:
    if not 1000 <= sample_rate <= 768_000:
        raise ValueError(f"sample_rate must be in hertz, such as 44100, got {sample_rate}")
    if not _MIN_SECONDS <= samples / sample_rate <= MAX_SECONDS:
        raise ValueError(
            f"the reference clip is too {'long' if samples > sample_rate else 'short'}: it lasts "
            f"{samples / sample_rate:.1f} s, and must last from {_MIN_SECONDS} to {MAX_SECONDS} s"
        )


def _ogg_blocks(data: BinaryIO) -> Iterator[tuple[Any, int]]:
    """Through libsndfile, since FFmpeg may cut the last few hundredths of a second from Vorbis."""
    import soundfile

    with soundfile.SoundFile(data) as file:
        while len(block := file.read(file.samplerate, "float32", always_2d=True)):
            yield block.T, file.samplerate


def _blocks(data: BinaryIO) -> Generator[tuple[Any, int], None, None]:
    """Arrays of [channels, samples], each with its rate."""
    import av

    # Playlists and their kin would make the library open other files, or addresses.
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    # Before release 19, which dropped this setting, PyAV refuses a tag that is not UTF-8.
    is_strict = int(av.__version__.partition(".")[0]) < 19
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if is_strict else {}
    with av.open(data, "r", options=options, **lenient) as file:
        if file.format.name == "ogg":
            data.seek(0)
            yield from _ogg_blocks(data)
            return
        # A sound MP3 may hold packets that are no audio: tags, or the headers of joined files.
        harmless = [av.InvalidDataError] if file.format.name == "mp3" else []
        converter = av.AudioResampler("flt")
        for packet in file.demux(file.streams.audio[0]):
            with suppress(*harmless):
                for frame in (f for raw in packet.decode() for f in converter.resample(raw)):
                    yield frame.to_ndarray().reshape(frame.samples, -1).T, frame.sample_rate


def read_clip(path: Path) -> tuple[Tensor, int]:
    """An audio file as [channels, samples], and its rate.

    Its length is found by decoding, since a header may lack it or be wrong.
    """
    import av

    blocks, samples, rate = [], 0, 0
    with path.open("rb") as data, closing(_blocks(data)) as decoded:
        try:
            for block, rate in decoded:
                blocks.append(torch.from_numpy(block))
                samples += block.shape[1]
                if samples > MAX_SECONDS * rate:
                    break
            clip = torch.cat(blocks, 1)
        except (av.FFmpegError, IndexError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is not {_KINDS} audio, or is damaged ({error})") from error
    if samples > MAX_SECONDS * rate:
        raise ValueError(f"{path} is too long: a reference clip may last up to {MAX_SECONDS} s")
    return clip, rate


def to_mono(waveform: Any, sample_rate: float, target_rate: int) -> Tensor:
    """A checked clip as float32 [samples] at `target_rate`.

    It may be a tensor or an array, of floats or PCM integers, with its channels first or last.
    """
    import soxr

    given = (
        torch.as_tensor(waveform.copy() if hasattr(waveform, "copy") else waveform).detach().cpu()
    )
    clip = torch.atleast_2d(given.squeeze(0) if given.dim() == 3 else given)
    if clip.dim() == 2 and len(clip) > _MAX_CHANNELS:
        clip = clip.T
    if clip.dim() != 2 or len(clip) > _MAX_CHANNELS:
        raise ValueError(
            f"the reference must be one clip, as [channels, samples], got {list(given.shape)}"
        )
    _check_length(clip.shape[1] if len(clip) else 0, sample_rate)
    if not clip.is_floating_point():
        if clip.dtype not in (torch.uint8, torch.int16, torch.int32):
            raise ValueError(
                f"the samples must be floats, or 8, 16 or 32-bit PCM, got {clip.dtype}"
            )
        limits = torch.iinfo(clip.dtype)
        clip = (clip.double() - limits.min) / (limits.max - limits.min + 1) * 2 - 1
    mono = clip.float().mean(0)
    if not mono.isfinite().all():
        raise ValueError("the reference clip holds NaN or infinity")
    if (mono - mono.mean()).abs().max() < _SILENCE:
        raise ValueError("the reference clip is silent")
    if sample_rate == target_rate:
        return mono
    return torch.from_numpy(soxr.resample(mono.numpy(), sample_rate, target_rate))
