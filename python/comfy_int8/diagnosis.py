"""Which back end serves, why each faster one does not, and what would change that."""

import os
import platform
import sys
from typing import NamedTuple

import torch

from .ops import backends, cpu_backend
from .ops.backends import FALLBACK, cpu_objections, forced_backend
from .ops.cuda import ESSENTIAL, passed_families
from .ops.loading import (
    build_command,
    has_stable_abi,
    library_objection,
    library_path,
    python_command,
)


class Finding(NamedTuple):
    backend: str
    state: str
    fix: str = ""


def _forced(name: str) -> Finding:
    unset = "set COMFY_INT8_BACKEND=" if sys.platform == "win32" else "unset COMFY_INT8_BACKEND"
    return Finding(name, f"not used: COMFY_INT8_BACKEND is {forced_backend()}", unset)


def _without_library(name: str, device: str) -> Finding:
    upgrade = python_command("-m", "pip", "install", "-U", "torch>=2.10")
    fix = build_command(device) if has_stable_abi() else upgrade
    return Finding(
        name,
        f"not used: {library_objection(device) or 'another copy of this package came first'}",
        fix,
    )


def _cuda() -> Finding:
    if torch.version.cuda is None or not torch.cuda.is_available():
        return Finding("cuda", "not used: this torch sees no NVIDIA GPU")
    if forced_backend() not in ("", "cuda"):
        return _forced("cuda")
    if library_objection("cuda"):
        return _without_library("cuda", "cuda")
    if passed_families(torch.device("cuda", torch.cuda.current_device())) >= ESSENTIAL:
        return Finding("cuda", f"in use on {torch.cuda.get_device_name()}")
    return Finding(
        "cuda",
        "not used: it does not load, or failed its known-answer test; the log says which",
        build_command("cuda"),
    )


def _cpu(name: str, objection: str) -> Finding:
    if objection:
        return Finding(name, f"not used: {objection}")
    if name == cpu_backend():
        return Finding(name, "in use")
    order = list(cpu_objections())
    if order.index(name) > order.index(cpu_backend()):
        return Finding(name, "usable, but slower")
    if forced_backend() == cpu_backend():
        return _forced(name)
    return Finding(name, "not used: another was selected", f"comfy_int8.select_backend({name!r})")


def findings() -> list[Finding]:
    """One for each back end, best first."""
    cpu = [_cpu(*item) for item in cpu_objections().items()]
    if not cpu:
        cpu = [
            _forced("native CPU")
            if forced_backend() == FALLBACK
            else _without_library("native CPU", "cpu")
        ]
    fallback = "in use" if cpu_backend() == FALLBACK else "serves other devices"
    return [_cuda(), *cpu, Finding(FALLBACK, fallback)]


def diagnose() -> str:
    """The report of `comfy-int8 doctor`."""
    found = findings()
    lines = [
        f"Active back end: {backends()[0]}",
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"{platform.system()} {platform.machine()}, "
        f"{torch.get_num_threads()} threads of {os.cpu_count()} CPUs",
        f"Package: {library_path('cpu').parent}",
        "",
    ]
    for finding in found:
        lines.append(f"{finding.backend:12} {finding.state}")
        lines += [f"{'':12} fix: {finding.fix}"] * bool(finding.fix)
    return "\n".join(lines)
