"""Sends CUDA calls to the native kernels, once a card has passed their known-answer tests."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import known_answers
from .backends import cuda_families, cuda_is_wanted
from .loading import library_path

logger = logging.getLogger("comfy_int8")

# Without any of these the library does not serve. The direct kernel stands in for the others.
ESSENTIAL = {"direct", "float", "weights", "attention"}

_testing = threading.Lock()


def _native() -> Any:
    if not hasattr(torch.ops.int8_cuda, "linear"):
        torch.ops.load_library(str(library_path("cuda")))
    return torch.ops.int8_cuda


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


@contextmanager
def only_families(families: Sequence[str]) -> Iterator[Any]:
    """Yields the native operators, which on this thread use these families, tested or not."""
    _native().try_families(families)
    try:
        yield _native()
    finally:
        _native().try_families([])


def _passes(family: str, device: torch.device) -> bool:
    try:
        with only_families([family]) as native, torch.inference_mode():
            known_answers.check(native, family, device)
    except torch.OutOfMemoryError:
        raise  # says nothing of the kernel, so the next call tests again
    except (RuntimeError, AssertionError) as error:
        _raise_if_out_of_memory(error)
        logger.warning(
            "The CUDA kernel %r failed its known-answer test on %s: %s", family, device, error
        )
        return False
    return True


def _test(device: torch.device) -> frozenset[str]:
    try:
        with torch.cuda.device(device.index):
            families = _native().families(device.index)
    except (OSError, RuntimeError) as error:
        logger.warning("The CUDA library cannot be used: %s", error.__cause__ or error)
        families = []
    passed = frozenset(family for family in families if _passes(family, device))
    if not passed >= ESSENTIAL:
        logger.warning("comfy-int8 runs on its PyTorch fallback on %s", device)
        return frozenset()
    _native().allow(device.index, sorted(passed))
    return passed


def passed_families(device: torch.device) -> frozenset[str]:
    """The kernels that serve this card. They are tested at first use, but never during a capture."""
    if device not in cuda_families:
        if not cuda_is_wanted() or is_capturing():
            return frozenset()
        with _testing:
            if device not in cuda_families:
                cuda_families[device] = _test(device)
    return cuda_families[device]


def family_for(weight: Tensor, m: int, groups: int = 1) -> str | None:
    """The kernel that would multiply M tokens by this weight; None for the fallback."""
    return _native().family(weight, m, groups) if passed_families(weight.device) else None


def _raise_if_out_of_memory(error: Exception) -> None:
    """The stable ABI can raise only RuntimeError, and callers such as ComfyUI go by the type."""
    if "CUDA out of memory" in str(error):
        raise torch.OutOfMemoryError(str(error)) from None


def kernel(name: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """What serves the operator `name` for CUDA tensors."""

    def serve(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        # If only a later argument is on the card, the fallback's checks name it.
        if kwargs.get("bits", 8) != 8 or not (first.is_cuda and passed_families(first.device)):
            return fallback(first, *args, **kwargs)
        try:
            return getattr(torch.ops.int8_cuda, name).default(first, *args, **kwargs)
        except RuntimeError as error:
            _raise_if_out_of_memory(error)
            raise

    return serve
