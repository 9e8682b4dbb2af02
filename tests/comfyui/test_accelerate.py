import subprocess
from pathlib import Path

from helpers import ROOT


def test_the_accelerate_nodes(comfyui):
    """The tests themselves import ComfyUI, so they run in its Python, which needs pytest."""
    folder = Path(__file__).with_name("accelerate")
    command = [comfyui[1], "-m", "pytest", "-q", "-c", ROOT / "pyproject.toml"]
    command += ["--confcutdir", folder, *sorted(folder.glob("check_*.py"))]
    done = subprocess.run(command, cwd=comfyui[0], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
