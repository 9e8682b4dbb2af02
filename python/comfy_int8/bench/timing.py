"""Fair timing on a noisy machine."""

import itertools
import math
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from ..ops import cpu_backend

Job = Callable[[], object]


def race(
    jobs: Mapping[str, Job], seconds: float, min_rounds: int = 5, patience: float = math.inf
) -> dict[str, float]:
    """The median seconds a call of each job.

    The jobs take turns, in bursts of a few milliseconds, so that a slow spell of the machine falls on
    all alike. The race lasts about `seconds`, and at least `min_rounds` turns. A job leaves it
    once its own turns have taken `patience` seconds.
    """

    def burst(job: Job, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            job()
        return (time.perf_counter() - start) / calls

    calls, samples = {}, {}
    for name, job in jobs.items():
        job()
        samples[name] = [burst(job, 1)]
        calls[name] = max(1, round(0.008 / samples[name][0]))
    end = time.perf_counter() + seconds
    for turn in itertools.count(1):
        racing = [name for name in jobs if sum(samples[name]) * calls[name] < patience]
        if not racing or (turn >= min_rounds and time.perf_counter() > end):
            break
        for name in racing:
            samples[name].append(burst(jobs[name], calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, back end {cpu_backend()}"
    )
