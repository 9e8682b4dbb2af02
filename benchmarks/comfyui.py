"""Times stock nodes in a real ComfyUI, on full-size random weights, with and without the accelerate nodes.

    python benchmarks/comfyui.py COMFYUI FOLDER [--python ITS_PYTHON] [--release OLDER_PACK] [NAME ...]

It needs Linux. FOLDER keeps the files, which take 20 GB. The diffusion models have only some of their
blocks, since the rest would repeat the same work.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from comfy_int8.bench.timing import describe_machine

ROOT = Path(__file__).resolve().parents[1]
# For each: the function of random_comfyui.py and its arguments, the job, and the job's arguments.
MODELS: dict[str, tuple[str, list[Any], str, dict[str, Any]]] = {
    "qwen3-4b": ("language_model", ["Qwen3_4B"], "encode", {"kind": "lumina2", "generate": True}),
    "qwen3-0.6b": (
        "language_model",
        ["Qwen3_06B"],
        "encode",
        {"kind": "stable_diffusion", "generate": True},
    ),
    "qwen2.5-3b": (
        "language_model",
        ["Qwen25_3B"],
        "encode",
        {"kind": "omnigen2", "generate": False},
    ),
    "gemma3-4b": ("language_model", ["Gemma3_4B"], "encode", {"kind": "lumina2", "generate": True}),
    "t5-xxl": ("t5_encoder", ["t5_config_xxl"], "encode", {"kind": "ltxv", "generate": False}),
    "umt5-xxl": ("t5_encoder", ["umt5_config_xxl"], "encode", {"kind": "wan", "generate": False}),
    "klein-4b": (
        "flux",
        [True, 1, 4],
        "sample",
        {"latent": [1, 128, 64, 64], "text": [1, 512, 7680]},
    ),
    "flux-1": (
        "flux",
        [False, 2, 4],
        "sample",
        {"latent": [1, 16, 128, 128], "text": [1, 256, 4096]},
    ),
    "z-image": ("z_image", [4], "sample", {"latent": [1, 16, 128, 128], "text": [1, 100, 2560]}),
    "hunyuan3d-2": (
        "hunyuan_3d",
        [3, 6],
        "sample",
        {"latent": [1, 64, 3072], "text": [1, 1370, 1536]},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("comfyui", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MODELS)}")
    parser.add_argument(
        "--python", default=sys.executable, help="the Python that has ComfyUI's requirements"
    )
    parser.add_argument(
        "--release", type=Path, help="a built copy of an older pack, to time beside this one"
    )
    parser.add_argument(
        "--float", action="store_true", help="also time BF16 files, which take 40 GB more"
    )
    options = parser.parse_intermixed_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    def run(job: str, pack: Path = ROOT, **arguments: Any) -> dict[str, float]:
        request = {
            "job": job,
            "folder": str(options.folder.resolve()),
            "pack": str(pack.resolve()),
            **arguments,
        }
        command = [
            options.python,
            Path(__file__).with_name("comfyui_jobs.py").resolve(),
            json.dumps(request),
        ]
        done = subprocess.run(command, cwd=options.comfyui, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    variants = [("older pack", options.release, "int8", False)] * bool(options.release)
    variants += [("no node", ROOT, "int8", False), ("node", ROOT, "int8", True)]
    variants += [("no node", ROOT, "float", False), ("node", ROOT, "float", True)] * options.float
    print(describe_machine())
    for name in options.names or MODELS:
        maker, sizes, job, arguments = MODELS[name]
        run("write", name=name, maker=maker, arguments=sizes, with_float=options.float)
        for label, pack, form, accelerate in variants:
            results = run(
                job, pack, file=f"{name}-{form}.safetensors", accelerate=accelerate, **arguments
            )
            figures = ", ".join(f"{key}: {value:.3g}" for key, value in results.items())
            print(f"{name:12} {form:5} {label:10} {figures}", flush=True)


if __name__ == "__main__":
    main()
