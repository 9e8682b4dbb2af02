"""Starts ComfyUI within this process, with the pack loaded, and makes its files."""

import asyncio
import json
import logging
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from comfyui_jobs import load_nodes, run_node
from random_comfyui import random_checkpoint
from safetensors.torch import load_file, save_file

from comfy_int8.checkpoint import Recipe, convert, open_checkpoint, write_checkpoint
from comfy_int8.checkpoint.recipes import linear_weights

ROOT = Path(__file__).parents[3]
FORMS = ("float", "int8", "float8", "w4a8", "float8 to int8")
asyncio.run(load_nodes(str(ROOT)))


def pack_module(name):
    return next(m for key, m in sys.modules.items() if key.endswith(f".{name}") and key != name)


def accelerate(given, **options):
    if hasattr(given, "patcher"):
        return run_node("Int8AccelerateClip", clip=given, **options)
    return run_node("Int8AccelerateModel", model=given, **options)


@pytest.fixture(autouse=True)
def as_in_a_workflow(request, caplog):
    """Unless a test asks for `patches_may_fail`, no patch may have been given up."""
    torch.manual_seed(0)
    with torch.inference_mode():
        yield
    ours = [r for r in caplog.get_records("call") if r.name == "comfy_int8"]
    if "patches_may_fail" not in request.fixturenames:
        assert [r.getMessage() for r in ours if r.levelno >= logging.WARNING] == []


@pytest.fixture
def patches_may_fail():
    return None


@contextmanager
def operator_calls():
    """Afterwards, the counter has how often each operator ran."""
    calls = Counter()
    with torch.profiler.profile() as profile:
        yield calls
    calls.update(event.name for event in profile.events())


def write_file(folder, shapes, form, keep_float=(), full_precision=()):
    """Random weights, which are the same in every form but for its rounding."""
    source, path = random_checkpoint(shapes), folder / f"{form}.safetensors"
    if form == "int8":
        convert(source, path, Recipe(exclude=keep_float), guard=False)
    elif form == "w4a8":
        recipe = Recipe(exclude=keep_float, bits=4, embeddings=True)
        convert(source, path, recipe, guard=False)
    elif form == "float8 to int8":
        convert(open_checkpoint(write_file(folder, shapes, "float8")), path, Recipe(), guard=False)
    else:
        write_checkpoint(source, path)
    if form == "float8":
        state = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name in Recipe().choose(shapes, linear_weights(shapes)):
            layer, scale = name.removesuffix("weight"), state[name].float().abs().max() / 400
            state[name] = (state[name] / scale).to(torch.float8_e4m3fn)
            state[f"{layer}weight_scale"] = scale
            marker = {
                "format": "float8_e4m3fn",
                "full_precision_matrix_mult": any(map(name.__contains__, full_precision)),
            }
            state[f"{layer}comfy_quant"] = torch.tensor(
                list(json.dumps(marker).encode()), dtype=torch.uint8
            )
        save_file(state, path)
    return path


def random_lora(shapes, prefix, strength=1 / 8):
    lora = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and ("blocks." in name or "layers." in name):
            layer = prefix + name.removesuffix(".weight")
            lora[f"{layer}.lora_up.weight"] = torch.randn(shape[0], 4) * strength
            lora[f"{layer}.lora_down.weight"] = torch.randn(4, shape[1]) * shape[1] ** -0.5
    return lora
