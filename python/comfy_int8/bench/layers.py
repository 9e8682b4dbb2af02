"""Times `torch.ops.int8.linear` from Python, rotation included, beside the other libraries."""

import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from .limits import has_probes, memory_readers, peak_multiplier, planned_form
from .peers import OURS, PREPACKED, Ring, peers
from .timing import Job, race

BANDS = {"up to 4": range(1, 5), "5 to 64": range(5, 65), "above 64": range(65, 1 << 30)}
COLD_ROWS = 16
MB = 1 << 20
_PROBE_BYTES = 64 * MB


@dataclass(frozen=True)
class Timing:
    m: int
    n: int
    k: int
    seconds: dict[str, float]  # by library
    # The larger of our shares of the read bandwidth and of the peak rate of exact INT8 products.
    share_of_limit: float | None
    form: str | None

    def speedup(self, names: Iterable[str]) -> float | None:
        """Against the fastest of these libraries."""
        times = [self.seconds[name] for name in names if name in self.seconds]
        return min(times) / self.seconds[OURS] if times else None


def _limits(ours: Ring, m: int, n: int, k: int) -> tuple[dict[str, Job], dict[str, float]]:
    """Jobs that show the hardware's limits, and what part of each one's work our product has."""
    if not has_probes():
        return {}, {}
    peak, operations = peak_multiplier()
    count = -(-_PROBE_BYTES // (n * k))
    readers = memory_readers(lambda: [copy.weight for copy in islice(ours.copies, count)])
    readers = readers if m <= COLD_ROWS else {}
    parts = dict.fromkeys(readers, 1 / count) | {"peak": 2 * m * n * k / operations}
    return readers | {"peak": peak}, parts


@torch.inference_mode()
def time_layer(
    n: int, k: int, rows: Sequence[int], rivals: Collection[str], cold_bytes: int, seconds: float
) -> Iterator[Timing]:
    """Up to an M of `COLD_ROWS`, each library cycles through `cold_bytes` of weights."""
    w = torch.randn(n, k)
    rotation = next((size for size in (256, 64) if k % size == 0), 0)
    chosen = {name: peer for name, peer in peers().items() if name == OURS or name in rivals}
    layers: dict[str, tuple[int, Ring]] = {}
    for m in rows:
        cold, x = cold_bytes if m <= COLD_ROWS else 0, torch.randn(m, k)
        jobs: dict[str, Job] = {}
        for name, peer in chosen.items():
            # oneDNN's layer keeps a plan for the first M that it sees, so each M gets new ones.
            if name == "onednn" or layers.get(name, [None])[0] != cold:
                layers[name] = cold, peer.layer(w, rotation, cold)
            jobs[name] = partial(layers[name][1], x.to(peer.input_dtype))
        for _ in range(cold // (n * k) if "onednn" in jobs else 0):
            jobs["onednn"]()
        limits, parts = _limits(layers[OURS][1], m, n, k)
        times = race(jobs | limits, seconds, patience=2 * seconds)
        at_best = {name: times.pop(name) * part for name, part in parts.items()}
        peak = at_best.pop("peak", 0)
        share = max(peak, min(at_best.values(), default=0)) / times[OURS] if peak else None
        yield Timing(m, n, k, times, share, planned_form(m, n, k) if has_probes() else None)


def table_head(rivals: Iterable[str]) -> str:
    names = "".join(f"{name:>{max(len(name), 7) + 2}}" for name in rivals if name != OURS)
    return f"{'M':>5} {'N':>6} {'K':>6} {'time, us':>11} {'of limit':>9}{names}"


def table_row(t: Timing) -> str:
    share = "" if t.share_of_limit is None else f"{t.share_of_limit:.0%}"
    ratios = "".join(
        f"{t.speedup([name]):{max(len(name), 7) + 1}.2f}x" for name in t.seconds if name != OURS
    )
    return f"{t.m:5} {t.n:6} {t.k:6} {t.seconds[OURS] * 1e6:11.1f} {share:>9}{ratios}"


def spread(values: Iterable[float | None]) -> dict[str, float] | None:
    known = [value for value in values if value is not None]
    return (
        {"geometric_mean": statistics.geometric_mean(known), "lowest": min(known)}
        if known
        else None
    )


def summarize(timings: Sequence[Timing]) -> dict[str, dict[str, dict[str, float]]]:
    """Our speed-up against each rival, in each band of M. The prepacked ones count from 1 MB."""
    others = dict.fromkeys(
        name for t in timings for name in t.seconds if name not in (OURS, *PREPACKED)
    )
    rivals = {"the faster of FBGEMM and oneDNN": (PREPACKED, MB)} | {
        name: ((name,), 0) for name in others
    }
    summary = {
        label: {
            band: found
            for band, rows in BANDS.items()
            if (
                found := spread(
                    t.speedup(names) for t in timings if t.m in rows and t.n * t.k >= least
                )
            )
        }
        for label, (names, least) in rivals.items()
    }
    return {label: bands for label, bands in summary.items() if bands}


def summary_lines(timings: Sequence[Timing]) -> Iterator[str]:
    yield "Speed-up, as the geometric mean and (the lowest):"
    for label, bands in summarize(timings).items():
        cells = (
            f"M {band}: {s['geometric_mean']:.2f} ({s['lowest']:.2f})" for band, s in bands.items()
        )
        yield f"  {label:32} {'   '.join(cells)}"
