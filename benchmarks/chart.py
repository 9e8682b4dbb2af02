"""Draws the results of `linear.py --json`: `python benchmarks/chart.py RESULTS.json docs/speed.png`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from comfy_int8.bench.layers import Timing
from comfy_int8.bench.peers import PREPACKED

RIVALS = {
    "comfy-kitchen": ["comfy-kitchen"],
    "float32": ["float32"],
    "bfloat16": ["bfloat16"],
    "the faster of FBGEMM and oneDNN": list(PREPACKED),
}


def draw(results: Path, picture: Path) -> None:
    report = json.loads(results.read_bytes())
    timings = [Timing(**fields) for fields in report["results"]]
    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    for (label, names), marker in zip(RIVALS.items(), "os^D", strict=True):
        points = [(t.m, speedup) for t in timings if (speedup := t.speedup(names))]
        axes.loglog(
            [m for m, _ in points],
            [s for _, s in points],
            marker,
            label=label,
            alpha=0.6,
            markersize=4,
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yticks((1, 2, 5, 10, 20, 50), ["1x", "2x", "5x", "10x", "20x", "50x"])
    axes.set_xticks([4**i for i in range(8)], [str(4**i) for i in range(8)])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.set(xlabel="M, tokens", ylabel="Speed-up of comfy-int8", title=report["machine"])
    axes.legend(title="Against")
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
