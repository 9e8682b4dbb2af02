"""Times `torch.ops.int8.linear` from Python, rotation included, beside every other library.

python benchmarks/linear.py [--json FILE]
"""

import argparse
import json
import statistics
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from comfy_int8.bench.peers import OURS, PREPACKED, peers
from comfy_int8.bench.timing import Job, describe_machine, memory_readers, peak_multiplier, race

# [N, K] of every quantised layer.
SHAPES = {
    "Breeze text encoder": [(1024, 1152), (256, 1152), (1152, 1024), (6912, 1152), (1152, 6912)],
    "Breeze backbone": [(2048, 2048), (1024, 2048), (6144, 2048), (2048, 6144)],
    "Breeze depth decoder": [(1024, 1024), (256, 1024), (8192, 1024), (1024, 8192)],
    "SAM 3D": [(2304, 768), (768, 768), (3072, 768), (768, 3072)],
    "SAME-S": [(768, 256), (3840, 768), (4608, 768), (768, 2304), (512, 2304)],
}
ROWS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096)
BANDS = {"up to 4": (1, 4), "5 to 64": (5, 64), "above 64": (65, 1 << 30)}
COLD_ROWS = 16
MB = 1 << 20
PROBE_BYTES = 64 * MB


def measure_shape(n: int, k: int, options: argparse.Namespace) -> list[dict[str, Any]]:
    w, rotation = torch.randn(n, k), 256 if k % 256 == 0 else 64
    chosen = {name: peer for name, peer in peers().items() if name == OURS or name in options.peers}
    results = []
    layers: dict[str, Any] = {}
    count = -(-PROBE_BYTES // (n * k))
    readers = memory_readers(lambda: [copy.weight for copy in islice(layers[OURS].copies, count)])
    for m in options.rows:
        cold, x = options.cold_mb * MB if m <= COLD_ROWS else 0, torch.randn(m, k)
        jobs: dict[str, Job] = {}
        for name, peer in chosen.items():
            # oneDNN's layer keeps a plan for the first M that it sees, so each M gets new ones.
            if name not in layers or name == "onednn" or not cold:
                layers[name] = peer.layer(w, rotation, cold)
            jobs[name] = partial(layers[name], x.to(peer.input_dtype))
        for _ in range(cold // (n * k) if "onednn" in jobs else 0):
            jobs["onednn"]()
        limits = readers if m <= 2 else {}  # timed in the same turns
        seconds = race(jobs | limits, options.seconds)
        bandwidth = max((count * n * k / seconds.pop(name) for name in limits), default=None)
        results.append({"m": m, "n": n, "k": k, "seconds": seconds, "bandwidth": bandwidth})
        ours = seconds[OURS]
        others = "  ".join(
            f"{name} {time / ours:5.2f}x" for name, time in seconds.items() if name != OURS
        )
        print(
            f"{m:5} x{n:5} x{k:5} {ours * 1e6:9.1f} us {n * k / ours / 1e9:5.1f} GB/s "
            f"{2 * m * n * k / ours / 1e9:5.0f} GOPS  {others}",
            flush=True,
        )
    return results


def summarize(results: list[dict[str, Any]]) -> None:
    def show(label: str, values: list[float]) -> None:
        if values:
            print(
                f"{label}: geometric mean {statistics.geometric_mean(values):.2f}, lowest {min(values):.2f}"
            )

    def ratios(names: tuple[str, ...], low: int, high: int, least_bytes: int = 0) -> list[float]:
        return [
            min(times) / r["seconds"][OURS]
            for r in results
            if low <= r["m"] <= high
            and r["n"] * r["k"] >= least_bytes
            and (times := [r["seconds"][name] for name in names if name in r["seconds"]])
        ]

    show("Against comfy-kitchen, M up to 16", ratios(("comfy-kitchen",), 1, 16))
    show("Against comfy-kitchen, M above 16", ratios(("comfy-kitchen",), 17, 1 << 30))
    for band, (low, high) in BANDS.items():
        show(
            f"Against the faster of FBGEMM and oneDNN, 1 MB or more, M {band}",
            ratios(PREPACKED, low, high, MB),
        )
        for name in ("float32", "bfloat16"):
            show(f"Against {name}, M {band}", ratios((name,), low, high))
    show(
        "Share of the read bandwidth, M of 1 or 2, 4 MB or more",
        [
            r["n"] * r["k"] / r["seconds"][OURS] / r["bandwidth"]
            for r in results
            if r["bandwidth"] and r["n"] * r["k"] >= 4 * MB
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, help="values of M")
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--peers", nargs="+", default=list(peers()), choices=peers())
    parser.add_argument(
        "--cold-mb", type=int, default=1024, help="weights to cycle through for small M"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="for each shape and M")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    job, operations = peak_multiplier()
    peak = operations / race({"peak": job}, 1)["peak"]
    print(f"{describe_machine()}, INT8 peak {peak / 1e9:.0f} GOPS")
    with torch.inference_mode():
        results = [
            result
            for model in options.models
            for n, k in SHAPES[model]
            for result in measure_shape(n, k, options)
        ]
    summarize(results)
    if options.json:
        options.json.write_text(json.dumps({"machine": describe_machine(), "results": results}))


if __name__ == "__main__":
    main()
