"""Builds the native library in place, for the Python that runs this script.

ComfyUI's Manager runs it after installing `requirements.txt`. It installs nothing. Its arguments go
to CMake: `-DINT8_CUDA=ON` adds the CUDA library.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import uuid
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PACKAGE = ROOT / "python" / "comfy_int8"
BUILD = ROOT / "build" / "native"
# pip puts CMake and Ninja beside this Python, which need not be on the PATH.
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
COMPILERS = ("clang-cl",) if sys.platform == "win32" else ("c++", "g++", "clang++")
GET_COMPILER = (
    "install Visual Studio's C++ Clang tools, open its developer prompt"
    if sys.platform == "win32"
    else "install GCC or Clang"
)


def holds(condition: str, **settings: str) -> bool:
    """Asks a new process, in which a library that does not suit this system can do no harm."""
    code = "import sys; sys.path[:0] = sys.argv[1:]; import torch, comfy_int8; "
    code += f"sys.exit(not ({condition}))"
    command = [sys.executable, "-c", code, str(ROOT / "python")]
    environment = {**os.environ, "COMFY_INT8_BACKEND": "", **settings}
    return subprocess.run(command, env=environment, capture_output=True).returncode == 0


def put_in_place(file: Path) -> None:
    """Leaves the old library whole for any ComfyUI that has it loaded.

    Windows lets a loaded library be renamed, but neither replaced nor deleted, so the old one is moved
    aside, and a later run deletes it.
    """
    target = PACKAGE / file.name
    if target.exists():
        target.rename(PACKAGE / f".{uuid.uuid4().hex}.replaced")
    file.rename(target)
    for old in PACKAGE.glob(".*.replaced"):
        with suppress(PermissionError):
            old.unlink()


def build(compiler: str, options: list[str]) -> None:
    """Raises if a tool is missing or fails."""
    cmake = shutil.which("cmake", path=PATH)
    if cmake is None:
        raise FileNotFoundError(
            f"CMake is missing; run {sys.executable} -m pip install cmake ninja"
        )
    ninja = ["-G", "Ninja"] if shutil.which("ninja", path=PATH) else []
    staged = BUILD / "staged"
    python = f"-DPython_EXECUTABLE={sys.executable}"
    for arguments in (
        ["--fresh", "-S", str(ROOT), "-B", str(BUILD), *ninja, python, *options],
        ["--build", str(BUILD), "--config", "Release", "--parallel", str(os.cpu_count() or 1)],
        ["--install", str(BUILD), "--prefix", str(staged)],
    ):
        subprocess.run(
            [cmake, *arguments], check=True, env={**os.environ, "PATH": PATH, "CXX": compiler}
        )
    for file in (staged / "comfy_int8").iterdir():
        put_in_place(file)


def withdraw_if_it_crashes() -> None:
    """The pack survives a library that raises, but nothing survives one that ends the process."""
    if not holds("True") and holds("True", COMFY_INT8_BACKEND="torch"):
        for library in PACKAGE.glob("*comfy_int8_cpu.*"):
            library.replace(BUILD / library.name)
        raise OSError(f"the library crashes Python as it loads, so it was moved to {BUILD}")


def install(options: list[str]) -> str:
    """Returns the outcome. The pack works without the library, so lacking the means is no failure."""
    if not options and not BUILD.exists() and holds("len(comfy_int8.backends()) > 1"):
        return "the native library came built."
    compiler = os.environ.get("CXX") or next(
        (name for name in COMPILERS if shutil.which(name, path=PATH)), None
    )
    fallback = "Until then, everything runs on the slower PyTorch fallback."
    if not options and compiler is None:
        return (
            f"there is no {' or '.join(COMPILERS)}; {GET_COMPILER}, and run this again. {fallback}"
        )
    if not options and holds("torch.__version__ < '2.10.0.dev0'"):
        return f"the native library needs torch 2.10 or later; update it, and run this again. {fallback}"
    build(compiler or COMPILERS[0], options)
    withdraw_if_it_crashes()
    return "the native library is built."


if __name__ == "__main__":
    try:
        print(f"comfy-int8: {install(sys.argv[1:])}")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            f"comfy-int8 could not build its native library: {error}\n"
            "It needs GCC or Clang, and torch 2.10 or later. Until it is built, "
            "everything runs on the slower PyTorch fallback."
        )
