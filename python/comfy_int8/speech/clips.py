"""Reference clips as users bring them: any common file, rate and number of channels."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MAX_SECONDS = 60
_MIN_SECONDS = 0.1
_MAX_CHANNELS = 8
_SILENCE = 1e-4  # -80 dB, which is above the dither of 16-bit audio


def _check_length(samples: int, sample_rate: float) -> None:
    if not 1000 <= sample_rate <= 768_000:
        raise ValueError(f"sample_rate must be in hertz, such as 44100, got {sample_rate}")
    if not _MIN_SECONDS <= samples / sample_rate <= MAX_SECONDS:
        raise ValueError(
            f"the reference clip is too {'long' if samples > sample_rate else 'short'}: it lasts "
            f"{samples / sample_rate:.1f} s, and must last from {_MIN_SECONDS} to {MAX_SECONDS} s"
        )


def read_clip(path: Path) -> tuple[Tensor, int]:
    """A WAV, FLAC, MP3 or OGG file as [channels, samples], and its rate."""
    import soundfile

    try:
        with path.open("rb") as data, soundfile.SoundFile(data) as file:
            rate = file.samplerate
            if file.frames < 2**62:  # a file from a pipe does not know its length
                _check_length(file.frames, rate)
            samples = file.read(
                min(file.frames, (MAX_SECONDS + 1) * rate), "float32", always_2d=True
            )
            return torch.from_numpy(samples).T, rate
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"{path} is not WAV, FLAC, MP3 or OGG audio, or is damaged ({error.error_string})"
        ) from error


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
