"""Slow, obvious definitions in float64, and small tools that several test files use."""

import math
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

ROOT = Path(__file__).parents[1]
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def rotated(x, group):
    """Each run of `group` values times the Kronecker power of H4, as a dense float64 product."""
    if group == 0:
        return x.double()
    h4 = 1 - 2 * torch.eye(4, dtype=torch.float64).flip(0)
    h = torch.ones(1, 1, dtype=torch.float64)
    while len(h) < group:
        h = torch.kron(h, h4 / 2)
    return (x.double().unflatten(-1, (-1, group)) @ h).flatten(-2)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def snr(actual, expected):
    return -20 * math.log10(relative_error(actual, expected))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def random_codes(n, k):
    return torch.randint(-128, 128, (n, k), dtype=torch.int8)


def run_python(code, *, cwd=None, **environment):
    """Runs a program in a new process, and returns it once it has ended well."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


def scrambled(tensor, style):
    """The same values in another layout."""
    if style == "transposed" and tensor.dim() >= 2:
        return tensor.mT.contiguous().mT
    if style == "sliced" and tensor.dim():
        return F.pad(tensor, (1, 2))[..., 1:-2]
    if style == "stepped" and tensor.dim():
        return tensor.repeat_interleave(2, -1)[..., ::2]
    if style == "misaligned" and tensor.numel():
        data = bytearray(b"\0" + tensor.flatten().view(torch.uint8).numpy().tobytes())
        return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)
    return tensor
