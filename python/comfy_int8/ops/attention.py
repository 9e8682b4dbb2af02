"""The attention operators in plain PyTorch."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_checks import check_scaled_dot_product
from .reference import activate


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor | None,
    scale: float | None = None,
    is_causal: bool = False,
) -> Tensor:
    if query.is_mps:  # which is reported to give wrong values for strided inputs
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    return F.scaled_dot_product_attention(query, key, value, seen, is_causal=is_causal, scale=scale)


def scaled_dot_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """The public `attention`, in floats. The native kernels come within about 2% of it."""
    y = check_scaled_dot_product(q, k, v, attn_mask, is_causal, scale).empty(q)
    if y.numel() == 0 or k.shape[-2] == 0:
        return y.zero_()
    if q.is_cpu:  # where 16-bit products are slower, as well as coarser
        q, k, v = q.float(), k.float(), v.float()
    if attn_mask is not None:
        bias = attn_mask.to(q.dtype)
        bias = bias.log() if attn_mask.dtype == torch.bool else bias
        if is_causal:  # PyTorch takes only one of the two
            bias = bias + q.new_full((q.shape[-2], k.shape[-2]), -torch.inf).triu(1)
        attn_mask, is_causal = bias[(None,) * (q.dim() - bias.dim())], False
    if q.dim() > 2 and k.shape[-3] != q.shape[-3]:
        k, v = (part.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for part in (k, v))
    return y.copy_(_sdpa(q, k, v, attn_mask, scale, is_causal))


def _apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Rotates as many of the first elements as `rope` has cosines and sines."""
    cos, sin = rope.chunk(2, dim=-1)
    front, back, rest = x.tensor_split((cos.shape[-1], rope.shape[-1]), dim=-1)
    return torch.cat((front * cos - back * sin, back * cos + front * sin, rest), dim=-1)


def attention(
    qkv: Tensor,
    cache: Tensor,
    starts: Tensor,
    rope: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    norm_eps: float,
    scale: float,
    look_back: int,
    look_ahead: int,
) -> Tensor:
    """Appends new positions to a cache, and attends over it. `core/problems.h` gives the shapes."""
    kv_heads, capacity, head_dim = cache.shape[2:]
    tokens = qkv.shape[1]
    heads = qkv.unflatten(2, (-1, head_dim)).transpose(1, 2)
    query, key, value = heads.tensor_split((-2 * kv_heads, -kv_heads), dim=1)
    positions = starts[:, None] + torch.arange(tokens, device=qkv.device)
    angles = rope[positions][:, None]

    def prepare(x: Tensor, norm: Tensor | None) -> Tensor:
        return _apply_rope(activate(x, None, norm, norm_eps), angles)

    query = prepare(query, q_norm)
    new = torch.stack((prepare(key, k_norm), value), dim=1)
    cache.scatter_(3, positions[:, None, None, :, None].expand_as(new), new)

    def attend(rows: slice, span: slice) -> Tensor:
        places = torch.arange(span.start, span.stop, device=qkv.device)
        distance = places - positions[rows, None, :, None]
        seen = (distance >= -look_back) & (distance <= look_ahead)
        if look_ahead:
            seen &= places <= positions[rows, None, -1:, None]
        # The queries that share a key head count as that many more tokens, so no key is copied.
        shared = query[rows].unflatten(1, (kv_heads, -1))
        y = _sdpa(
            shared.flatten(2, 3),
            cache[rows, 0, :, span],
            cache[rows, 1, :, span],
            seen.repeat(1, 1, shared.shape[2], 1),
            scale=scale,
        )
        return y.reshape(query[rows].shape).transpose(1, 2).flatten(2)

    # A GPU masks the whole cache, which must be finite, so that no position is read back.
    if not qkv.is_cpu:
        return attend(slice(None), slice(0, capacity)).contiguous()
    spans = (slice(max(0, start - look_back), start + tokens) for start in starts.tolist())
    return torch.cat([attend(slice(i, i + 1), span) for i, span in enumerate(spans)])


def _attend_windows(
    windows: Tensor, norms: Tensor | None, rope: Tensor | None, seen: Tensor | None
) -> Tensor:
    """`windows` is [windows, tokens, parts, heads, head_dim], and `seen` masks its padding."""
    query, key, value, *second = windows.permute(2, 0, 3, 1, 4)

    def prepare(x: Tensor, which: int) -> Tensor:
        x = x if norms is None else activate(x, "dynamic_tanh", norms[which], 0)
        return x if rope is None else _apply_rope(x, rope[: x.shape[2]])

    def attend(query: Tensor, key: Tensor) -> Tensor:
        return _sdpa(prepare(query, 0), prepare(key, 1), value, seen)

    y = attend(query, key) - attend(*second) if second else attend(query, key)
    return y.transpose(1, 2).flatten(2)


def window_attention(
    qkv: Tensor, lengths: Sequence[int], norms: Tensor | None, rope: Tensor | None
) -> Tensor:
    """Attends within each run of consecutive tokens. `core/problems.h` gives the shapes."""
    if len(set(lengths)) == 1:
        return _attend_windows(qkv.unflatten(0, (len(lengths), -1)), norms, rope, None).flatten(
            0, 1
        )
    # Windows whose lengths round up to the same power of two are padded, and go together.
    alike = defaultdict(list)
    for first, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
        alike[(length - 1).bit_length()].append((first, length))
    y = qkv.new_empty((len(qkv) + 1, qkv.shape[2] * qkv.shape[3]))  # the last row takes the padding
    for windows in alike.values():
        firsts, sizes = torch.tensor(windows, device=qkv.device)[..., None].unbind(1)
        places = torch.arange(max(size for _, size in windows), device=qkv.device)
        seen = places < sizes
        rows = firsts + places * seen
        y[rows.where(seen, len(qkv))] = _attend_windows(qkv[rows], norms, rope, seen[:, None, None])
    return y[:-1]
