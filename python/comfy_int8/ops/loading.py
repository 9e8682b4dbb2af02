"""Finds and loads the native libraries, and says what to do when that fails."""

import mmap
import re
import shlex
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
    command = [sys.executable, *words]
    if sys.platform == "win32":  # whose paths cannot hold a quotation mark
        return " ".join(
            f'"{word}"' if re.search(r"[\s&()<>^|]", word) else word for word in command
        )
    return shlex.join(command)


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


def _try_calls() -> None:
    """The kernels test themselves. This tests how lists and strings cross the stable ABI."""
    int8 = torch.ops.int8
    if "portable" not in int8._cpu_backends():
        raise RuntimeError("it does not list its back ends")
    if int8._cpu_backend():
        x = torch.full((1, 4), 127, dtype=torch.float32, device="cpu")
        y = int8.multi_linear(x, [x.to(torch.int8)], [x[:, :1]], input_act="gelu")
        if y.item() != 4 * 127**3:
            raise RuntimeError(f"a known product gave {y.item()}")


def load_cpu_library() -> str | None:
    """Returns why it cannot serve, if it cannot. It may have defined its operators all the same."""
    if library_objection("cpu") is None:
        try:
            torch.ops.load_library(str(library_path("cpu")))
            _try_calls()
        except OSError as error:
            _load_errors["cpu"] = f"the native library does not load ({error.__cause__ or error})"
        except Exception as error:  # C++ exceptions arrive as many types
            _load_errors["cpu"] = f"the native library loads, but then fails ({error!s:.200})"
    return library_objection("cpu")
