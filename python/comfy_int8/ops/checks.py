"""Argument checks for the fallback and for tracing. `csrc/` holds the same rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ACTIVATIONS = (
    "rms_norm",
    "layer_norm",
    "dynamic_tanh",
    "gelu",
    "gelu_tanh",
    "swiglu",
    "geglu_tanh",
)
GATED_ACTIVATIONS = ("swiglu", "geglu_tanh")
MAX_K = 131072  # the sum of this many products of 128 x 127 fits an int32
# The widths below 8 bits, each with those of its bit planes. core/low_bits.h describes them.
BIT_PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}
BITS = (*BIT_PLANES, 8)
LOW_BIT_COLUMNS = 64  # their K is a multiple of this
GROUP_SIZES = (16, 32, 64, 128, 256)  # of their scales
GROUP_SCALE_DTYPES = (torch.float8_e4m3fn, torch.uint8)


class Result(NamedTuple):
    """What each check returns: the shape and dtype of the operator's result."""

    shape: Sequence[int]
    dtype: torch.dtype
    heads_inside: bool = False  # dimensions 1 and 2 are stored the other way round

    def empty(self, like: Tensor) -> Tensor:
        if self.heads_inside:
            batch, heads, *rest = self.shape
            return like.new_empty((batch, rest[0], heads, rest[1]), dtype=self.dtype).transpose(
                1, 2
            )
        return like.new_empty(self.shape, dtype=self.dtype)


def is_rotation_size(convrot_groupsize: int, k: int) -> bool:
    """Whether this is 0, or a power of 4 that divides K."""
    rest = convrot_groupsize
    while rest > 1 and rest % 4 == 0:
        rest //= 4
    return convrot_groupsize == 0 or (rest == 1 and k % convrot_groupsize == 0)


def scales_per_row(scale_shape: Sequence[int], n: int, k: int) -> int | None:
    """How many scales each row of an [N, K] weight has; None if the shape is no form of scale."""
    if len(scale_shape) > 2:
        return None
    if all(size == 1 for size in scale_shape):
        return 1
    groups = scale_shape[1] if len(scale_shape) == 2 else 1
    fits = groups == 1 or (groups > 1 and k > 0 and k % (32 * groups) == 0)
    return groups if scale_shape[0] == n and fits else None


def check_device(name: str, tensor: Tensor, first: Tensor) -> None:
    if tensor.device != first.device:
        raise RuntimeError(
            f"{name} must be on {first.device} like the first argument, got {tensor.device}"
        )


def _check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"{name} must be float32, float16 or bfloat16, got {dtype}")


def check_float(name: str, tensor: Tensor, first: Tensor) -> None:
    _check_float_dtype(name, tensor.dtype)
    check_device(name, tensor, first)


def _check_matrix(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 2:
        raise RuntimeError(f"{name} must have shape [N, K], got {list(tensor.shape)}")


def _check_optional(name: str, tensor: Tensor | None, first: Tensor, shape: list[int]) -> None:
    if tensor is not None:
        check_float(name, tensor, first)
        if list(tensor.shape) != shape:
            raise RuntimeError(f"{name} must have shape {shape}, got {list(tensor.shape)}")


def _check_rotation(convrot_groupsize: int, k: int) -> None:
    if not is_rotation_size(convrot_groupsize, k):
        raise RuntimeError(
            f"convrot_groupsize must be 0 or a power of 4 that divides K = {k}, "
            f"got {convrot_groupsize}"
        )


def _check_bits(bits: int) -> None:
    if bits not in BITS:
        raise RuntimeError(f"bits must be 3, 4, 5, 6 or 8, got {bits}")


def _check_codebook(codebook: Tensor | None, bits: int, first: Tensor) -> None:
    if codebook is None:
        return
    if bits > 4:
        raise RuntimeError(f"codebook may be given only with 3 or 4 bits, got bits = {bits}")
    if codebook.dtype != torch.float32:
        raise RuntimeError(f"codebook must be float32, got {codebook.dtype}")
    _check_optional("codebook", codebook, first, [2**bits])


def _check_low_bits(weight: Tensor, group_scale: Tensor, bits: int, first: Tensor) -> int:
    """Returns K."""
    n, size = weight.shape
    if size == 0 or size % (8 * bits):
        raise RuntimeError(
            f"weight must have shape [N, K * {bits} / 8] with K a multiple of 64, got {[n, size]}"
        )
    k = size * 8 // bits
    if group_scale.dtype not in GROUP_SCALE_DTYPES:
        raise RuntimeError(
            f"group_scale must be float8_e4m3fn, or its bytes as uint8, got {group_scale.dtype}"
        )
    check_device("group_scale", group_scale, first)
    shape = list(group_scale.shape)
    if not any(k % g == 0 and shape == [n, k // g] for g in GROUP_SIZES):
        raise RuntimeError(
            "group_scale must be [N, K/g] with g a power of 2 from 16 to 256, "
            f"for a weight of {[n, k]}, got {shape}"
        )
    return k


def _check_weight(
    first: Tensor,
    bits: int,
    weight: Tensor,
    scale: Tensor | None,
    group_scale: Tensor | None,
    codebook: Tensor | None,
) -> tuple[int, int]:
    """Returns K, and the scales in a row."""
    if scale is None:
        check_float("weight", weight, first)
    elif weight.dtype != torch.int8:
        raise RuntimeError(f"weight must be int8, got {weight.dtype}")
    check_device("weight", weight, first)
    _check_matrix("weight", weight)
    if (bits < 8) != (group_scale is not None):
        raise RuntimeError(
            f"group_scale must be given exactly when bits is below 8, got bits = {bits}"
        )
    n, k = weight.shape
    if group_scale is not None:
        k = _check_low_bits(weight, group_scale, bits, first)
    _check_codebook(codebook, bits, first)
    if scale is None:
        return k, 1
    check_float("weight_scale", scale, first)
    groups = scales_per_row(scale.shape, n, k)
    if groups is None or (bits < 8 and groups > 1):
        raise RuntimeError(
            "weight_scale must be a scalar, [N], [N, 1] or, with 8 bits, [N, K/g] with g a multiple "
            f"of 32, for a weight of {[n, k]}, got {list(scale.shape)}"
        )
    return k, groups


def _check_weights(
    x: Tensor, bits: int, weights: Sequence[Tensor], **lists: Sequence[Tensor] | None
) -> int:
    """Returns K. `lists` has the other tensors of `_check_weight`, in its order."""
    for name, own in lists.items():
        if not weights or (own and len(own) != len(weights)):
            raise RuntimeError(
                f"{name} must be empty or as long as weights, which must not be empty, "
                f"got {len(own or ())} and {len(weights)}"
            )
    if bits != 8 and not lists["weight_scales"]:
        raise RuntimeError(f"bits must be 8 without weight_scales, got {bits}")
    _check_bits(bits)
    (k, groups), *others = (
        _check_weight(x, bits, weight, *(own[i] if own else None for own in lists.values()))
        for i, weight in enumerate(weights)
    )
    for other_k, count in others:
        if other_k != k or count != groups:
            raise RuntimeError(
                f"weights must agree in K and in scales per row, got K = {k} with {groups} "
                f"and K = {other_k} with {count}"
            )
    if k > MAX_K:
        raise RuntimeError(f"weight must have K of at most {MAX_K}, got {k}")
    return k


def check_multi_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    weight_scales: Sequence[Tensor],
    bias: Tensor | None = None,
    convrot_groupsize: int = 0,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    group_scales: Sequence[Tensor] | None = None,
    codebooks: Sequence[Tensor] | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    input_act: str | None = None,
    norm_eps: float = 1e-6,
    bits: int = 8,
) -> Result:
    check_float("x", x, x)
    k = _check_weights(
        x,
        bits,
        weights,
        weight_scales=weight_scales,
        group_scales=group_scales,
        codebooks=codebooks,
    )
    n = sum(weight.shape[0] for weight in weights)
    if input_act is not None and input_act not in ACTIVATIONS:
        raise RuntimeError(
            f"input_act must be one of None, {', '.join(ACTIVATIONS)}, got {input_act!r}"
        )
    width = 2 * k if input_act in GATED_ACTIVATIONS else k
    if x.dim() == 0 or x.shape[-1] != width:
        raise RuntimeError(
            f"x must have shape [..., {width}] for a weight with K = {k}, got {list(x.shape)}"
        )
    _check_rotation(convrot_groupsize, k)
    if (norm_weight is not None) != (input_act in ("rms_norm", "dynamic_tanh")):
        raise RuntimeError(
            "norm_weight must be given exactly when input_act is 'rms_norm' or 'dynamic_tanh', "
            f"got input_act = {input_act}"
        )
    if residual is None and residual_scale is not None:
        raise RuntimeError("residual_scale needs a residual, got None")
    shape = [*x.shape[:-1], n]
    _check_optional("norm_weight", norm_weight, x, [3, k] if input_act == "dynamic_tanh" else [k])
    _check_optional("bias", bias, x, [n])
    _check_optional("residual", residual, x, shape)
    _check_optional("residual_scale", residual_scale, x, [n])
    _check_float_dtype("out_dtype", out_dtype or x.dtype)
    return Result(shape, out_dtype or x.dtype)


def check_quantize(
    w: Tensor, convrot_groupsize: int = 0, *, scale_groupsize: int = 0, per_tensor: bool = False
) -> tuple[Result, Result]:
    check_float("w", w, w)
    _check_matrix("w", w)
    n, k = w.shape
    _check_rotation(convrot_groupsize, k)
    if scale_groupsize and (
        scale_groupsize < 0 or scale_groupsize % 32 or k == 0 or k % scale_groupsize
    ):
        raise RuntimeError(
            f"scale_groupsize must be 0 or a multiple of 32 that divides K = {k}, "
            f"got {scale_groupsize}"
        )
    if per_tensor and scale_groupsize:
        raise RuntimeError(f"scale_groupsize must be 0 with per_tensor, got {scale_groupsize}")
    shape = () if per_tensor else (n, k // scale_groupsize if scale_groupsize else 1)
    return Result((n, k), torch.int8), Result(shape, torch.float32)


def check_quantize_low_bits(
    w: Tensor,
    bits: int,
    convrot_groupsize: int,
    scale_groupsize: int,
    codebook: Tensor | None,
    seed: int = 0,
) -> tuple[Result, Result, Result]:
    check_float("w", w, w)
    _check_matrix("w", w)
    n, k = w.shape
    _check_bits(bits)
    if bits == 8:
        raise RuntimeError("bits must be below 8, got 8")
    if k == 0 or k % LOW_BIT_COLUMNS:
        raise RuntimeError(f"w must have K a multiple of 64, got {[n, k]}")
    _check_rotation(convrot_groupsize, k)
    if scale_groupsize not in GROUP_SIZES or k % scale_groupsize:
        raise RuntimeError(
            f"scale_groupsize must be a power of 2 from 16 to 256 that divides K = {k}, "
            f"got {scale_groupsize}"
        )
    _check_codebook(codebook, bits, w)
    return (
        Result((n, k * bits // 8), torch.int8),
        Result((n,), torch.float32),
        Result((n, k // scale_groupsize), torch.uint8),
    )


def check_dequantize(
    weight: Tensor,
    weight_scale: Tensor,
    convrot_groupsize: int = 0,
    group_scale: Tensor | None = None,
    codebook: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    bits: int = 8,
) -> Result:
    _check_bits(bits)
    k, _ = _check_weight(weight, bits, weight, weight_scale, group_scale, codebook)
    _check_rotation(convrot_groupsize, k)
    _check_float_dtype("out_dtype", out_dtype or torch.float32)
    return Result((weight.shape[0], k), out_dtype or torch.float32)


def check_causal_conv(
    x: Tensor, history: Tensor, weight: Tensor, bias: Tensor, *rest: Any
) -> Result:
    """Only this package's models call the operator. Its last argument is `upsample`."""
    return Result((bias.shape[0], x.shape[1] * rest[-1]), x.dtype)


def check_modulate(x: Tensor, input_act: str | None = None, *_: object, **__: object) -> Result:
    """Only this package calls the operator."""
    return Result((*x.shape[:-1], x.shape[-1] // (1 + (input_act in GATED_ACTIVATIONS))), x.dtype)
