"""test_accelerate.py runs the files named `check_*` in ComfyUI's Python and folder."""

import sys
from pathlib import Path

if Path("comfy/sd.py").exists():
    sys.path.append(str(Path(__file__).parents[3] / "python"))
    from harness import as_in_a_workflow, patches_may_fail  # noqa: F401
