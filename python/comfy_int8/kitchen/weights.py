"""comfy-kitchen's calls on INT8 weights: the linear layer, and quantising and dequantising."""

from typing import Any

import torch
from torch import Tensor

from ..ops import checks
from .calls import FUSED_KEYS, Arguments, Call, fused_options, seed_of

_DTYPE_CODES = (torch.float32, torch.float16, torch.bfloat16)


def _linear_options(given: Arguments) -> dict[str, Any]:
    rotation = given.get("convrot_groupsize", 256) if given.get("convrot") else 0
    return {"convrot_groupsize": rotation, **fused_options(given)}


def _int8_linear(**given: Any) -> Tensor:
    scale = given["weight_scale"].reshape(-1)
    return torch.ops.int8.linear(given["x"], given["weight"], scale, **_linear_options(given))


def _check_linear(given: Arguments) -> None:
    scale = given["weight_scale"].reshape(-1)
    checks.check_multi_linear(given["x"], [given["weight"]], [scale], **_linear_options(given))


def _dequantize(
    q: Tensor, scale: Tensor, output_dtype_code: int, group_size: int = 0, **_: Any
) -> Tensor:
    return torch.ops.int8.dequantize(
        q, scale, group_size, out_dtype=_DTYPE_CODES[output_dtype_code]
    )


def _check_dequantize(given: Arguments) -> None:
    scale = given["scale"]
    # comfy-kitchen spreads any other shape over the columns.
    if scale.numel() != 1 and scale.shape[1:] != (1,):
        raise RuntimeError(f"scale must be a scalar or [N, 1], got {list(scale.shape)}")
    checks.check_dequantize(given["q"], scale, given.get("group_size", 0))


def _embedding(q: Tensor, scale: Tensor, indices: Tensor, **given: Any) -> Tensor:
    rows = indices.reshape(-1)
    scale = scale if scale.numel() == 1 else scale.index_select(0, rows)
    return _dequantize(q.index_select(0, rows), scale, **given).view(*indices.shape, q.shape[1])


def _quantize(
    weight: Tensor, group_size: int, per_tensor: bool = False, **given: Any
) -> tuple[Tensor, Tensor]:
    if seed := seed_of(given):
        return torch.ops.int8._quantize_stochastic(weight.detach(), group_size, 0, per_tensor, seed)
    return torch.ops.int8.quantize(weight, group_size, per_tensor=per_tensor)


def _quantize_rows(x: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    return _quantize(x, 0, **given)


def _quantize_tensor(x: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    return _quantize(x, 0, per_tensor=True, **given)


def _check_quantize(given: Arguments) -> None:
    w, scale = given["weight" if "weight" in given else "x"], given.get("scale")
    if scale is not None and not (isinstance(scale, str) and scale == "recalculate"):
        raise RuntimeError("a given scale is not supported")
    if given.get("stochastic_rounding") and not w.is_cpu:
        raise RuntimeError("stochastic rounding is supported only on the CPU")
    checks.check_quantize(w, given.get("group_size", 0))


_DEQUANTIZE_KEYS = "q scale group_size output_dtype_code"
CALLS: dict[str, Call] = {
    "int8_linear": (
        _int8_linear,
        _check_linear,
        f"x weight weight_scale convrot convrot_groupsize {FUSED_KEYS}",
    ),
    "dequantize_int8_simple_dtype": (_dequantize, _check_dequantize, _DEQUANTIZE_KEYS),
    "dequantize_int8_convrot_weight_dtype": (_dequantize, _check_dequantize, _DEQUANTIZE_KEYS),
    "dequantize_int8_embedding": (_embedding, _check_dequantize, _DEQUANTIZE_KEYS + " indices"),
    "quantize_int8_convrot_weight": (
        _quantize,
        _check_quantize,
        "weight group_size stochastic_rounding",
    ),
    "quantize_int8_rowwise": (_quantize_rows, _check_quantize, "x stochastic_rounding"),
    "quantize_int8_tensorwise": (_quantize_tensor, _check_quantize, "x scale stochastic_rounding"),
}
