"""One job of comfyui.py, in ComfyUI's Python and folder: `comfyui_jobs.py REQUEST`, where that is JSON.

It loads a node pack as the server does, calls the nodes themselves, and prints its results as JSON.
"""

import asyncio
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path.cwd()))
importlib.import_module("comfy.cli_args").args.cpu = True

folder_paths, nodes = map(importlib.import_module, ("folder_paths", "nodes"))

_PRODUCTS = (
    "int8::linear",
    "int8::multi_linear",
    "int8::attention",
    "aten::linear",
    "aten::scaled_dot_product_attention",
)
_TOKENS = 32


def run_node(name: str, **inputs: Any) -> Any:
    """The node's first output."""
    kind = nodes.NODE_CLASS_MAPPINGS[name]
    function = kind.execute if hasattr(kind, "execute") else getattr(kind(), kind.FUNCTION)
    return function(**inputs)[0]


def seconds(job: Callable[[], object], budget: float = 20) -> float:
    """The median of up to five runs, or of as many as start within the budget."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < budget:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _gigabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e9


def write_files(
    folder: str, name: str, maker: str, arguments: list[Any], with_float: bool
) -> dict[str, float]:
    sys.path.append(str(Path(__file__).parents[1] / "python"))
    import random_comfyui

    from comfy_int8.checkpoint import Recipe, convert, write_checkpoint

    shapes = getattr(random_comfyui, maker)(*arguments)
    source = random_comfyui.random_checkpoint(shapes, name.startswith(("umt5", "gemma")))
    if not (path := Path(folder, f"{name}-int8.safetensors")).exists():
        convert(source, path, Recipe())
    if with_float and not (path := Path(folder, f"{name}-float.safetensors")).exists():
        write_checkpoint(source, path)
    return {}


def _reading_time(clip: Any, pack: str) -> float:
    """Of the layers' codes, and of as many bytes as the head has values."""
    package = next(
        m
        for m in list(sys.modules.values())
        if vars(m).get("__file__") == str(Path(pack, "__init__.py"))
    )
    limits = importlib.import_module(f"{package.__name__}.python.comfy_int8.bench.limits")
    weights = dict(clip.cond_stage_model.named_parameters())
    head = next(w for name, w in weights.items() if name.endswith("embed_tokens.weight"))
    tensors = [w._qdata for w in weights.values() if hasattr(w, "_qdata")]
    tensors.append(head[: len(head) // 2])
    return min(map(seconds, limits.memory_readers(lambda: tensors).values()))


def _token_time(clip: Any, count: int) -> float:
    """Apart from the prompt's."""
    clip.decode = str  # Gemma's stand-in tokenizer lacks most of its tokens
    sampling = {"sampling_mode": "on", "temperature": 0.7, "top_k": 64, "top_p": 0.95, "seed": 1}
    write = partial(run_node, "TextGenerate", clip=clip, prompt="a cat", sampling_mode=sampling)
    long, short = (seconds(partial(write, max_length=length)) for length in (1 + count, 1))
    return (long - short) / count


def encode(file: str, kind: str, accelerate: bool, generate: bool, pack: str) -> dict[str, float]:
    before = _gigabytes("VmRSS")
    clip = run_node("CLIPLoader", clip_name=file, type=kind)
    Path("/proc/self/clear_refs").write_text("5")  # so the peak leaves out ComfyUI's own loading
    if "t5" in file:
        clip = run_node("T5TokenizerOptions", clip=clip, min_padding=0, min_length=1)
    if accelerate:
        clip = run_node("Int8AccelerateClip", clip=clip)
    start = time.perf_counter()
    template = run_node("CLIPTextEncode", clip=clip, text="a")[0][0].shape[1] - 1
    results = {"first prompt": time.perf_counter() - start}
    per_word = run_node("CLIPTextEncode", clip=clip, text="a cat")[0][0].shape[1] - 1 - template
    assert per_word == 1
    for tokens in (20, 512):
        text = " ".join(["a", *["cat"] * (tokens - template - 1)])
        results[f"{tokens} tokens"] = seconds(
            partial(run_node, "CLIPTextEncode", clip=clip, text=text)
        )
    if generate:
        results["a token"] = _token_time(clip, _TOKENS if accelerate else 2)
        if accelerate and "int8" in file:
            results["reading"] = _reading_time(clip, pack)
    results["peak GB"] = _gigabytes("VmHWM") - before
    return results


def sample(file: str, latent: list[int], text: list[int], accelerate: bool) -> dict[str, float]:
    model = run_node("UNETLoader", unet_name=file, weight_dtype="default")
    if accelerate:
        model = run_node("Int8AccelerateModel", model=model)
    conditioning = [[torch.randn(text), {"pooled_output": torch.randn(1, 768)}]]

    def step(shape: list[int] = latent) -> None:
        run_node(
            "KSampler",
            model=model,
            seed=0,
            steps=1,
            cfg=1.0,
            sampler_name="euler",
            scheduler="simple",
            positive=conditioning,
            negative=conditioning,
            latent_image={"samples": torch.zeros(shape)},
        )

    step([*latent[:2], *[8] * len(latent[2:])])  # which loads the model
    results = {"a step": seconds(step, 45)}
    if accelerate:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            total = seconds(step, 1e-9)
        inside = sum(e.cpu_time_total for e in profile.key_averages() if e.key in _PRODUCTS) / 1e6
        results["outside"] = 1 - inside / total
    return results


async def load_nodes(pack: str) -> None:
    for extra in ("nodes_textgen.py", "nodes_cond.py"):
        assert await nodes.load_custom_node(
            str(Path("comfy_extras", extra).absolute()), module_parent="comfy_extras"
        )
    assert await nodes.load_custom_node(pack)


def main(job: str, folder: str, pack: str, **arguments: Any) -> dict[str, float]:
    if job == "write":
        return write_files(folder, **arguments)
    asyncio.run(load_nodes(pack))
    for kind in ("text_encoders", "diffusion_models"):
        folder_paths.add_model_folder_path(kind, folder)
    with torch.inference_mode():
        return encode(**arguments, pack=pack) if job == "encode" else sample(**arguments)


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
