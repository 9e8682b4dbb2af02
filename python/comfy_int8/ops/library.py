"""Registers the operators' schemas, fallbacks, shape functions and gradients with PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import attention, attention_checks, checks, convolution, cuda, gradients, reference
from .backends import FALLBACK, cpu_backend, load_native
from .loading import INTERFACE, SCHEMAS, library_path

_ANY_DEVICE = "CompositeExplicitAutograd"
_LEFT_TO_PYTORCH_ON_CUDA = (
    "attention",
    "_causal_conv",
    "_modulate",
    "_quantize_low_bits",
    "_window_attention",
)
_registrations: list[torch.library.Library] = []  # they end when their library is collected


def _with_one_weight(multi_linear: Callable[..., Any]) -> Callable[..., Any]:
    def linear(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        convrot_groupsize: int = 0,
        norm_weight: Tensor | None = None,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
        group_scale: Tensor | None = None,
        codebook: Tensor | None = None,
        **options: Any,
    ) -> Any:
        fused = bias, convrot_groupsize, norm_weight, residual, residual_scale
        lists = map(gradients.as_list, (group_scale, codebook))
        return multi_linear(x, [weight], [scale], *fused, *lists, **options)

    return linear


def _shape_function(check: Callable[..., Any]) -> Callable[..., Any]:
    def empty_results(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = check(first, *args, **kwargs)
        if isinstance(found, checks.Result):
            return found.empty(first)
        return tuple(result.empty(first) for result in found)

    return empty_results


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(first.device.type, enabled=False):
            return function(first, *args, **kwargs)

    return kernel


# Each operator's fallback and check.
OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "linear": (
        _with_one_weight(reference.multi_linear),
        _with_one_weight(checks.check_multi_linear),
    ),
    "multi_linear": (reference.multi_linear, checks.check_multi_linear),
    "quantize": (reference.quantize, checks.check_quantize),
    "dequantize": (reference.dequantize, checks.check_dequantize),
    "attention": (attention.scaled_dot_product, attention_checks.check_scaled_dot_product),
    "_attention": (attention.attention, attention_checks.check_attention),
    "_window_attention": (attention.window_attention, attention_checks.check_window_attention),
    "_modulate": (reference.modulate, checks.check_modulate),
    "_quantize_low_bits": (reference.quantize_low_bits, checks.check_quantize_low_bits),
    "_causal_conv": (convolution.causal_conv, checks.check_causal_conv),
}


def register() -> None:
    """Does nothing if another copy of this package, such as the node pack's, came first."""
    if hasattr(torch.ops.int8, "linear") and not hasattr(torch.ops.int8, INTERFACE):
        raise ImportError(
            "torch.ops.int8 is taken by another version of comfy-int8, or by another library. "
            "Bring the node pack and the installed package to one version, or remove one of them"
        )
    if hasattr(torch.ops.int8, "multi_linear") and torch._C._dispatch_has_kernel_for_dispatch_key(
        "int8::multi_linear", _ANY_DEVICE
    ):
        return
    library = torch.library.Library("int8", "FRAGMENT")
    _registrations.append(library)
    load_native(library)
    native = hasattr(torch.ops.int8, "linear")
    if not native:  # owning the namespace keeps a library that is loaded later from defining it too
        library = torch.library.Library("int8", "DEF")
        _registrations.append(library)
    for schema in SCHEMAS:
        if not hasattr(torch.ops.int8, schema.partition("(")[0]):
            library.define(schema)
    for name, (fallback, check) in OPERATORS.items():
        library.impl(name, _without_autocast(fallback), _ANY_DEVICE)
        if native and cpu_backend() == FALLBACK:  # the library, or each back end, failed its test
            library.impl(name, _without_autocast(fallback), "CPU")
        if library_path("cuda").is_file() and name not in _LEFT_TO_PYTORCH_ON_CUDA:
            library.impl(name, cuda.kernel(name, _without_autocast(fallback)), "CUDA")
        torch.library.register_fake(f"int8::{name}", _shape_function(check), lib=library)
    for name in ("linear", "multi_linear", "quantize", "dequantize", "_quantize_low_bits"):
        # Codes and scales are constants: nothing is differentiated through them.
        wrap = gradients.differentiable if "linear" in name else gradients.below_autograd
        library.impl(name, wrap(getattr(torch.ops.int8, name).default), "Autograd")
    smooth = _without_autocast(attention.scaled_dot_product)
    library.impl(
        "attention",
        gradients.straight_through(torch.ops.int8.attention.default, smooth),
        "Autograd",
    )
