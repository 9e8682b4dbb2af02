"""The mode in which the models run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def _in_float32() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextmanager
def inference() -> Iterator[None]:
    """Without gradients, and in float32 even if the caller has autocast on. Also a decorator."""
    with torch.inference_mode(), _in_float32():
        yield


@contextmanager
def decoding() -> Iterator[None]:
    """The same, whatever the default device, with results that the caller may change in place."""
    with torch.no_grad(), _in_float32(), torch.device("cpu"):
        yield
