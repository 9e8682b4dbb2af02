"""The linear layer and its quantiser in plain PyTorch: the tests' reference, and the fallback.

On the CPU, a plain `linear`, `quantize` and `dequantize` give the same bits as the native kernels.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import checks, low_bits

# Large inputs go through in pieces of this many values, which keeps the many passes in cache.
_CPU_PIECE = 1 << 18
_DEVICE_PIECE = 1 << 26
_LEAST_PRODUCT_ROWS = 512  # each product reads all the weights, so it has enough rows to repay that
_rotation_matrices: dict[tuple[int, torch.device], Tensor] = {}
_EXACT_FLOAT_K = 1024  # this many products of 128 x 127 add up exactly in float32


def _piece_rows(matrix: Tensor) -> int:
    return max(1, (_CPU_PIECE if matrix.is_cpu else _DEVICE_PIECE) // max(matrix.shape[1], 1))


def _pieces(matrix: Tensor, rows: int = 0) -> Iterator[slice]:
    step = rows or _piece_rows(matrix)
    return (slice(start, start + step) for start in range(0, matrix.shape[0], step))


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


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
    v = x.reshape(-1, group).t().clone(memory_format=torch.contiguous_format).mul_(group**-0.5)
    stride = v.shape[1]
    while stride < v.numel():
        even, odd = v.view(-1, 2, 2, stride).unbind(2)
        steps = (even - odd).flip(1)
        torch.sub(even.add_(odd), steps, out=odd)
        even.add_(steps)
        stride *= 4
    return v.t().reshape(x.shape)


def _gelu_tanh(x: Tensor) -> Tensor:
    # As a sigmoid, because 1 + tanh cancels for negative x, and a large gate magnifies that.
    return x * torch.sigmoid(x * (x.square() * 0.0713548162726 + 1.5957691216057))


def activate(x: Tensor, input_act: str | None, norm_weight: Tensor | None, eps: float) -> Tensor:
    """The prologue of `linear`, on float32 rows."""
    if input_act == "layer_norm":
        return F.layer_norm(x, x.shape[-1:], eps=eps)
    if norm_weight is not None and input_act == "dynamic_tanh":
        alpha, gamma, beta = norm_weight.float()
        return torch.addcmul(beta, gamma, (x * alpha).tanh_())
    if norm_weight is not None:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * norm_weight.float()
    if input_act in checks.GATED_ACTIVATIONS:
        gate, up = x.tensor_split(2, dim=-1)
        return (F.silu(gate) if input_act == "swiglu" else _gelu_tanh(gate)) * up
    if input_act is None:
        return x
    return _gelu_tanh(x) if input_act == "gelu_tanh" else F.gelu(x)


def modulate(
    x: Tensor,
    input_act: str | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    partner_gain: Tensor | None = None,
    pairs_halves: bool = False,
) -> Tensor:
    """The prologue on its own, then modulation or RoPE. `core/problems.h` gives the formula."""
    own = activate(x.float(), input_act, norm_weight, norm_eps)
    y = own if gain is None else own * gain
    if partner_gain is not None:
        pairs = (
            own.unflatten(-1, (2, -1)).flip(-2)
            if pairs_halves
            else own.unflatten(-1, (-1, 2)).flip(-1)
        )
        y = y + pairs.flatten(-2) * partner_gain
    return checks.check_modulate(x, input_act).empty(x).copy_(y if shift is None else y + shift)


def _find_scales(values: Tensor) -> Tensor:
    """One for each run along the last axis; NaN where a run is not finite."""
    if values.shape[-1] == 0:
        return values.new_full((*values.shape[:-1], 1), 1e-30)
    # A GPU turns division by a number into a multiplication, so there the divisor is a tensor.
    scales = (
        values.abs().amax(-1, keepdim=True).div_(127 if values.is_cpu else values.new_full((), 127))
    )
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
            return torch._int_mm(
                F.pad(codes, (0, 0, 0, -m % 32)).contiguous(), weight.contiguous().t()
            )[:m]
        return torch._int_mm(codes.contiguous(), weight.contiguous().t())
    sums = codes.new_zeros((m, n), dtype=torch.int32)
    for start in range(0, k, _EXACT_FLOAT_K):
        columns = slice(start, start + _EXACT_FLOAT_K)
        left = codes[:, columns].float()
        for rows in _pieces(weight[:, columns]):
            sums[:, rows] += (left @ weight[rows, columns].float().t()).int()
    return sums


def _int8_product(codes: Tensor, scales: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    if weight_scale.dim() < 2 or weight_scale.shape[1] == 1:
        return _integer_product(codes, weight).float().mul_(scales * weight_scale.flatten())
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


def _as_int8(weight: Tensor, group_scale: Tensor, codebook: Tensor | None, bits: int) -> Tensor:
    codes = weight.new_empty(len(weight), weight.shape[1] * 8 // bits)
    for rows in _pieces(
        codes, _piece_rows(codes) // 4 + 1
    ):  # unpacking takes several floats a code
        codes[rows] = low_bits.unpack(weight[rows], group_scale[rows], codebook, bits)
    return codes


def multi_linear(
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
) -> Tensor:
    result = checks.check_multi_linear(
        *(x, weights, weight_scales, bias, convrot_groupsize, norm_weight),
        *(residual, residual_scale, group_scales, codebooks),
        out_dtype=out_dtype,
        input_act=input_act,
        bits=bits,
    )
    m, n = math.prod(result.shape[:-1]), result.shape[-1]
    if m * n == 0:
        return result.empty(x)
    if group_scales:
        weights = [
            _as_int8(weight, group_scales[i], codebooks[i] if codebooks else None, bits)
            for i, weight in enumerate(weights)
        ]

    def prepare(x: Tensor) -> tuple[Tensor, ...]:
        values = rotate(activate(x.float(), input_act, norm_weight, norm_eps), convrot_groupsize)
        if not weight_scales:
            return (values,)
        scales = _find_scales(values)
        return _encode(values, scales), scales

    def multiply(x: Tensor, residual: Tensor | None) -> Tensor:
        pieces = [prepare(piece) for piece in x.split(_piece_rows(x))]
        values, *scales = (_joined(parts, 0) for parts in zip(*pieces, strict=True))
        if scales:
            pairs = zip(weights, weight_scales, strict=True)
            y = _joined([_int8_product(values, scales[0], *pair) for pair in pairs], 1)
        else:
            y = _joined([_float_product(values, weight) for weight in weights], 1)
        if bias is not None:
            y += bias
        if residual_scale is not None:
            y *= residual_scale
        return y if residual is None else y.add_(residual)

    x = x.reshape(m, x.shape[-1])
    residual = None if residual is None else residual.reshape(m, n)
    step = max(_piece_rows(x), _LEAST_PRODUCT_ROWS)
    if m <= step:
        return multiply(x, residual).to(result.dtype).contiguous().view(result.shape)
    out = x.new_empty((m, n), dtype=result.dtype)
    for rows in _pieces(x, step):
        out[rows] = multiply(x[rows], None if residual is None else residual[rows])
    return out.view(result.shape)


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


def quantize_low_bits(
    w: Tensor,
    bits: int,
    convrot_groupsize: int,
    scale_groupsize: int,
    codebook: Tensor | None,
    seed: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    results = checks.check_quantize_low_bits(w, bits, convrot_groupsize, scale_groupsize, codebook)
    if seed > 0:
        raise RuntimeError("stochastic rounding needs the native CPU kernels")
    codes, scales, group_scales = (result.empty(w) for result in results)
    search = low_bits.Search(bits, codebook, w.device)
    for rows in _pieces(w, _piece_rows(w) // 16 + 1):  # each value has 16 candidates' errors
        values = rotate(w[rows].float(), convrot_groupsize)
        scales[rows] = _find_scales(values)[:, 0]
        groups = (values / scales[rows, None]).nan_to_num_(0.0).unflatten(1, (-1, scale_groupsize))
        codes[rows], group_scales[rows] = search.encode(groups)
    return codes, scales, group_scales


def dequantize(
    weight: Tensor,
    weight_scale: Tensor,
    convrot_groupsize: int = 0,
    group_scale: Tensor | None = None,
    codebook: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    bits: int = 8,
) -> Tensor:
    w = checks.check_dequantize(
        weight,
        weight_scale,
        convrot_groupsize,
        group_scale,
        codebook,
        out_dtype=out_dtype,
        bits=bits,
    ).empty(weight)
    if w.numel() == 0:
        return w
    if group_scale is not None:
        weight = _as_int8(weight, group_scale, codebook, bits)
    groups = weight_scale.shape[1] if weight_scale.dim() == 2 else 1
    scales = weight_scale.float().reshape(-1, groups, 1).expand(len(w), groups, 1)
    for rows in _pieces(w):
        values = weight[rows].unflatten(1, (groups, -1)) * scales[rows]
        w[rows] = rotate(values.flatten(1), convrot_groupsize)
    return w
