"""Decodes the pieces of a text in order, and joins them into one recording."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...speech.subtitles import Cue
from .codec_decoder import CodecDecoder, CodecStream
from .scheduler import Scheduler

logger = logging.getLogger("comfy_int8")

_FADE_SECONDS = 0.005  # on each side of a join, so that the waveform does not jump
# In frames. Chunks double, so that the first comes soon and the rest come cheaply.
_FIRST_CHUNK = 2
_LARGEST_CHUNK = 16


@dataclass(frozen=True)
class Chunk:
    waveform: Tensor
    codes: Tensor  # [frames, books]; none for a pause
    cue: Cue | None = None  # with the last chunk of each piece


def narrate(
    scheduler: Scheduler, decoder: CodecDecoder, sample_rate: int, pause: float, live: bool
) -> Iterator[Chunk]:
    """With `live`, audio comes as it is made. Otherwise a piece comes once it is known to stand."""
    pieces, books = scheduler.pieces, scheduler.planner.network.books
    fade = torch.linspace(0, 1, round(_FADE_SECONDS * sample_rate), dtype=torch.float32)
    samples, wanted = 0, _FIRST_CHUNK
    while pieces:
        piece, codec, start = pieces[0], None, samples
        while True:
            if pieces[0] is not piece:
                if codec:
                    logger.warning("%r ran on without ending, and is spoken again", piece.text[:60])
                break
            request, decoded = piece.request, codec.frames if codec else 0
            if not request or not (
                request.done or (live and len(request.frames) - decoded >= wanted)
            ):
                scheduler.advance()
                continue
            if codec is None and samples and piece.opens_turn and pause:
                silence = torch.zeros(round(pause * sample_rate), dtype=torch.float32)
                start = samples = samples + len(silence)
                yield Chunk(silence, torch.zeros((0, books), dtype=torch.int64))
            codec = codec or CodecStream(decoder, request.max_frames)
            codes = torch.tensor(request.frames[decoded:])
            waveform, cue = codec.decode(codes), None
            if start and not decoded:
                waveform[: len(fade)] *= fade
            samples += len(waveform)
            wanted = min(2 * wanted, _LARGEST_CHUNK)
            if request.done:
                pieces.pop(0)
                if pieces:
                    waveform[-len(fade) :] *= fade.flip(0)
                cue = Cue(
                    piece.text.replace("\n", " "),
                    start / sample_rate,
                    samples / sample_rate,
                    piece.role.name,
                )
            yield Chunk(waveform, codes, cue)
            if cue:
                break
