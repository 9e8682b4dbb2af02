import os
import subprocess
import sys

import pytest
from helpers import ROOT


def run(*command, cwd="/", **environment):
    command = [str(word) for word in command]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


class Host:
    """A Python with one release of torch and our other requirements. It is kept under build/."""

    run = staticmethod(run)

    def __init__(self, requirement):
        self.folder = ROOT / "build/hosts" / requirement.replace("=", "")
        self.python = self.folder / "bin/python"
        if not self.python.exists():
            run(sys.executable, "-m", "venv", self.folder)
        self.pip("install", requirement, "safetensors", "-r", ROOT / "requirements.txt")
        self.pip("uninstall", "-y", "comfy-int8")
        self.torch = self.torch_version()
        self.path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def pip(self, *words, **environment):
        return run(self.python, "-m", "pip", *words, **environment)

    def torch_version(self):
        return run(self.python, "-c", "import torch; print(torch.__version__)")

    def main_job(self, *words):
        output = run(self.python, ROOT / "tests/install/main_job.py", *words)
        assert self.torch_version() == self.torch
        return output


@pytest.fixture
def host():
    if not os.environ.get("COMFY_INT8_TEST_INSTALLS"):
        pytest.skip("set COMFY_INT8_TEST_INSTALLS=1; these download three releases of torch")
    return Host
