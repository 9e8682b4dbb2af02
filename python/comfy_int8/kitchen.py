"""Serves comfy-kitchen's INT8 calls, so that every INT8 model in ComfyUI runs on our kernels."""

import math
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .ops import checks, cpu_backend, cuda

NAME = "comfy_int8"
_DTYPE_CODES = (torch.float32, torch.float16, torch.bfloat16)
Arguments = Mapping[str, Any]

# The families of CUDA kernels that have been tested on a card, each with those of comfy-kitchen's back
# ends that it beat there. benchmarks/gpu.py prints the entries. Only these take comfy-kitchen's calls.
CUDA_WINS: dict[str, set[str]] = {}


def _linear_call(given: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """comfy-kitchen's keywords as the arguments of our operator."""
    act = None if given.get("input_act") == "none" else given.get("input_act")
    residual = given.get("residual")
    return (
        given["weight_scale"].reshape(-1),
        given.get("bias"),
        given.get("convrot_groupsize", 256) if given.get("convrot") else 0,
        given.get("input_act_weight") if act == "rms_norm" else None,
        residual,
        None if residual is None else given.get("residual_scale"),
    ), {
        "out_dtype": given.get("out_dtype") or torch.bfloat16,
        "input_act": act,
        "norm_eps": given.get("input_act_eps") or 0.0,
    }


def _int8_linear(**given: Any) -> Tensor:
    rest, options = _linear_call(given)
    return torch.ops.int8.linear(given["x"], given["weight"], *rest, **options)


def _check_linear(given: Arguments) -> None:
    (scale, *rest), options = _linear_call(given)
    checks.check_multi_linear(given["x"], [given["weight"]], [scale], *rest, **options)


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
    weight: Tensor,
    group_size: int,
    stochastic_rounding: int | None = 0,
    per_tensor: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """After a LoRA, ComfyUI asks for stochastic rounding, or small changes would be rounded away."""
    if (stochastic_rounding or 0) > 0:
        seed = (stochastic_rounding or 0) % (2**63 - 1) or 1
        return torch.ops.int8._quantize_stochastic(weight.detach(), group_size, 0, per_tensor, seed)
    return torch.ops.int8.quantize(weight, group_size, per_tensor=per_tensor)


def _quantize_rows(
    x: Tensor, stochastic_rounding: int | None = 0, **_: Any
) -> tuple[Tensor, Tensor]:
    return _quantize(x, 0, stochastic_rounding)


def _quantize_tensor(
    x: Tensor, scale: object = None, stochastic_rounding: int | None = 0, **_: Any
) -> tuple[Tensor, Tensor]:
    return _quantize(x, 0, stochastic_rounding, per_tensor=True)


def _check_quantize(given: Arguments) -> None:
    w, scale = given["weight" if "weight" in given else "x"], given.get("scale")
    if scale is not None and not (isinstance(scale, str) and scale == "recalculate"):
        raise RuntimeError("a given scale is not supported")
    if given.get("stochastic_rounding") and not w.is_cpu:
        raise RuntimeError("stochastic rounding is supported only on the CPU")
    checks.check_quantize(w, given.get("group_size", 0))


# For each call: what serves it, what checks it, and the keywords that those two understand.
_DEQUANTIZE_KEYS = "q scale group_size output_dtype_code"
_CALLS: dict[str, tuple[Callable[..., Any], Callable[[Arguments], None], str]] = {
    "int8_linear": (
        _int8_linear,
        _check_linear,
        "x weight weight_scale bias out_dtype convrot convrot_groupsize input_act "
        "input_act_weight input_act_eps residual residual_scale",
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


def _cuda_objection(weight: Tensor, x: Tensor | None) -> str | None:
    from comfy_kitchen.registry import registry

    # ComfyUI disables comfy-kitchen's own CUDA back end on builds of torch before CUDA 13.
    rival = next(
        name
        for name in registry._priority
        if name in ("cuda", "triton", "eager") and registry.is_available(name)
    )
    if x is not None:
        family = cuda.family_for(weight, math.prod(x.shape[:-1]))
    else:
        family = "weights" if cuda.passed_families(weight.device) else None
    return (
        None
        if family and rival in CUDA_WINS.get(family, ())
        else f"{family} is not known to beat {rival}"
    )


def _objection(check: Callable[[Arguments], None], known: set[str], given: Arguments) -> str | None:
    """Why a call is left to the next back end, if it is."""
    for key, value in given.items():
        if isinstance(value, Tensor) and not (value.is_cpu or (value.is_cuda and CUDA_WINS)):
            return f"{key} is on {value.device}"
        if key not in known and (isinstance(value, Tensor) or value):
            return f"{key} is not supported"
    try:
        check(given)
    except (RuntimeError, KeyError) as error:
        return str(error)
    weight = next(given[key] for key in ("weight", "q", "x") if key in given)
    x = given["x"] if "weight_scale" in given else None
    return _cuda_objection(weight, x) if weight.is_cuda else None


def serves_kitchen() -> bool:
    registry = getattr(sys.modules.get("comfy_kitchen.registry"), "registry", None)
    return registry is not None and registry.is_available(NAME)


def register_kitchen_backend(enabled: bool = True) -> bool:
    """Puts our kernels first in comfy-kitchen's list, or with `enabled=False` turns them off.

    Returns whether they now serve. They do not without the native library.
    """
    from comfy_kitchen.constraints import FunctionConstraints, ValidationResult
    from comfy_kitchen.registry import registry

    if not enabled or cpu_backend() == "torch":
        registry.disable(NAME)
        return False

    def constraints(check: Callable[[Arguments], None], keywords: str) -> Any:
        known = set(keywords.split())

        def rule(given: Arguments) -> Any:
            why = _objection(check, known, given)
            return ValidationResult.fail(NAME, why) if why else ValidationResult.ok()

        return FunctionConstraints(call_rules=(rule,))

    registry.register(
        NAME,
        SimpleNamespace(**{name: serve for name, (serve, *_) in _CALLS.items()}),
        {name: constraints(check, keywords) for name, (_, check, keywords) in _CALLS.items()},
    )
    registry.enable(NAME)
    # The order differs between releases and platforms, and has no public reader.
    registry.set_priority([NAME, *(name for name in registry._priority if name != NAME)])
    return True
