"""Loads the native library, and says which back end serves."""

import logging
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch

logger = logging.getLogger("comfy_int8")

FALLBACK = "torch"
_PACKAGE = Path(__file__).parents[1]
# The kernel families that passed on each card tested so far. ops/cuda.py fills it in.
cuda_families: dict[torch.device, frozenset[str]] = {}


def library_path(device: str) -> Path:
    name = {"win32": "comfy_int8_{}.dll", "darwin": "libcomfy_int8_{}.dylib"}.get(
        sys.platform, "libcomfy_int8_{}.so"
    )
    return _PACKAGE / name.format(device)


def _forced() -> str:
    return os.environ.get("COMFY_INT8_BACKEND", "").strip().lower()


def _has_stable_abi() -> bool:
    return torch.__version__ >= "2.10.0.dev0"


@cache
def cuda_is_wanted() -> bool:
    return (
        _forced() in ("", "cuda")
        and _has_stable_abi()
        and library_path("cuda").is_file()
        and torch.version.cuda is not None
        and torch.cuda.is_available()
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


def build_advice() -> str:
    """The one command that builds the native library."""
    script = _PACKAGE.parents[1] / "install.py"
    words = [str(script)] if script.is_file() else ["-m", "pip", "install", "-U", "comfy-int8"]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([sys.executable, *words])


def _load_library() -> str | None:
    """Returns why the library did not load, if it did not."""
    if not _has_stable_abi():
        return f"the native kernels need torch 2.10 or later, and this is {torch.__version__}"
    if not library_path("cpu").is_file():
        return f"the native library is not built. To build it, run: {build_advice()}"
    try:
        torch.ops.load_library(str(library_path("cpu")))
    except OSError as error:
        cause = error.__cause__ or error
        return f"the native library does not load ({cause}). To rebuild it, run: {build_advice()}"
    return None


def load_native() -> None:
    """Loads the library unless the operators exist already, and applies `COMFY_INT8_BACKEND`."""
    forced = _forced()
    if forced != FALLBACK and not hasattr(torch.ops.int8, "linear") and (why := _load_library()):
        logger.warning("comfy-int8 runs on its slower PyTorch fallback: %s", why)
    for name, objection in cpu_objections().items():
        if "known-answer" in objection:
            logger.warning("The %s back end %s; %s serves", name, objection, cpu_backend())
    if forced:
        try:
            select_backend(forced)
        except ValueError as error:
            raise ValueError(f"COMFY_INT8_BACKEND: {error}") from None
