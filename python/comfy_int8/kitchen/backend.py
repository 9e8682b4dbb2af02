"""Registers our back end with comfy-kitchen, and decides which calls it takes."""

import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..ops import cpu_backend, cuda
from . import floats, low_bits, weights
from .calls import Arguments

NAME = "comfy_int8"
_CALLS = weights.CALLS | low_bits.CALLS | floats.CALLS

# The families of CUDA kernels that have been tested on a card, each with those of comfy-kitchen's back
# ends that it beat there. benchmarks/gpu.py prints the entries. Only these take comfy-kitchen's calls.
CUDA_WINS: dict[str, set[str]] = {}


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
    weight = next((given[key] for key in ("weight", "q", "x") if key in given), None)
    x = given["x"] if "weight_scale" in given else None
    return _cuda_objection(weight, x) if weight is not None and weight.is_cuda else None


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
