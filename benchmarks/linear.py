"""Times `torch.ops.int8.linear` over real layer shapes, beside every other library.

python benchmarks/linear.py                 the layers of this project's own models
python benchmarks/linear.py --draw SEED     shapes drawn from large models, and odd ones
"""

import argparse
import json
import random
from dataclasses import asdict
from pathlib import Path

from comfy_int8.bench.layers import (
    MB,
    Timing,
    spread,
    summary_lines,
    table_head,
    table_row,
    time_layer,
)
from comfy_int8.bench.peers import peers
from comfy_int8.bench.timing import describe_machine

# [N, K] of every quantised layer.
SHAPES = {
    "Breeze text encoder": [(1024, 1152), (256, 1152), (1152, 1024), (6912, 1152), (1152, 6912)],
    "Breeze backbone": [(2048, 2048), (1024, 2048), (6144, 2048), (2048, 6144)],
    "Breeze depth decoder": [(1024, 1024), (256, 1024), (8192, 1024), (1024, 8192)],
    "SAM 3D": [(2304, 768), (768, 768), (3072, 768), (768, 3072)],
    "SAME-S": [(768, 256), (3840, 768), (4608, 768), (768, 2304), (512, 2304)],
}
LARGE_SHAPES = {
    "Flux": [
        (9216, 3072),
        (3072, 3072),
        (12288, 3072),
        (3072, 12288),
        (21504, 3072),
        (3072, 15360),
    ],
    "Wan": [(1536, 1536), (8960, 1536), (1536, 8960), (5120, 5120), (13824, 5120), (5120, 13824)],
    "Qwen-Image": [
        (18432, 3072),
        (3072, 3584),
        (3584, 3584),
        (512, 3584),
        (18944, 3584),
        (3584, 18944),
    ],
    "Llama": [
        (4096, 4096),
        (1024, 4096),
        (14336, 4096),
        (4096, 14336),
        (11008, 4096),
        (8192, 2048),
    ],
}
ROWS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096)
ROW_POOLS = (
    (1, 2),
    (3, 4),
    (5, 8, 12),
    (16, 17, 24),
    (33, 48, 64),
    (77, 128, 200),
    (256, 333, 512),
    (1024, 4096, 16384),
)
MAX_PRODUCTS = 1 << 37  # so that a call stays within a fraction of a second


def draw(seed: int) -> list[tuple[int, int, list[int]]]:
    """Two layers of each large model and four odd ones, each with an M from every pool."""
    rng = random.Random(seed)
    shapes = [shape for pool in LARGE_SHAPES.values() for shape in rng.sample(pool, 2)]
    shapes += [(rng.randrange(1025, 6000, 2), rng.randrange(1025, 6000, 2)) for _ in range(4)]
    return [
        (n, k, [rng.choice([m for m in pool if m * n * k <= MAX_PRODUCTS]) for pool in ROW_POOLS])
        for n, k in shapes
    ]


def show_limits(timings: list[Timing]) -> None:
    for label, chosen in (
        (
            "the read bandwidth, M of 1 or 2, 4 MB or more",
            [t for t in timings if t.m <= 2 and t.n * t.k >= 4 * MB],
        ),
        ("the INT8 peak, M of 256 or more", [t for t in timings if t.m >= 256]),
    ):
        print(f"Share of {label}: {spread(t.share_of_limit for t in chosen)}")
    print(
        "Against comfy-kitchen, M up to 16:",
        spread(t.speedup(["comfy-kitchen"]) for t in timings if t.m <= 16),
    )
    print(
        "Furthest from the limit:",
        *map(table_row, sorted(timings, key=lambda t: t.share_of_limit or 1)[:8]),
        sep="\n",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draw", type=int, metavar="SEED")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, help="values of M")
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--peers", nargs="+", default=list(peers()), choices=peers())
    parser.add_argument(
        "--cold-mb", type=int, default=512, help="weights to cycle through for small M"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="for each shape and M")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    own = [(n, k, options.rows) for model in options.models for n, k in SHAPES[model]]
    print(
        describe_machine(), table_head(name for name in peers() if name in options.peers), sep="\n"
    )
    timings = []
    for n, k, rows in own if options.draw is None else draw(options.draw):
        for timing in time_layer(n, k, rows, options.peers, options.cold_mb * MB, options.seconds):
            timings.append(timing)
            print(table_row(timing), flush=True)
    print(*summary_lines(timings), sep="\n")
    show_limits(timings)
    if options.json:
        options.json.write_text(
            json.dumps({"machine": describe_machine(), "results": [asdict(t) for t in timings]})
        )


if __name__ == "__main__":
    main()
