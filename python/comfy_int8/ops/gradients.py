"""The operators' derivatives: those of the same work in floats, with frozen weights."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .reference import activate, rotate


def as_list(tensors: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    """An argument of `linear` or of `multi_linear`."""
    return [tensors] if isinstance(tensors, Tensor) else list(tensors or ())


class _Call:
    """One call's constants. Only the input, the bias and the fused tensors have derivatives."""

    def __init__(self, lists: Sequence[Any], rotation: int, options: dict[str, Any]) -> None:
        """`lists` has the weights, and then their scales, group scales and codebooks."""
        weights, *others = map(as_list, lists)
        padded: Iterable[Sequence[Tensor | None]] = (own or [None] * len(weights) for own in others)
        self.constants = [t for own in zip(weights, *padded, strict=True) for t in own]
        self.rotation, self.options = rotation, options

    def float_weight(self, constants: Sequence[Any]) -> Tensor:
        """The matrix by which the unrotated input is, in effect, multiplied."""

        def one(w: Tensor, scale: Tensor | None, *tables: Tensor | None) -> Tensor:
            if scale is None:
                return rotate(w.detach().float(), self.rotation)
            bits = self.options.get("bits", 8)
            return torch.ops.int8.dequantize(w, scale.detach(), self.rotation, *tables, bits=bits)

        return torch.cat([one(*constants[i : i + 4]) for i in range(0, len(constants), 4)])

    def prologue(self, x: Tensor, norm_weight: Tensor | None = None) -> Tensor:
        act, eps = self.options.get("input_act"), self.options.get("norm_eps", 1e-6)
        return activate(x.float(), act, norm_weight, eps)

    def smooth(self, x: Tensor, *others: Tensor | None) -> Tensor:
        """The dequantised layer, in operators that PyTorch differentiates in every mode."""
        bias, norm_weight, residual, gain = others
        y = self.prologue(x, norm_weight) @ self.float_weight(self.constants).t()
        y = y if bias is None else y + bias
        y = y if gain is None else y * gain
        return y if residual is None else y + residual


class _Backward(torch.autograd.Function):
    """Keeps only the codes between the two passes, and never the dequantised weight."""

    @staticmethod
    def forward(ctx: Any, call: _Call, run: Callable[[], Tensor], *tensors: Tensor) -> Tensor:
        x, bias, norm_weight, _, gain = tensors
        ctx.call = call
        ctx.save_for_backward(x, bias, norm_weight, gain, *call.constants)
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, norm_weight, gain, *held = ctx.saved_tensors
        w = ctx.call.float_weight(held)
        wants_bias, _, wants_residual, wants_gain = ctx.needs_input_grad[3:]

        def sum_rows(rows: Tensor) -> Tensor:
            return rows.unsqueeze(0).flatten(0, -2).sum(0)

        primals = (x,) if norm_weight is None else (x, norm_weight)
        activated, pull_back = torch.func.vjp(ctx.call.prologue, *primals)[:2]
        inner = grad.float() if gain is None else grad.float() * gain
        grad_x, *grad_norm = pull_back(inner @ w)
        grad_gain = None
        if wants_gain:
            grad_gain = sum_rows(grad * (activated @ w.t() + (0 if bias is None else bias)))
        return (
            None,
            None,
            grad_x,
            sum_rows(inner) if wants_bias else None,
            grad_norm[0] if grad_norm else None,
            grad if wants_residual else None,
            grad_gain,
        )


def _is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _wants_derivatives(*arguments: Any) -> bool:
    return _is_forward_mode() or (
        torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
    )


def _with_derivatives(exact: Tensor, smooth: Tensor) -> Tensor:
    """The exact value, plus a zero that carries the derivatives."""
    return exact + (smooth - smooth.detach()).to(exact.dtype)


def below_autograd(operator: Callable[..., Any]) -> Callable[..., Any]:
    """The operator with constant results."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*args, **kwargs)

    return kernel


def straight_through(
    operator: Callable[..., Tensor], smooth: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """The operator's values with the derivatives of `smooth`, which runs only if they are wanted."""
    constant = below_autograd(operator)

    def kernel(*args: Any) -> Tensor:
        exact = constant(*args)
        return _with_derivatives(exact, smooth(*args)) if _wants_derivatives(*args) else exact

    return kernel


def differentiable(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What serves a linear operator under the dispatch key Autograd.

    `torch.library.register_autograd` has no forward mode, and gives zeros for it.
    """
    constant = below_autograd(operator)

    def kernel(
        x: Tensor,
        weights: Any,
        scales: Any,
        bias: Tensor | None = None,
        rotation: int = 0,
        norm_weight: Tensor | None = None,
        residual: Tensor | None = None,
        gain: Tensor | None = None,
        group_scales: Any = None,
        codebooks: Any = None,
        **options: Any,
    ) -> Tensor:
        def run() -> Tensor:
            fused = bias, rotation, norm_weight, residual, gain
            return constant(x, weights, scales, *fused, group_scales, codebooks, **options)

        tensors = (x, bias, norm_weight, residual, gain)
        if not _wants_derivatives(*tensors):
            return run()
        call = _Call((weights, scales, group_scales, codebooks), rotation, options)
        if not (_is_forward_mode() or torch._C._are_functorch_transforms_active()):
            return _Backward.apply(call, run, *tensors)
        exact = run()
        with torch.autocast(x.device.type, enabled=False):
            return _with_derivatives(exact, call.smooth(*tensors))

    return kernel
