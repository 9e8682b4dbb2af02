"""Builds the native library in place, for the Python that runs this script.

ComfyUI's Manager runs it after installing `requirements.txt`. It installs nothing. Its arguments go
to CMake: `-DINT8_CUDA=ON` adds the CUDA library.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build" / "native"


def build(options: list[str]) -> None:
    """`options` go to CMake. Raises if a tool is missing or fails."""
    # pip puts CMake and Ninja beside this Python, which need not be on the PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    cmake = shutil.which("cmake", path=path)
    if cmake is None:
        raise FileNotFoundError(
            f"CMake is missing; run {sys.executable} -m pip install cmake ninja"
        )
    ninja = ["-G", "Ninja"] if shutil.which("ninja", path=path) else []
    staged = BUILD / "staged"
    python = f"-DPython_EXECUTABLE={sys.executable}"
    for arguments in (
        ["--fresh", "-S", str(ROOT), "-B", str(BUILD), *ninja, python, *options],
        ["--build", str(BUILD), "--parallel", str(os.cpu_count() or 1)],
        ["--install", str(BUILD), "--prefix", str(staged)],
    ):
        subprocess.run([cmake, *arguments], check=True, env={**os.environ, "PATH": path})
    # A rename leaves the old file whole for any ComfyUI that has it loaded.
    for file in (staged / "comfy_int8").iterdir():
        file.replace(ROOT / "python" / "comfy_int8" / file.name)


if __name__ == "__main__":
    try:
        build(sys.argv[1:])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            f"comfy-int8 could not build its native library: {error}\n"
            "It needs GCC or Clang, and torch 2.10 or later. Until it is built, "
            "everything runs on the slower PyTorch fallback."
        )
    print("comfy-int8: the native library is built.")
