"""Times the operators' other uses: dtypes, scale forms, fusions, and comfy-kitchen's calls.

python benchmarks/variants.py [--draw SEED] [NAME ...]
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import comfy_kitchen
import torch
import torch.nn.functional as F
from comfy_kitchen.backends import eager
from linear import LARGE_SHAPES, ROW_POOLS
from torch import Tensor

import comfy_int8
from comfy_int8.bench.layers import COLD_ROWS, MB, spread
from comfy_int8.bench.peers import PREPACKED, peers
from comfy_int8.bench.timing import Job, describe_machine, race
from comfy_int8.ops.library import OPERATORS

ops = torch.ops.int8
# What is timed, then the job to compare with, then the others: each reports the first's time over its own.
Race = tuple[str, dict[str, Job]]


def copies(m: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Enough for the weights to be cold, where M is small."""
    count = -(-256 * MB // tensors[0].nbytes) if m <= COLD_ROWS else 1
    return cycle([tuple(t.clone() for t in tensors) for _ in range(count)])


def shapes(rng: random.Random, count: int = 3) -> list[tuple[int, int]]:
    return rng.sample(
        [(n, k) for pool in LARGE_SHAPES.values() for n, k in pool if n * k < 40 * MB], count
    )


def problems(rng: random.Random) -> Iterator[tuple[Tensor, Tensor]]:
    for n, k in shapes(rng):
        w = torch.randn(n, k)
        yield from ((torch.randn(min(rng.choice(pool), 1024), k), w) for pool in ROW_POOLS)


def linear(
    x: Tensor, w: Tensor, rotation: int = 256, operator: Any = ops.linear, **form: Any
) -> Job:
    weights = copies(len(x), *ops.quantize(w, rotation, **form))
    return lambda: operator(x, *next(weights), None, rotation)


def label(x: Tensor, w: Tensor) -> str:
    return f"{len(x)} x {w.shape[0]} x {w.shape[1]}"


def dtypes(rng: random.Random) -> Iterator[Race]:
    for x, w in problems(rng):
        weights = copies(len(x), *ops.quantize(w, 256))
        job = partial(lambda weights, x: ops.linear(x, *next(weights), None, 256), weights)
        yield (
            label(x, w),
            {str(t): partial(job, x.to(t)) for t in (torch.float, torch.half, torch.bfloat16)},
        )


def scales(rng: random.Random) -> Iterator[Race]:
    for x, w in problems(rng):
        groups = {f"groups of {g}": linear(x, w, scale_groupsize=g) for g in (128, 32)}
        yield label(x, w), {"rows": linear(x, w), "tensor": linear(x, w, per_tensor=True)} | groups


def rotations(rng: random.Random) -> Iterator[Race]:
    for x, w in problems(rng):
        yield label(x, w), {f"rotation {g}": linear(x, w, g) for g in (0, 4, 16, 64, 256)}


def constant(rng: random.Random) -> Iterator[Race]:
    """Every code is 127, which is the worst case for AVX2's saturating instruction."""
    for x, w in problems(rng):
        x, floats = torch.ones_like(x), copies(len(x), w)
        float32 = partial(lambda x, floats: F.linear(x, *next(floats)), x, floats)
        yield label(x, w), {"float32": float32, "int8": linear(x, w)}


def _mlp_jobs(x: Tensor, pair: Tensor, down: Tensor) -> dict[str, Job]:
    norm, cold = torch.rand(x.shape[1]), 192 * MB * (len(x) <= COLD_ROWS)
    ups, downs = (copies(len(x), *ops.quantize(w, 256)) for w in (pair, down))

    def ours() -> Tensor:
        hidden = ops.linear(x, *next(ups), None, 256, norm, input_act="rms_norm")
        return ops.linear(hidden, *next(downs), None, 256, None, x, input_act="swiglu")

    def theirs(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor]) -> Tensor:
        gate, up = first(F.rms_norm(x, x.shape[1:], norm, 1e-6)).chunk(2, 1)
        return x + second(F.silu(gate) * up)

    layers = {name: [peers()[name].layer(w, 0, cold) for w in (pair, down)] for name in PREPACKED}
    for _ in range(cold // down.numel()):  # each copy of oneDNN's makes its plan
        theirs(*layers["onednn"])
    return {name: partial(theirs, *both) for name, both in layers.items()} | {"fused": ours}


def mlp(rng: random.Random) -> Iterator[Race]:
    """The MLPs of SAME-S, Breeze's depth decoder and backbone, and Llama 3.2 3B."""
    for width, inner in ((768, 2304), (1024, 8192), (2048, 6144), (3072, 8192)):
        pair, down = torch.randn(2 * inner, width), torch.randn(width, inner)
        for pool in ROW_POOLS:
            x = torch.randn(min(rng.choice(pool), 1024), width)
            yield label(x, pair), _mlp_jobs(x, pair, down)


def small(_rng: random.Random) -> Iterator[Race]:
    x, w = torch.randn(1, 256), torch.randn(256, 256)
    codes, scale = ops.quantize(w, 256)
    for _ in range(5):
        yield (
            label(x, w),
            {
                "float32": lambda: F.linear(x, w),
                "int8": lambda: torch.ops.int8.linear(x, codes, scale, None, 256),
            },
        )


def fallback(rng: random.Random) -> Iterator[Race]:
    def kitchen(x: Tensor, weight: Tensor, scale: Tensor, bias: None, rotation: int) -> Tensor:
        return eager.int8_linear(x, weight, scale, bias, x.dtype, True, rotation)

    tiny = [
        (torch.randn(m, k), torch.randn(n, k))
        for m in (1, 77, 4096)
        for n, k in ((256, 256), (768, 768), (256, 3072))
    ]
    for x, w in (*tiny, *problems(rng)):
        ours = linear(x, w, operator=OPERATORS["linear"][0])
        yield label(x, w), {"eager": linear(x, w, operator=kitchen), "fallback": ours}


def kitchen(rng: random.Random) -> Iterator[Race]:
    """Through comfy-kitchen's own layout class, as ComfyUI calls it."""
    layout = comfy_kitchen.tensor.TensorWiseINT8Layout

    def on(backend: str, job: Job) -> object:
        comfy_int8.register_kitchen_backend(backend != "eager")
        return job()

    for n, k in shapes(rng):
        for dtype in (torch.float, torch.bfloat16):
            w, rows = torch.randn(n, k, dtype=dtype), torch.randint(n, (1, 512))
            quantize = partial(layout.quantize, w, is_weight=True, per_channel=True)
            rotated, plain = quantize(convrot=True), quantize()
            calls: dict[str, Job] = {
                "quantize": partial(quantize, convrot=True),
                "quantize, unrotated": quantize,
                "quantize after a LoRA": partial(quantize, convrot=True, stochastic_rounding=7),
                "dequantize": partial(layout.dequantize, *rotated),
                "dequantize, unrotated": partial(layout.dequantize, *plain),
                "embedding": partial(layout.dequantize_embedding, *rotated, rows),
            }
            for name, call in calls.items():
                yield (
                    f"{n} x {k} {dtype}",
                    {"eager": partial(on, "eager", call), name: partial(on, "ours", call)},
                )


def main() -> None:
    kinds = {
        kind.__name__: kind
        for kind in (dtypes, scales, rotations, constant, mlp, small, fallback, kitchen)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(kinds), help=", ".join(kinds))
    parser.add_argument("--draw", type=int, default=0, metavar="SEED")
    options = parser.parse_args()
    print(describe_machine())
    for name in options.names:
        speeds = defaultdict(list)
        for what, jobs in kinds[name](random.Random(options.draw)):
            seconds = race(jobs, 0.4, patience=0.8)
            rivals = [job for job in jobs if job in PREPACKED] or list(jobs)[:1]
            base = min(seconds.pop(job) for job in rivals)
            print(
                f"{what:30} {base * 1e6:10.1f} us",
                *(f"{job} {base / t:.2f}x" for job, t in seconds.items()),
                sep="  ",
                flush=True,
            )
            for job, time in seconds.items():
                speeds[job].append(base / time)
        for job, values in speeds.items():
            print(f"== {name}: {job}: {spread(values)}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
