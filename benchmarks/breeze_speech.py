"""Full-size Breeze from text to audio: loading, the codec, batching, long texts and repeated runs.

    python benchmarks/breeze_speech.py FOLDER [PART ...]    # FOLDER is made by random_breeze.py

Random weights never end a sentence, so here a piece ends after a frame for each of its letters, which
is about the pace of speech.
"""

import argparse
import contextlib
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from comfy_int8 import BreezeTTS, Voice
from comfy_int8.bench.limits import peak_multiplier
from comfy_int8.bench.timing import describe_machine, race
from comfy_int8.models.breeze.batch import Batch, Request
from comfy_int8.models.breeze.pieces import Piece, Planner
from comfy_int8.ops import convolution, reference

FRAME_SECONDS = 0.08
WORDS = [
    "the",
    "rain",
    "had",
    "stopped",
    "by",
    "the",
    "time",
    "we",
    "reached",
    "the",
    "harbour",
    "and",
    "all",
    "the",
    "boats",
    "were",
    "coming",
    "in",
]
VOICE = Voice(
    torch.randint(2048, (100, 16), generator=torch.Generator().manual_seed(0)), " ".join(WORDS)
)


def sentences(count: int) -> list[str]:
    """Of 31 to 60 letters, so that no two fit one piece of 60."""
    draw = random.Random(0)
    return [
        " ".join(draw.choices(WORDS, k=30))[: draw.randint(31, 59)].strip().capitalize() + "."
        for _ in range(count)
    ]


@contextlib.contextmanager
def at_the_pace_of_speech() -> Iterator[None]:
    letters, make = {}, Planner.request

    def request(planner: Planner, piece: Piece) -> Request:
        made = make(planner, piece)
        letters[made.seed] = len(piece.text)
        return made

    def end(_: Batch, request: Request, _code: int) -> None:
        request.ended = len(request.frames) >= letters[request.seed]

    with patch.object(Planner, "request", request), patch.object(Batch, "_note_first_code", end):
        yield


def resident() -> float:
    return psutil.Process().memory_info().rss / 1e9


def narrate(tts: BreezeTTS, pieces: int, **options: Any) -> tuple[float, float, list[float]]:
    """The seconds taken, the seconds of audio, and the resident gigabytes after each piece."""
    start, frames, memory = time.perf_counter(), 0, []
    for chunk in tts.chunks(" ".join(sentences(pieces)), VOICE, max_chars=60, **options):
        frames += len(chunk.codes)
        memory.append(resident())
    return time.perf_counter() - start, frames * FRAME_SECONDS, memory


def one_piece(tts: BreezeTTS) -> None:
    memory: list[float] = []
    start = time.perf_counter()
    speech = tts.speak(" ".join(sentences(2)), progress=lambda *_: memory.append(resident()))
    seconds, audio = time.perf_counter() - start, len(speech.codes) * FRAME_SECONDS
    print(
        f"One piece: {audio:.1f} s of audio in {seconds:.1f} s; "
        f"at most {max(*memory, resident()):.2f} GB resident"
    )


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """The codec's products and convolutions as `F.linear` and `F.conv1d` in float32."""
    with (
        patch.object(reference, "_float_product", F.linear),
        patch.object(torch.ops.int8._causal_conv, "default", convolution.causal_conv),
        patch.object(torch.ops.int8.multi_linear, "default", reference.multi_linear),
    ):
        yield


def codec(tts: BreezeTTS) -> None:
    def plain() -> torch.Tensor:
        with plain_pytorch():
            return tts.decoder(VOICE.codes)

    exact, frames = plain(), len(VOICE.codes)
    snr = 20 * (exact.norm() / (tts.decoder(VOICE.codes) - exact).norm()).log10()
    with FlopCounterMode(display=False) as counter:
        plain()
    peak, operations = peak_multiplier(floats=True)
    seconds = race({"ours": lambda: tts.decoder(VOICE.codes), "plain": plain, "peak": peak}, 0, 9)
    rate = counter.get_total_flops() / seconds["ours"]
    print(
        f"Codec: {seconds['ours'] / frames * 1e3:.1f} ms a frame, "
        f"{seconds['plain'] / seconds['ours']:.2f}x "
        f"plain PyTorch; {rate / 1e9:.0f} GFLOPS, "
        f"{rate * seconds['peak'] / operations:.0%} of the peak; SNR {snr:.0f} dB"
    )


def batching(tts: BreezeTTS) -> None:
    """One at a time is timed before and after, on four of the pieces."""
    runs = [narrate(tts, 4, batch_size=1), narrate(tts, 32), narrate(tts, 4, batch_size=1)]
    before, together, after = (seconds / audio for seconds, audio, _ in runs)
    print(
        f"32 pieces, seconds for each second of audio: {together:.2f} together, {before:.2f} and "
        f"{after:.2f} one at a time: {(before + after) / 2 / together:.2f}x"
    )


def long_text(tts: BreezeTTS) -> None:
    (short, *_), (long, audio, memory) = (narrate(tts, count, batch_size=8) for count in (8, 80))
    quarters = ", ".join(f"{memory[len(memory) * i // 4 - 1]:.2f}" for i in (1, 2, 3, 4))
    print(
        f"Ten times the text ({audio:.0f} s of audio): {long / short:.1f}x the time; "
        f"GB resident by quarter: {quarters}"
    )


def repeats(tts: BreezeTTS) -> None:
    def interrupt(done: int, _: int) -> None:
        if done >= 2:
            raise KeyboardInterrupt

    outputs, memory = set(), []
    for run in range(50):
        with contextlib.suppress(KeyboardInterrupt):
            speech = tts.speak(
                sentences(1)[0], max_frames=4, progress=interrupt if run % 3 == 1 else None
            )
            outputs.add(speech.waveform.numpy().tobytes())
        memory.append(resident())
    print(
        f"Fifty runs: {len(outputs)} distinct output; "
        f"{memory[4]:.3f} GB after 5, {memory[-1]:.3f} GB after 50"
    )


PARTS: dict[str, Callable[[BreezeTTS], None]] = {
    part.__name__: part for part in (one_piece, codec, batching, long_text, repeats)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--file", default="model-int8-convrot.safetensors", help="in the folder")
    parser.add_argument("--mmap", action="store_true")
    options = parser.parse_args()
    start = time.perf_counter()
    model = BreezeTTS.load(options.folder / options.file, "cpu", mmap=options.mmap)
    print(f"{describe_machine()}\nLoading: {time.perf_counter() - start:.2f} s")
    with at_the_pace_of_speech():
        for name in options.parts:
            PARTS[name](model)
