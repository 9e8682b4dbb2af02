"""Argument checks for the fallback and for tracing. `csrc/checks.cpp` holds the same rules."""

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


def _check_device(name: str, tensor: Tensor, first: Tensor) -> None:
    if tensor.device != first.device:
        raise RuntimeError(
            f"{name} must be on {first.device} like the first argument, got {tensor.device}"
        )


def _check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"{name} must be float32, float16 or bfloat16, got {dtype}")


def _check_float(name: str, tensor: Tensor, first: Tensor) -> None:
    _check_float_dtype(name, tensor.dtype)
    _check_device(name, tensor, first)


def _check_matrix(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 2:
        raise RuntimeError(f"{name} must have shape [N, K], got {list(tensor.shape)}")


def _check_optional(name: str, tensor: Tensor | None, first: Tensor, shape: list[int]) -> None:
    if tensor is not None:
        _check_float(name, tensor, first)
        if list(tensor.shape) != shape:
            raise RuntimeError(f"{name} must have shape {shape}, got {list(tensor.shape)}")


def _check_rotation(convrot_groupsize: int, k: int) -> None:
    if not is_rotation_size(convrot_groupsize, k):
        raise RuntimeError(
            f"convrot_groupsize must be 0 or a power of 4 that divides K = {k}, "
            f"got {convrot_groupsize}"
        )


def _check_weight_scale(weight: Tensor, scale: Tensor, first: Tensor) -> int:
    if weight.dtype != torch.int8:
        raise RuntimeError(f"weight must be int8, got {weight.dtype}")
    _check_device("weight", weight, first)
    _check_matrix("weight", weight)
    _check_float("weight_scale", scale, first)
    groups = scales_per_row(scale.shape, *weight.shape)
    if groups is None:
        raise RuntimeError(
            "weight_scale must be a scalar, [N], [N, 1] or [N, K/g] with g a multiple of 32, "
            f"for a weight of {list(weight.shape)}, got {list(scale.shape)}"
        )
    return groups


def _check_weights(x: Tensor, weights: Sequence[Tensor], scales: Sequence[Tensor]) -> int:
    """Returns K."""
    if not weights or (scales and len(scales) != len(weights)):
        raise RuntimeError(
            "weight_scales must be empty or as long as weights, which must not be empty, "
            f"got {len(scales)} and {len(weights)}"
        )
    groups = [_check_weight_scale(w, s, x) for w, s in zip(weights, scales, strict=False)]
    if not scales:
        for weight in weights:
            _check_float("weight", weight, x)
            _check_matrix("weight", weight)
            groups.append(1)
    k = weights[0].shape[1]
    for weight, count in zip(weights, groups, strict=True):
        if weight.shape[1] != k or count != groups[0]:
            raise RuntimeError(
                f"weights must agree in K and in scales per row, got K = {k} with {groups[0]} "
                f"and K = {weight.shape[1]} with {count}"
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
    *,
    out_dtype: torch.dtype | None = None,
    input_act: str | None = None,
    norm_eps: float = 1e-6,
) -> Result:
    _check_float("x", x, x)
    k = _check_weights(x, weights, weight_scales)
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
    _check_float("w", w, w)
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


def check_dequantize(
    weight: Tensor,
    weight_scale: Tensor,
    convrot_groupsize: int = 0,
    *,
    out_dtype: torch.dtype | None = None,
) -> Result:
    _check_weight_scale(weight, weight_scale, weight)
    _check_rotation(convrot_groupsize, weight.shape[1])
    _check_float_dtype("out_dtype", out_dtype or torch.float32)
    return Result(weight.shape, out_dtype or torch.float32)


def _check_broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all(own in (wanted, 1) for own, wanted in pairs):
        raise RuntimeError(f"{name} must broadcast to {list(shape)}, got {list(tensor.shape)}")


def _keys_fit(q: Tensor, k: Tensor) -> bool:
    if k.dim() != q.dim() or k.shape[-1] != q.shape[-1]:
        return False
    return all(
        own in (wanted, 1) or (i == q.dim() - 3 and own > 0 and wanted % own == 0)
        for i, (own, wanted) in enumerate(zip(k.shape[:-2], q.shape[:-2], strict=True))
    )


def check_scaled_dot_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Result:
    _check_float("q", q, q)
    if q.dim() < 2 or q.shape[-1] == 0:
        raise RuntimeError(
            f"q must have shape [..., queries, head_dim above 0], got {list(q.shape)}"
        )
    for name, part in (("k", k), ("v", v)):
        if part.dtype != q.dtype:
            raise RuntimeError(f"{name} must be {q.dtype} like q, got {part.dtype}")
        _check_device(name, part, q)
    if not _keys_fit(q, k):
        raise RuntimeError(
            "k must have shape [..., a divisor of the heads, keys, head_dim] "
            f"for a q of {list(q.shape)}, got {list(k.shape)}"
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise RuntimeError(
            f"v must have the shape of k, {list(k.shape)}, in all but the last dimension, "
            f"got {list(v.shape)}"
        )
    if attn_mask is not None:
        if attn_mask.dtype not in (torch.bool, *FLOAT_DTYPES):
            raise RuntimeError(
                f"attn_mask must be bool, float32, float16 or bfloat16, got {attn_mask.dtype}"
            )
        _check_device("attn_mask", attn_mask, q)
        _check_broadcast("attn_mask", attn_mask, [*q.shape[:-1], k.shape[-2]])
    return Result((*q.shape[:-1], v.shape[-1]), q.dtype, heads_inside=q.dim() == 4)


def check_attention(qkv: Tensor, cache: Tensor, *_: object) -> Result:
    """Only this package's models call the operator."""
    batch, tokens, width = qkv.shape
    return Result((batch, tokens, width - 2 * cache.shape[2] * cache.shape[4]), qkv.dtype)


def check_causal_conv(
    x: Tensor, history: Tensor, weight: Tensor, bias: Tensor, *rest: Any
) -> Result:
    """Only this package's models call the operator. Its last argument is `upsample`."""
    return Result((bias.shape[0], x.shape[1] * rest[-1]), x.dtype)


def check_modulate(x: Tensor, input_act: str | None = None, *_: object, **__: object) -> Result:
    """Only this package calls the operator."""
    return Result((*x.shape[:-1], x.shape[-1] // (1 + (input_act in GATED_ACTIVATIONS))), x.dtype)


def check_window_attention(qkv: Tensor, *_: object) -> Result:
    """Only this package's models call the operator."""
    return Result((qkv.shape[0], qkv.shape[2] * qkv.shape[3]), qkv.dtype)
