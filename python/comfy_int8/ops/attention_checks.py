"""Argument checks of the attention operators. `csrc/` holds the same rules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import FLOAT_DTYPES, Result, check_device, check_float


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
    check_float("q", q, q)
    if q.dim() < 2 or q.shape[-1] == 0:
        raise RuntimeError(
            f"q must have shape [..., queries, head_dim above 0], got {list(q.shape)}"
        )
    for name, part in (("k", k), ("v", v)):
        if part.dtype != q.dtype:
            raise RuntimeError(f"{name} must be {q.dtype} like q, got {part.dtype}")
        check_device(name, part, q)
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
        check_device("attn_mask", attn_mask, q)
        _check_broadcast("attn_mask", attn_mask, [*q.shape[:-1], k.shape[-2]])
    return Result((*q.shape[:-1], v.shape[-1]), q.dtype, heads_inside=q.dim() == 4)


def check_attention(qkv: Tensor, cache: Tensor, *_: object) -> Result:
    """Only this package's models call the operator."""
    batch, tokens, width = qkv.shape
    return Result((batch, tokens, width - 2 * cache.shape[2] * cache.shape[4]), qkv.dtype)


def check_window_attention(qkv: Tensor, *_: object) -> Result:
    """Only this package's models call the operator."""
    return Result((qkv.shape[0], qkv.shape[2] * qkv.shape[3]), qkv.dtype)
