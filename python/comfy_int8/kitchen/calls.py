"""How one of comfy-kitchen's calls is described, and the keywords that several share."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

Arguments = Mapping[str, Any]
# What serves a call; what raises a RuntimeError if we should decline it; and the keywords that those
# two understand.
Call = tuple[Callable[..., Any], Callable[[Arguments], None], str]

FUSED_KEYS = "bias out_dtype input_act input_act_weight input_act_eps residual residual_scale"


def fused_options(given: Arguments) -> dict[str, Any]:
    """Those keywords of a linear call, as our operator takes them."""
    act = None if given.get("input_act") == "none" else given.get("input_act")
    residual = given.get("residual")
    return {
        "bias": given.get("bias"),
        "norm_weight": given.get("input_act_weight") if act == "rms_norm" else None,
        "residual": residual,
        "residual_scale": None if residual is None else given.get("residual_scale"),
        "out_dtype": given.get("out_dtype") or torch.bfloat16,
        "input_act": act,
        "norm_eps": given.get("input_act_eps") or 0.0,
    }


def seed_of(given: Arguments) -> int:
    """After a LoRA, ComfyUI asks for stochastic rounding, or small changes would be rounded away."""
    seed = given.get("stochastic_rounding") or 0
    return seed % (2**63 - 1) or 1 if seed > 0 else 0
