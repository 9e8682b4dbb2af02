"""Finds and loads the native libraries, and says what to do when that fails."""

import mmap
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[1]
SCHEMAS = Path(__file__).with_name("schemas.txt").read_text("ascii").splitlines()
# The first operator does nothing. Its number rises whenever Python needs more of the libraries.
INTERFACE = SCHEMAS[0].partition("(")[0]
_load_errors: dict[str, str] = {}


def library_path(device: str) -> Path:
    name = {"win32": "comfy_int8_{}.dll", "darwin": "libcomfy_int8_{}.dylib"}.get(
        sys.platform, "libcomfy_int8_{}.so"
    )
    return _PACKAGE / name.format(device)


def has_stable_abi() -> bool:
    return torch.__version__ >= "2.10.0.dev0"


def python_command(*words: str) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([sys.executable, *words])


def build_command(device: str) -> str:
    script = _PACKAGE.parents[1] / "install.py"
    if script.is_file():
        return python_command(str(script), *["-DINT8_CUDA=ON"] * (device == "cuda"))
    options = ["-Ccmake.define.INT8_CUDA=ON"] * (device == "cuda")
    again = python_command("-m", "pip", "install", "--force-reinstall", "--no-deps", *options, ".")
    return f"{again} (in a copy of comfy-int8's source, with GCC or Clang installed)"


@cache
def _is_current(path: Path) -> bool:
    """A library cannot be unloaded, so one that an update has left behind is told by its bytes."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(SCHEMAS[0].encode()) >= 0


def library_objection(device: str) -> str | None:
    """Why a library cannot be used, as far as is known without loading it."""
    path = library_path(device)
    if not has_stable_abi():
        return f"the native library needs torch 2.10 or later, and this is {torch.__version__}"
    if not path.is_file():
        return "the native library is not built"
    if not path.stat().st_size or not _is_current(path):
        return "the native library is damaged, or is from another version of comfy-int8"
    return _load_errors.get(device)


def load_cpu_library() -> str | None:
    """Returns why it did not load, if it did not."""
    if library_objection("cpu") is None:
        try:
            torch.ops.load_library(str(library_path("cpu")))
        except OSError as error:
            _load_errors["cpu"] = f"the native library does not load ({error.__cause__ or error})"
    return library_objection("cpu")
