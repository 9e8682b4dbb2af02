"""The hardware's limits, from the probes of the pybind11 module."""

import importlib.util
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from ..ops import cpu_backend
from .timing import Job


def has_probes() -> bool:
    return (
        cpu_backend() != "torch" and importlib.util.find_spec(".._probes", __package__) is not None
    )


def _probes() -> Any:
    try:
        return importlib.import_module(".._probes", __package__)
    except ImportError as error:
        raise ImportError(
            "the hardware probes are built only with pybind11 and Python's headers"
        ) from error


def memory_readers(next_tensors: Callable[[], Iterable[torch.Tensor]]) -> dict[str, Job]:
    """Jobs that only read the dense CPU tensors that they are given. The fastest shows the limit.

    They should read the very weights that are timed, since regions of memory differ in speed.
    """
    read = _probes().read_memory

    def job(streams: int) -> None:
        read([(tensor.data_ptr(), tensor.nbytes) for tensor in next_tensors()], streams)

    return {f"{streams} streams": partial(job, streams) for streams in (1, 2, 4)}


def peak_multiplier(floats: bool = False) -> tuple[Job, int]:
    """A job that runs the back end's exact INT8 or float32 products flat out, and its operation count."""
    job = partial(_probes().multiply_in_registers, cpu_backend(), floats)
    return job, job()


def planned_form(m: int, n: int, k: int) -> str:
    """Which form of the product the CPU back end takes for this shape."""
    return _probes().plan(cpu_backend(), m, n, k, torch.get_num_threads())["form"]
