"""What all patches share: the stock method, and a first check against it."""

import logging
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ...python.comfy_int8.ops.checks import FLOAT_DTYPES

logger = logging.getLogger("comfy_int8")
INT8_AGREEMENT = 0.1  # INT8 errs by a few hundredths at most, and a misread layer by far more


class Patch:
    method = "forward"

    def __init__(self, module: nn.Module, trials: "Trials") -> None:
        self.module: Any = module
        self._trials = trials

    def is_trusted(self, kind: object, agrees: Callable[[], bool]) -> bool:
        """`agrees` runs only for the first patch of its kind in the model."""
        return self._trials.passes(kind, self.module, agrees)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)


def class_name(module: nn.Module) -> str:
    """In full. A subclass has another, and may compute something else."""
    return f"{type(module).__module__}.{type(module).__name__}"


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it now would run only its own `forward`, or our patch for that."""
    forward = module.forward
    is_known = (
        isinstance(forward, Patch) or getattr(forward, "__func__", None) is type(module).forward
    )
    return is_known and not (module._forward_hooks or module._forward_pre_hooks)


def is_plain(x: object) -> TypeGuard[Tensor]:
    """Whether our CPU kernels can take this input, and no gradient is wanted."""
    return type(x) is Tensor and x.is_cpu and x.dtype in FLOAT_DTYPES and not x.requires_grad


def is_close(ours: Tensor, stock: Tensor, tolerance: float) -> bool:
    if (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
        return False
    return bool((ours.float() - stock).norm() <= tolerance * stock.float().norm())


def probe(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Random values that leave the workflow's own random numbers alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)


class Trials:
    """Remembers which kinds of patch have agreed with stock ComfyUI."""

    def __init__(self) -> None:
        self._passed: dict[object, bool] = {}

    def passes(self, kind: object, module: nn.Module, agrees: Callable[[], bool]) -> bool:
        if kind not in self._passed:
            try:
                self._passed[kind] = agrees()
            except (
                AttributeError,
                IndexError,
                KeyError,
                RuntimeError,
                TypeError,
                ValueError,
            ) as error:
                logger.debug("comfy-int8: a trial failed", exc_info=error)
                self._passed[kind] = False
            if not self._passed[kind]:
                logger.warning(
                    "comfy-int8: this ComfyUI's %s does not work as expected, so it is left as it is",
                    type(module).__name__,
                )
        return self._passed[kind]
