"""ComfyUI's attention functions on our operator."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...python.comfy_int8.ops.attention import scaled_dot_product
from ...python.comfy_int8.ops.attention_checks import check_scaled_dot_product
from .base import Patch, is_plain

OVERRIDE = "optimized_attention_override"
_ARGUMENT = "optimized_attention"


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    low_precision_attention: bool = True,
    transformer_options: object = None,
    _inside_attn_wrapper: bool = False,
) -> Callable[[], Tensor]:
    """Checks a call, and returns the work. The parameters are all that we know of."""
    if not all(map(is_plain, (q, k, v))) or q.dim() != (4 if skip_reshape else 3):
        raise TypeError("these are not float tensors on the CPU")
    if not skip_reshape:
        size = q.shape[2] // heads
        q, k, v = (part.unflatten(2, (-1, size)).transpose(1, 2) for part in (q, k, v))
    if mask is not None:
        if mask.dtype == torch.bool and mask.dim() < 4:
            raise TypeError("ComfyUI's own functions disagree on what such a mask means")
        mask = mask[:, None] if mask.dim() == 3 else mask
    check_scaled_dot_product(q, k, v, mask)

    def run() -> Tensor:
        if low_precision_attention:
            y = torch.ops.int8.attention.default(q, k, v, mask, False, scale)
        else:  # as audio models ask. This is still faster than ComfyUI's default for the CPU.
            y = scaled_dot_product(q, k, v, mask, False, scale)
        return y if skip_output_reshape else y.transpose(1, 2).flatten(2)

    return run


def attention(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """What `optimized_attention_override` holds."""
    try:
        run = _attend(*args, **kwargs)
    except (TypeError, RuntimeError):
        return stock(*args, **kwargs)
    return run()


def _takes_attention(module: nn.Module) -> bool:
    return _ARGUMENT in _parameters(type(module).forward)


@cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class AttentionPatch(Patch):
    """Text encoders have no override. They hand the function down to the module that calls it."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return _takes_attention(module) and sum(map(_takes_attention, module.modules())) == 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        place = _parameters(type(self.module).forward).index(_ARGUMENT)
        if place < len(args):
            args = (*args[:place], partial(attention, args[place]), *args[place + 1 :])
        elif kwargs.get(_ARGUMENT):
            kwargs[_ARGUMENT] = partial(attention, kwargs[_ARGUMENT])
        return self.stock(*args, **kwargs)
