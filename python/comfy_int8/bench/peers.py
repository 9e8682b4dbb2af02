"""One linear layer, as each library runs it."""

import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Layer = Callable[[Tensor], Tensor]

OURS = "comfy-int8"
PREPACKED = ("fbgemm", "onednn")


@dataclass(frozen=True)
class Peer:
    """`prepare` takes a float weight and the rotation, and returns a maker of fresh copies."""

    prepare: Callable[[Tensor, int], Callable[[], Layer]]
    weight_bytes: int = 1
    input_dtype: torch.dtype = torch.float32

    def layer(self, w: Tensor, rotation: int, cold_bytes: int = 0) -> "Ring":
        """A layer that cycles through enough copies of the weight to fill `cold_bytes`."""
        make = self.prepare(w, rotation)
        count = max(1, -(-cold_bytes // (w.numel() * self.weight_bytes)))
        return Ring(itertools.cycle([make() for _ in range(count)]))


@dataclass(frozen=True)
class Ring:
    copies: Iterator[Any]

    def __call__(self, x: Tensor) -> Tensor:
        return next(self.copies)(x)


@dataclass(frozen=True, slots=True)
class _Ours:
    weight: Tensor
    scale: Tensor
    rotation: int

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.int8.linear(x, self.weight, self.scale, None, self.rotation)


def _ours(w: Tensor, rotation: int) -> Callable[[], Layer]:
    codes, scale = torch.ops.int8.quantize(w, rotation)
    return lambda: _Ours(codes.clone(), scale.clone(), rotation)


def _kitchen(w: Tensor, rotation: int) -> Callable[[], Layer]:
    import comfy_kitchen

    codes, scale = torch.ops.int8.quantize(w, rotation)

    def make() -> Layer:
        weight = codes.clone()
        return lambda x: comfy_kitchen.int8_linear(
            x, weight, scale, None, x.dtype, rotation > 0, rotation
        )

    return make


def _prepacked(engine: str, w: Tensor, _rotation: int) -> Callable[[], Layer]:
    """PyTorch's dynamic INT8 layer. It does not rotate, and has one scale for all activations."""
    # Without VNNI these libraries overflow unless they give up a bit of the activations.
    seven_bits = torch.backends.cpu.get_cpu_capability() != "AVX512"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # quantised tensors are deprecated
        zeros = torch.zeros(len(w), dtype=torch.int64)
        codes = torch.quantize_per_channel(w, w.abs().amax(1) / 127, zeros, 0, torch.qint8)

    def make() -> Layer:
        before, torch.backends.quantized.engine = torch.backends.quantized.engine, engine
        packed = torch.ops.quantized.linear_prepack(codes, None)
        torch.backends.quantized.engine = before
        return lambda x: torch.ops.quantized.linear_dynamic(x, packed, seven_bits)

    return make


def _float(dtype: torch.dtype, w: Tensor, _rotation: int) -> Callable[[], Layer]:
    return lambda: partial(F.linear, weight=w.to(dtype, copy=True))


def peers() -> dict[str, Peer]:
    """Ours first, then every other library that is installed."""
    found = {OURS: Peer(_ours)}
    for engine in PREPACKED:
        if engine in torch.backends.quantized.supported_engines:
            found[engine] = Peer(partial(_prepacked, engine))
    if importlib.util.find_spec("comfy_kitchen"):
        found["comfy-kitchen"] = Peer(_kitchen)
    found["float32"] = Peer(partial(_float, torch.float32), 4)
    found["bfloat16"] = Peer(partial(_float, torch.bfloat16), 2, torch.bfloat16)
    return found
