"""Each operator in plain PyTorch: the tests' reference, and the fallback for every other device.

On the CPU, a plain `linear`, `quantize` and `dequantize` give the same bits as the native kernels.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import checks

# Large inputs go through in pieces of this many values, which keeps the many passes in cache.
_CPU_PIECE = 1 << 18
_DEVICE_PIECE = 1 << 26
_rotation_matrices: dict[tuple[int, torch.device], Tensor] = {}
_EXACT_FLOAT_K = 1024  # this many products of 128 x 127 add up exactly in float32


def _pieces(matrix: Tensor, least: int = 1) -> Iterator[slice]:
    rows, width = matrix.shape
    values = _CPU_PIECE if matrix.is_cpu else _DEVICE_PIECE
    step = max(least, values // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def rotate(x: Tensor, group: int) -> Tensor:
    """Multiplies each run of `group` float32 values by H, in radix-4 stages."""
    if group < 4 or x.numel() == 0:
        return x
    if not x.is_cpu and group <= 1024:  # one launch in place of dozens, with other roundings
        return (x.reshape(-1, group) @ _rotation_matrix(group, x.device)).view(x.shape)
    return _butterflies(x, group)


def _rotation_matrix(group: int, device: torch.device) -> Tensor:
    matrix = _rotation_matrices.get((group, device))
    if matrix is None:
        matrix = _butterflies(torch.eye(group, dtype=torch.float32, device=device), group)
        # During a capture nothing is computed yet, and the memory is the graph's.
        if not (matrix.is_cuda and torch.cuda.is_current_stream_capturing()):
            _rotation_matrices[group, device] = matrix
    return matrix


def _butterflies(x: Tensor, group: int) -> Tensor:
    # With the runs as columns, every stage works on long consecutive stretches.
    v = x.reshape(-1, group).t().contiguous() * group**-0.5
    stride = v.shape[1]
    while stride < v.numel():
        pairs = v.view(-1, 2, 2, stride)
        even, odd = pairs.unbind(2)
        sums, steps = even + odd, (even - odd).flip(1)
        torch.add(sums, steps, out=even)
        torch.sub(sums, steps, out=odd)
        stride *= 4
    return v.t().reshape(x.shape)


def _gelu_tanh(x: Tensor) -> Tensor:
    # As a sigmoid, because 1 + tanh cancels for negative x, and a large gate magnifies that.
    return x * torch.sigmoid(x * (x.square() * 0.0713548162726 + 1.5957691216057))


def activate(x: Tensor, input_act: str | None, norm_weight: Tensor | None, eps: float) -> Tensor:
    """The prologue of `linear`, on float32 rows."""
    if norm_weight is not None:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * norm_weight.float()
    if input_act in checks.GATED_ACTIVATIONS:
        gate, up = x.tensor_split(2, dim=-1)
        return (F.silu(gate) if input_act == "swiglu" else _gelu_tanh(gate)) * up
    if input_act is None:
        return x
    return _gelu_tanh(x) if input_act == "gelu_tanh" else F.gelu(x)


def _find_scales(values: Tensor) -> Tensor:
    """One for each run along the last axis; NaN where a run is not finite."""
    if values.shape[-1] == 0:
        return values.new_full((*values.shape[:-1], 1), 1e-30)
    # A tensor divisor, because a GPU turns division by a number into a multiplication.
    scales = values.abs().amax(-1, keepdim=True) / values.new_full((), 127)
    return scales.clamp_min_(1e-30).nan_to_num_(math.nan, math.nan)


def _encode(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).round_().nan_to_num_(0.0).to(torch.int8)


def _has_fast_int_mm(device: torch.device, n: int, k: int) -> bool:
    if device.type == "cpu":  # without VNNI, PyTorch's is a scalar loop
        return (
            min(n, k) > 1 and bool(torch.backends.mkldnn.enabled) and torch.cpu._is_vnni_supported()
        )
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and n % 8 == k % 8 == 0 < min(n, k)
    )


def _integer_product(codes: Tensor, weight: Tensor) -> Tensor:
    """The exact int32 sums of `codes @ weight.T`."""
    (m, k), n = codes.shape, weight.shape[0]
    if _has_fast_int_mm(codes.device, n, k):
        if codes.is_cuda:  # cuBLAS takes neither few rows nor every count of rows
            codes = F.pad(codes, (0, 0, 0, -m % 32))
        return torch._int_mm(codes.contiguous(), weight.contiguous().t())[:m]
    sums = codes.new_zeros((m, n), dtype=torch.int32)
    for start in range(0, k, _EXACT_FLOAT_K):
        columns = slice(start, start + _EXACT_FLOAT_K)
        left = codes[:, columns].float()
        for rows in _pieces(weight[:, columns]):
            sums[:, rows] += (left @ weight[rows, columns].float().t()).int()
    return sums


def _int8_product(codes: Tensor, scales: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    if weight_scale.dim() < 2 or weight_scale.shape[1] == 1:
        factors = scales * weight_scale.float().reshape(-1).expand(len(weight))
        return factors.mul_(_integer_product(codes, weight))
    groups = weight_scale.shape[1]
    # Float64 holds the product exactly, so rounding each step to float32 stands in for an FMA.
    wide = torch.float64 if codes.is_cpu else torch.float32
    total = scales.new_zeros((len(codes), len(weight)))
    for left, right, scale in zip(
        codes.chunk(groups, 1), weight.chunk(groups, 1), weight_scale.to(wide).t(), strict=True
    ):
        total = (_integer_product(left, right).float() * scale).add_(total).float()
    return total.mul_(scales)


def _float_product(x: Tensor, weight: Tensor) -> Tensor:
    if (
        weight.dtype == torch.bfloat16 and not x.is_cpu
    ):  # widening it would cost more than the product
        return (x.bfloat16() @ weight.t()).float()
    y = x.new_empty((len(x), len(weight)))
    for rows in _pieces(weight):
        y[:, rows] = x @ weight[rows].float().t()
    return y


def multi_linear(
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
) -> Tensor:
    result = checks.check_multi_linear(
        *(x, weights, weight_scales, bias, convrot_groupsize, norm_weight),
        *(residual, residual_scale),
        out_dtype=out_dtype,
        input_act=input_act,
    ).empty(x)
    if result.numel() == 0:
        return result
    out = result.view(-1, result.shape[-1])
    x = x.reshape(len(out), x.shape[-1])
    if residual is not None:
        residual = residual.reshape(out.shape)
    # Each piece reads all the weights, so it has enough rows to repay that.
    for rows in _pieces(x, least=256):
        values = activate(x[rows].float(), input_act, norm_weight, norm_eps)
        values = rotate(values, convrot_groupsize)
        if weight_scales:
            scales = _find_scales(values)
            codes = _encode(values, scales)
            pairs = zip(weights, weight_scales, strict=True)
            parts = [_int8_product(codes, scales, weight, scale) for weight, scale in pairs]
        else:
            parts = [_float_product(values, weight) for weight in weights]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if bias is not None:
            y += bias
        if residual_scale is not None:
            y *= residual_scale
        if residual is not None:
            y += residual[rows]
        out[rows] = y
    return result


def quantize(
    w: Tensor, convrot_groupsize: int = 0, *, scale_groupsize: int = 0, per_tensor: bool = False
) -> tuple[Tensor, Tensor]:
    results = checks.check_quantize(
        w, convrot_groupsize, scale_groupsize=scale_groupsize, per_tensor=per_tensor
    )
    codes, scales = (result.empty(w) for result in results)

    def runs() -> Iterator[tuple[slice, Tensor]]:
        for rows in _pieces(w):
            values = rotate(w[rows].float(), convrot_groupsize)
            yield rows, values.unflatten(1, (-1, scale_groupsize)) if scale_groupsize else values

    if per_tensor:
        scales.fill_(1e-30)
        for _, values in runs():
            scales = torch.maximum(scales, _find_scales(values).max())
    for rows, values in runs():
        found = scales if per_tensor else _find_scales(values)
        codes[rows] = _encode(values, found).flatten(1)
        if not per_tensor:
            scales[rows] = found.flatten(1)
    return codes, scales


def dequantize(
    weight: Tensor,
    weight_scale: Tensor,
    convrot_groupsize: int = 0,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    w = checks.check_dequantize(weight, weight_scale, convrot_groupsize, out_dtype=out_dtype).empty(
        weight
    )
    if w.numel() == 0:
        return w
    groups = weight_scale.shape[1] if weight_scale.dim() == 2 else 1
    scales = weight_scale.float().reshape(-1, groups, 1).expand(len(w), groups, 1)
    for rows in _pieces(w):
        values = weight[rows].unflatten(1, (groups, -1)) * scales[rows]
        w[rows] = rotate(values.flatten(1), convrot_groupsize)
    return w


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
    cos, sin = rope[positions][:, None].chunk(2, dim=-1)

    def prepare(x: Tensor, norm: Tensor | None) -> Tensor:
        front, back = activate(x, None, norm, norm_eps).chunk(2, dim=-1)
        return torch.cat((front * cos - back * sin, back * cos + front * sin), dim=-1)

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
        y = F.scaled_dot_product_attention(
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


def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, dilation: int = 1
) -> Tensor:
    """`F.conv1d` of [channels, time], in true float32: cuDNN would round the inputs to TF32."""
    options = {
        "benchmark": False,
        "deterministic": True,
        "cudnn_enabled": True,
        "allow_tf32": False,
    }
    return torch._convolution(
        x[None], weight, bias, [stride], [0], [dilation], False, [0], 1, **options
    )[0]


def causal_conv(
    x: Tensor,
    history: Tensor,
    weight: Tensor,
    bias: Tensor,
    snake: Tensor | None,
    residual: Tensor | None,
    dilation: int,
    upsample: int,
) -> Tensor:
    """Convolves [channels, time], continuing from `history`. `core/problems.h` gives the shapes."""
    joined = torch.cat((history, x), dim=1)
    if snake is not None:
        joined = joined.addcmul_((joined * snake[0, :, None]).sin_().square_(), snake[1, :, None])
    y = conv1d(joined, weight, bias.repeat_interleave(upsample), dilation=dilation)
    y = y.unflatten(0, (-1, upsample)).transpose(1, 2).flatten(1)
    return y if residual is None else y.add_(residual)
