"""The CUDA kernels beside comfy-kitchen and bfloat16, and full-size Breeze. Needs a card.

python benchmarks/gpu.py FOLDER    # made by random_breeze.py
"""

import argparse
import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from comfy_kitchen.registry import registry
from linear import SHAPES
from plain_breeze import PlainBreeze

from comfy_int8 import BreezeTTS
from comfy_int8.bench.peers import OURS, peers
from comfy_int8.bench.timing import Job, race
from comfy_int8.ops import cuda

LARGE = [
    (1024, 3072, 3072),
    (4096, 12288, 3072),
    (4096, 3072, 12288),
    (16384, 5120, 5120),
    (8192,) * 3,
]
COLD_BYTES = 256 << 20  # several times any card's L2
TEXT = "The rain had stopped by the time we reached the harbour, and the boats were coming in."
Context = Callable[[], contextlib.AbstractContextManager[object]]


def batch_of_calls(call: Job, count: int, context: Context, graphed: bool) -> Job:
    """`count` calls, and the wait for them."""

    def calls() -> None:
        with context():
            for _ in range(count):
                call()

    calls()
    run = calls
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        run = graph.replay

    def job() -> None:
        run()
        torch.cuda.synchronize()

    return job


def compare(m: int, n: int, k: int, graphed: bool) -> tuple[str, dict[str, float]]:
    """The family that serves, and each contender's seconds for a call."""
    w = torch.randn(n, k, device="cuda")
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    contenders: dict[str, tuple[str, Context]] = {
        OURS: (OURS, contextlib.nullcontext),
        "bfloat16": ("bfloat16", contextlib.nullcontext),
    }
    for rival in filter(registry.is_available, ("cuda", "eager")):
        contenders[rival] = ("comfy-kitchen", partial(registry.use_backend, rival))
    if m > 16 and "wgmma" in cuda.passed_families(w.device):
        contenders["mma"] = (OURS, partial(cuda.only_families, ["mma"]))
    count, cold = (min(256, -(-COLD_BYTES // (n * k))), COLD_BYTES) if m <= 16 else (3, 0)
    layers = {
        peer: peers()[peer].layer(w, 256 if k % 256 == 0 else 64, cold)
        for peer, _ in contenders.values()
    }
    jobs = {
        name: batch_of_calls(partial(layers[peer], x), count, context, graphed)
        for name, (peer, context) in contenders.items()
    }
    seconds = {name: value / count for name, value in race(jobs, 0.1).items()}
    family = cuda.family_for(next(layers[OURS].copies).weight, m) or "fallback"
    others = "  ".join(
        f"{name} {value / seconds[OURS]:.2f}x" for name, value in seconds.items() if name != OURS
    )
    print(
        f"{m:5} x{n:5} x{k:5} {'graph' if graphed else 'eager'} {family:6} {seconds[OURS] * 1e6:8.1f} us "
        f"{2 * m * n * k / seconds[OURS] / 1e12:6.0f} TOPS  {others}",
        flush=True,
    )
    return family, seconds


def cases() -> Iterator[tuple[int, int, int, bool]]:
    breeze = [shape for model, shapes in SHAPES.items() if "Breeze" in model for shape in shapes]
    for (n, k), m, graphed in itertools.product(breeze, (1, 2, 16), (False, True)):
        yield m, n, k, graphed
    yield from ((m, n, k, False) for m, n, k in LARGE)


def operators() -> None:
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for case in cases():
        family, seconds = compare(*case)
        own = {family: seconds.pop(OURS)} | (
            {"mma": seconds.pop("mma")} if "mma" in seconds else {}
        )
        for (name, ours), (rival, theirs) in itertools.product(own.items(), seconds.items()):
            ratios[name, rival].append(theirs / ours)
    wins = defaultdict(set)
    for (family, rival), values in sorted(ratios.items()):
        print(
            f"{family} against {rival}: geometric mean {statistics.geometric_mean(values):.2f}, "
            f"lowest {min(values):.2f}"
        )
        if rival != "bfloat16" and min(values) >= 1:
            wins[family].add(rival)
    print(f"If the tests passed too, kitchen/backend.py may have CUDA_WINS = {dict(wins)}")


def real_time_factor(tts: BreezeTTS, frames: int) -> float:
    tts.speak(TEXT, max_frames=4)
    start = time.perf_counter()
    speech = tts.speak(TEXT, max_frames=frames)
    return (time.perf_counter() - start) * speech.sample_rate / len(speech.waveform)


def breeze(folder: Path) -> None:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    tts = BreezeTTS.load(folder / "model-int8-convrot.safetensors", "cuda")
    factor = real_time_factor(tts, 250)
    print(
        f"Breeze: real-time factor {factor:.3f}; peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
    )
    with patch.object(cuda, "passed_families", lambda _: frozenset()):
        factor = real_time_factor(tts, 100)
    plain = PlainBreeze(folder / "model.safetensors", torch.bfloat16, "cuda")
    plain.start(tts.network.embed_segment(tts.prompter.segment("S0", TEXT)))
    eager = race({"plain": lambda: plain.frame().cpu()}, 2)["plain"] / 0.08
    print(f"On the fallback {factor:.3f}; eager bfloat16, without the codec, {eager:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with torch.inference_mode():
        operators()
        breeze(folder)
