"""Quantise a small language model from Hugging Face, and race it against the float original."""

import argparse
from functools import partial
from typing import Any

import torch

from ..bench.timing import describe_machine, race
from ..nn import load_model, quantize_model, save_model
from .common import path, size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=MODEL, help="a chat model's name or folder (default: %(default)s)"
    )
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--output", type=path, default=path("demo-output"), help="a folder")


def run(options: argparse.Namespace) -> None:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise ImportError(f"the demo needs `pip install transformers` ({error})") from error

    load = partial(AutoModelForCausalLM.from_pretrained, options.model)
    file = options.output / "model-int8-convrot.safetensors"
    save_model(quantize_model(load(dtype="auto"), embeddings=True), file)
    print(f"Wrote {file} ({size(file.stat().st_size)})\n{describe_machine()}")

    models: dict[str, Any] = {name: load(dtype=torch.float32) for name in ("float32", "INT8")}
    load_model(models["INT8"], file)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": options.prompt}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens = 32
    jobs = {
        name: partial(model.generate, **prompt, do_sample=False, max_new_tokens=tokens)
        for name, model in models.items()
    }
    with torch.inference_mode():
        seconds = race(
            {name: partial(job, min_new_tokens=tokens) for name, job in jobs.items()}, 0, 3
        )
        print(f"\nPrompt: {options.prompt}")
        for name, model in models.items():
            answer = tokenizer.decode(
                jobs[name]()[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True
            )
            weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
            print(f"{name:8}{size(weights):>7} {tokens / seconds[name]:6.1f} tokens/s  {answer!r}")
    print(f"INT8 runs at {seconds['float32'] / seconds['INT8']:.2f} times the speed of float32.")
