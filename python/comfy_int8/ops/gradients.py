"""The gradients of `linear` and `multi_linear`: those of the dequantised layer, with frozen weights."""

from typing import Any

import torch
from torch import Tensor

from .reference import activate


def remember(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Tensor) -> None:
    x, weights, scales, bias, ctx.rotation, norm_weight, _, residual_scale = inputs
    ctx.listed = isinstance(weights, list)
    if not ctx.listed:
        weights, scales = [weights], [scales]
    ctx.count = len(weights)
    ctx.input_act = keyword_only_inputs["input_act"]
    ctx.norm_eps = keyword_only_inputs["norm_eps"]
    ctx.save_for_backward(x, bias, norm_weight, residual_scale, *weights, *scales)


def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, bias, norm_weight, residual_scale, *rest = ctx.saved_tensors
    weights, scales = rest[: ctx.count], rest[ctx.count :]
    # The dispatcher drops trailing arguments that have their default value.
    wanted = (*ctx.needs_input_grad, *[False] * 5)
    if scales:
        weights = [
            torch.ops.int8.dequantize(weight, scale.detach(), ctx.rotation)
            for weight, scale in zip(weights, scales, strict=True)
        ]
    w = torch.cat(weights).detach().float()

    def prologue(x: Tensor, norm_weight: Tensor | None = None) -> Tensor:
        return activate(x.float(), ctx.input_act, norm_weight, ctx.norm_eps)

    def sum_rows(rows: Tensor) -> Tensor:
        return rows.unsqueeze(0).flatten(0, -2).sum(0)

    primals = (x,) if norm_weight is None else (x, norm_weight)
    activated, pull_back = torch.func.vjp(prologue, *primals)[:2]
    inner = grad.float() if residual_scale is None else grad.float() * residual_scale
    grad_x, *grad_norm = pull_back(inner @ w)
    grad_scale = None
    if wanted[7]:
        grad_scale = sum_rows(grad * (activated @ w.t() + (0 if bias is None else bias)))
    return (
        grad_x,
        [None] * len(weights) if ctx.listed else None,
        [None] * len(scales) if ctx.listed else None,
        sum_rows(inner) if wanted[3] else None,
        None,
        grad_norm[0] if grad_norm else None,
        grad if wanted[6] else None,
        grad_scale,
    )[: len(ctx.needs_input_grad)]
