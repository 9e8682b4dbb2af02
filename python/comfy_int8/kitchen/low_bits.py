"""comfy-kitchen's calls on weights of 3 to 6 bits, which it names W4A8."""

from typing import Any

import torch
from torch import Tensor

from ..ops import checks
from ..quantized import QuantizedWeight, TensorWiseINT8Layout
from ..quantized.weight import default_codebook
from .calls import FUSED_KEYS, Arguments, Call, fused_options, seed_of


def low_bit_weight(given: Arguments) -> QuantizedWeight:
    """From comfy-kitchen's keywords. Raises a RuntimeError for a variant that we do not serve."""
    codes, group_scale, size = given["qdata"], given["s_rel"], given.get("group_size", 16)
    k = group_scale.shape[-1] * size if group_scale.dim() == codes.dim() == 2 else 0
    if k <= 0 or codes.shape[1] * 8 % k or codes.shape[1] >= k:
        raise RuntimeError(f"qdata of {list(codes.shape)} does not fit s_rel")
    bits = codes.shape[1] * 8 // k
    try:
        layout = TensorWiseINT8Layout(given.get("convrot_groupsize", 256), size, bits=bits)
    except ValueError as error:
        raise RuntimeError(str(error)) from error
    weight = QuantizedWeight(layout, codes, given["s_channel"], group_scale, given.get("codebook"))
    checks.check_dequantize(
        codes, weight.scale, layout.convrot_groupsize, group_scale, weight.codebook, bits=bits
    )
    return weight


def _check_on_cpu(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise RuntimeError("fewer than 8 bits are served only on the CPU")


def _check_weight(given: Arguments) -> None:
    _check_on_cpu(low_bit_weight(given).codes)


def _linear(**given: Any) -> Tensor:
    return low_bit_weight(given).linear(given["x"], **fused_options(given))


def _check_linear(given: Arguments) -> None:
    weight = low_bit_weight(given)
    _check_on_cpu(weight.codes)
    checks.check_multi_linear(
        *(given["x"], [weight.codes], [weight.scale]),
        group_scales=[given["s_rel"]],
        bits=weight.layout.bits,
        **fused_options(given),
    )


def _dequantize(**given: Any) -> Tensor:
    return low_bit_weight(given).dequantize(given.get("output_dtype", torch.bfloat16))


def _quantize_call(given: Arguments) -> tuple[Tensor, int, int, int, Tensor | None]:
    w, bits = given["weight"], given.get("bits", 4)
    codebook = None
    if bits == 3 or (bits == 4 and given.get("codebook", True)):
        codebook = given.get("codebook_tensor")
        codebook = default_codebook(bits, w.device) if codebook is None else codebook.to(w.device)
    return (
        w.detach(),
        bits,
        given.get("convrot_groupsize", 256),
        given.get("group_size", 16),
        codebook,
    )


def _quantize(**given: Any) -> tuple[Tensor, Tensor, Tensor, None, Tensor | None]:
    call = _quantize_call(given)
    codes, scale, group_scale = torch.ops.int8._quantize_low_bits(*call, seed_of(given))
    return codes, group_scale.view(torch.float8_e4m3fn), scale, None, call[-1]


def _check_quantize(given: Arguments) -> None:
    if not given.get("symmetric", True):
        raise RuntimeError("symmetric=False is not supported")
    if (dtype := given.get("scale_dtype", torch.float8_e4m3fn)) != torch.float8_e4m3fn:
        raise RuntimeError(f"a scale_dtype of {dtype} is not supported")
    w, *_, codebook = call = _quantize_call(given)
    _check_on_cpu(w)
    checks.check_quantize_low_bits(*call)
    if codebook is not None and not (codebook.diff() >= 0).all():
        raise RuntimeError("a codebook_tensor that does not ascend is not supported")


_WEIGHT_KEYS = "qdata s_rel s_channel codebook group_size convrot_groupsize"
CALLS: dict[str, Call] = {
    "w4a8_int8_linear": (_linear, _check_linear, f"x {_WEIGHT_KEYS} {FUSED_KEYS}"),
    "dequantize_w4a8_int8_weight": (_dequantize, _check_weight, f"{_WEIGHT_KEYS} output_dtype"),
    "quantize_w4a8_int8_weight": (
        _quantize,
        _check_quantize,
        "weight group_size convrot_groupsize symmetric scale_dtype codebook codebook_tensor "
        "stochastic_rounding bits scale_search",
    ),
}
