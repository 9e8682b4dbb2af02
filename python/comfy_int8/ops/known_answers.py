"""Small problems for each family of CUDA kernels, whose answers the reference gives on the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import attention, reference

# The operator, its arguments and keywords, and the error allowed: 0 where the bits must agree.
Case = tuple[str, tuple[Any, ...], dict[str, Any], float]

# M, N and K: ragged tiles, and for CUTLASS more of K than its pipeline holds.
_SHAPES = {
    "decode": [(1, 77, 2304), (16, 9000, 256), (5, 40, 101)],
    "direct": [(70, 150, 256), (33, 40, 101)],
    "mma": [(300, 203, 1024), (17, 130, 80)],
    "wgmma": [(300, 203, 1024), (17, 130, 80), (2304, 1152, 256)],
}


def cases(family: str) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)  # the global one is the user's

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    for m, n, k in _SHAPES.get(family, ()):
        rotation = 256 if k % 256 == 0 else 0
        codes = (normal(n, k) * 60).clamp(-128, 127).to(torch.int8)
        for dtype in (torch.float32, torch.bfloat16):
            fused = (normal(n), rotation, None, normal(m, n, dtype=dtype), normal(n))
            yield (
                "multi_linear",
                (normal(m, k, dtype=dtype), [codes], [normal(n, 1)], *fused),
                {},
                0,
            )
        if rotation and family in ("decode", "direct"):
            yield "multi_linear", (normal(m, k), [codes] * 2, [normal(n, k // 128)] * 2), {}, 0
    if family == "float":
        for m, act in ((2, "swiglu"), (19, "rms_norm")):
            norm = normal(600) if act == "rms_norm" else None
            x, weight = (
                normal(m, 1200 if norm is None else 600),
                normal(37, 600, dtype=torch.bfloat16),
            )
            yield "multi_linear", (x, [weight], [], None, 0, norm), {"input_act": act}, 1e-3
    if family == "weights":
        for rotation, form in (
            (256, {}),
            (1024, {"scale_groupsize": 64}),
            (0, {"per_tensor": True}),
        ):
            w = normal(9, 1024, dtype=torch.float16)
            yield "quantize", (w, rotation), form, 0
            yield "dequantize", (*reference.quantize(w, rotation, **form), rotation), {}, 0
    if family == "attention":
        starts = torch.tensor([0, 67], device="cpu")
        tensors = (
            normal(2, 3, 8 * 64),
            normal(2, 2, 2, 70, 64),
            starts,
            normal(70, 64),
            normal(64),
            normal(64),
        )
        yield "_attention", (*tensors, 1e-5, 0.05, 50, 1), {}, 1e-4


def definition(name: str) -> Any:
    """The operator in plain PyTorch."""
    return attention.attention if name == "_attention" else getattr(reference, name)


def check(operators: Any, family: str, device: torch.device) -> None:
    """Raises AssertionError if `operators` give a wrong answer on the device."""
    for name, arguments, keywords, tolerance in cases(family):
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), arguments)
        actual = getattr(operators, name)(*moved, **keywords)
        with torch.autocast("cpu", enabled=False):
            expected = definition(name)(*arguments, **keywords)
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)
