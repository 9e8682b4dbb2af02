"""Which back end serves."""

import logging
import os
from functools import cache

import torch

from .loading import build_command, has_stable_abi, library_objection, load_cpu_library

logger = logging.getLogger("comfy_int8")

FALLBACK = "torch"
_NAMES = ("cuda", "amx", "avx512_vnni", "avx_vnni", "avx2", "neon_i8mm", "neon", "portable")
# The kernel families that passed on each card tested so far. ops/cuda.py fills it in.
cuda_families: dict[torch.device, frozenset[str]] = {}


def forced_backend() -> str:
    return os.environ.get("COMFY_INT8_BACKEND", "").strip().lower()


@cache
def cuda_is_wanted() -> bool:
    return (
        forced_backend() in ("", "cuda")
        and torch.version.cuda is not None
        and torch.cuda.is_available()
        and library_objection("cuda") is None
    )


def cpu_objections() -> dict[str, str]:
    """Each CPU back end of the library, best first, with the reason why it cannot serve, if any."""
    fields = torch.ops.int8._cpu_backends() if hasattr(torch.ops.int8, "_cpu_backends") else []
    return dict(zip(fields[::2], fields[1::2], strict=True))


def _native_names() -> list[str]:
    return [name for name, objection in cpu_objections().items() if not objection]


def cpu_backend() -> str:
    """The back end that serves CPU tensors."""
    return torch.ops.int8._cpu_backend() if _native_names() else FALLBACK


def backends() -> list[str]:
    """The back ends usable in this process, best first. A forced or selected one leads its device's."""
    cuda = cuda_is_wanted() and (not cuda_families or any(cuda_families.values()))
    return ["cuda"] * cuda + [
        *sorted(_native_names(), key=lambda name: name != cpu_backend()),
        FALLBACK,
    ]


def select_backend(name: str) -> None:
    """Makes a native CPU back end serve every thread. Only `COMFY_INT8_BACKEND` can force `torch`."""
    if name in (backends()[0], cpu_backend()):
        return
    if name not in _native_names():
        why = f" ({cpu_objections()[name]})" if name in cpu_objections() else ""
        raise ValueError(
            f"cannot switch to the back end {name!r}{why}; those usable here are {', '.join(backends())}"
            f" ({FALLBACK} only through COMFY_INT8_BACKEND)"
        )
    torch.ops.int8._cpu_backend(name)


def load_native(overrides: torch.library.Library) -> None:
    """Loads the library unless the operators exist already, and applies `COMFY_INT8_BACKEND`."""
    forced = forced_backend()
    if forced != FALLBACK and not hasattr(torch.ops.int8, "linear") and (why := load_cpu_library()):
        advice = f". To build it, run: {build_command('cpu')}" if has_stable_abi() else ""
        logger.warning("comfy-int8 runs on its slower PyTorch fallback: %s%s", why, advice)
        if hasattr(torch.ops.int8, "_cpu_backends"):
            # It cannot be unloaded. This way every copy of the package finds no back end in it.
            overrides.impl("_cpu_backends", list, "CompositeImplicitAutograd")
    for name, objection in cpu_objections().items():
        if "known-answer" in objection:
            logger.warning("The %s back end %s; %s serves", name, objection, cpu_backend())
    if forced:
        try:
            select_backend(forced)
        except ValueError as error:
            if forced not in _NAMES:
                raise ValueError(f"COMFY_INT8_BACKEND: {error}") from None
            logger.warning("COMFY_INT8_BACKEND: %s. %s serves", error, backends()[0])
