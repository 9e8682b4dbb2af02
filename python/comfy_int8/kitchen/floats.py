"""comfy-kitchen's RoPE and modulated norms, each as one pass over its input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops import checks
from .calls import Arguments, Call

LEAST_VALUES = 1 << 17  # below which comfy-kitchen's own code is faster, as measured on Zen 3
_ROTATED = ("xq", "xk", "q", "k", "x")


def _modulate(
    x: Tensor, factors: list[Tensor | None], *prologue: Any, halves: bool = False
) -> Tensor:
    """Walks x in the order of its memory, which the result keeps, as comfy-kitchen promises."""
    order = [*sorted(range(x.dim() - 1), key=x.stride().__getitem__, reverse=True), x.dim() - 1]
    factors = [f if f is None else f.expand(x.shape).permute(order) for f in factors]
    y = torch.ops.int8._modulate(x.permute(order), *prologue, *factors, halves)
    return y.permute([order.index(i) for i in range(x.dim())])


def _matrices_for(x: Tensor, freqs_cis: Tensor, halves: bool) -> Tensor:
    """Only RoPE of neighbours may be given more positions than it has tokens."""
    has_more = (
        not halves and min(x.dim(), freqs_cis.dim()) > 2 and 1 != x.shape[2] < freqs_cis.shape[2]
    )
    return freqs_cis[:, :, : x.shape[2]] if has_more else freqs_cis


def _rope(halves: bool, freqs_cis: Tensor, epsilon: float = 1e-6, **given: Any) -> Any:
    """`freqs_cis` has a 2 x 2 matrix for each pair of elements."""

    def rotate(name: str) -> Tensor:
        matrices = _matrices_for(given[name], freqs_cis, halves)
        gain, partner_gain = (
            torch.stack(
                (matrices[..., 0, i], matrices[..., 1, 1 - i]), -2 if halves else -1
            ).flatten(-2)
            for i in (0, 1)
        )
        weight = _norm_weight(given, name)
        norm = None if weight is None else "rms_norm"
        return _modulate(
            given[name], [gain, None, partner_gain], norm, weight, epsilon, halves=halves
        )

    results = tuple(rotate(name) for name in _ROTATED if name in given)
    return results if len(results) > 1 else results[0]


def _norm_weight(given: Arguments, name: str) -> Tensor | None:
    weights = (given.get(key) for key in (f"{name}_scale", "q_scale", "scale"))
    return next((weight for weight in weights if weight is not None), None)


def _check_floats(given: Arguments) -> None:
    if sum(given[name].numel() for name in _ROTATED if name in given) < LEAST_VALUES:
        raise RuntimeError("the input is too small to gain")
    for name, value in given.items():
        if isinstance(value, Tensor) and not (value.is_cpu and value.dtype in checks.FLOAT_DTYPES):
            raise RuntimeError(f"{name} is {value.dtype} on {value.device}")
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{name} needs a gradient")


def _check_factor(name: str, shape: tuple[int, ...], x: Tensor) -> None:
    if (
        x.dim() < 2
        or shape[-1:] != x.shape[-1:]
        or torch.broadcast_shapes(shape, x.shape) != x.shape
    ):
        raise RuntimeError(f"{name} must broadcast to the rows of {list(x.shape)}")


def _check_rope(halves: bool, given: Arguments) -> None:
    _check_floats(given)
    for name in (name for name in _ROTATED if name in given):
        x, weight = given[name], _norm_weight(given, name)
        shape = _matrices_for(x, given["freqs_cis"], halves).shape
        if len(shape) < 3 or shape[-2:] != (2, 2):
            raise RuntimeError("freqs_cis must hold 2 x 2 matrices")
        _check_factor("freqs_cis", (*shape[:-3], 2 * shape[-3]), x)
        if given.get("rot_dim") not in (None, 0, x.shape[-1]):
            raise RuntimeError("a partial rotation is not supported")
        if weight is not None and weight.shape != x.shape[-1:]:
            raise RuntimeError("a norm's weight must be a vector")


def _adaln(
    norm: str, x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6, **_: Any
) -> Tensor:
    weight = x.new_ones(x.shape[-1]) if norm == "rms_norm" else None
    return _modulate(x, [1 + scale.float(), shift, None], norm, weight, eps)


def _check_adaln(given: Arguments) -> None:
    _check_floats(given)
    for name in ("scale", "shift"):
        _check_factor(name, given[name].shape, given["x"])
        if given[name].dtype != given["x"].dtype:  # the result would have the wider one
            raise RuntimeError(f"{name} must have the dtype of x")


_ROPE_KEYWORDS = {
    "apply_rope{}": "xq xk freqs_cis",
    "apply_rope{}1": "x freqs_cis",
    "rms_rope{}": "q k freqs_cis q_scale k_scale epsilon rot_dim",
    "rms_rope{}1": "x freqs_cis scale epsilon",
}
CALLS: dict[str, Call] = {
    **{
        name.format("_split_half" * halves): (
            partial(_rope, halves),
            partial(_check_rope, halves),
            keywords,
        )
        for name, keywords in _ROPE_KEYWORDS.items()
        for halves in (False, True)
    },
    "adaln": (partial(_adaln, "layer_norm"), _check_adaln, "x scale shift eps"),
    "rms_adaln": (partial(_adaln, "rms_norm"), _check_adaln, "x scale shift eps"),
}
