"""Times both decoders on full-size random weights, beside straightforward PyTorch.

python benchmarks/decoders.py [--device cuda] [--peers float32 bfloat16]
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import plain_decoders
import torch
from memory import peak_of_command
from random_decoders import sam3d_weights, same_s_weights, surface
from safetensors.torch import save_file
from torch import Tensor

from comfy_int8 import Sam3dGaussianDecoder, SameSDecoder
from comfy_int8.bench.limits import peak_multiplier
from comfy_int8.bench.timing import Job, describe_machine, race
from comfy_int8.checkpoint import Recipe, convert, open_checkpoint

# The kernels that make up each kind of matrix product, with the stores of its results.
PRODUCTS = {
    "linear layers": r"packed_tile|multiply_strip|pack_strip|::packed<|panel|dot|float_tile",
    "attention": r"broadcast_product|multiply_small",
}


def shares_of_the_products(job: Job, folder: Path) -> dict[str, float]:
    """Of the time of all threads, waiting included, by Linux's perf."""
    data = [
        "perf",
        "record",
        "-q",
        "-e",
        "cpu-clock",
        "-o",
        str(folder / "perf.data"),
        "-p",
        str(os.getpid()),
    ]
    with subprocess.Popen(data) as perf:
        time.sleep(1)
        job()
        perf.terminate()
    report = [
        "perf",
        "report",
        "-q",
        "--stdio",
        "--sort",
        "symbol",
        "-i",
        str(folder / "perf.data"),
    ]
    lines = [
        line.partition("%") for line in subprocess.check_output(report, text=True).splitlines()
    ]
    return {
        kind: sum(float(share) for share, _, name in lines if re.search(pattern, name)) / 100
        for kind, pattern in PRODUCTS.items()
    }


def compare(
    kind: Any,
    weights: dict[str, Tensor],
    plain: Callable[..., Tensor],
    inputs: tuple[Tensor, ...],
    tokens: int,
    options: argparse.Namespace,
) -> None:
    files = [options.folder / f"{kind.__name__}-{name}.safetensors" for name in ("float", "int8")]
    save_file(weights, files[0])
    written = convert(open_checkpoint(files[0]), files[1], Recipe())
    inputs = tuple(tensor.to(options.device) for tensor in inputs)
    jobs: dict[str, Job] = {"ours": partial(kind.load(files[1], options.device).decode, *inputs)}
    for peer in options.peers:
        if peer == "unquantised":
            jobs[peer] = partial(kind.load(files[0], options.device).decode, *inputs)
        else:
            cast = {n: t.to(options.device, getattr(torch, peer)) for n, t in weights.items()}
            jobs[peer] = partial(lambda cast: plain(cast, *inputs).cpu(), cast)
    if options.device == "cpu":
        jobs["peak"], operations = peak_multiplier()
    seconds = race(jobs, 0, patience=options.seconds)
    ours = seconds.pop("ours")
    print(f"{kind.__name__}: {ours:.3f} s")
    if options.device == "cpu":
        size = sum(layer.shape[0] * layer.shape[1] for layer in written.int8_layers().values())
        at_peak = 2 * tokens * size / operations * seconds.pop("peak")
        print(f"  the INT8 products alone, at the peak rate: {at_peak / ours:.0%} of that")
    if options.device == "cpu" and shutil.which("perf"):
        shares = shares_of_the_products(jobs["ours"], options.folder)
        print(
            "  in the products of",
            ", ".join(f"{kind}: {share:.0%}" for kind, share in shares.items()),
        )
    for name, theirs in seconds.items():
        print(f"  {name}: {theirs:.3f} s, {theirs / ours:.2f}x", flush=True)


def memory(kind: Any, latent: dict[str, Tensor], output: str, folder: Path) -> None:
    save_file(latent, folder / "latent.safetensors")
    model = folder / f"{kind.__name__}-int8.safetensors"
    peak = peak_of_command("decode", model, folder / "latent.safetensors", folder / output)
    print(f"  comfy-int8 decode: {peak.seconds:.1f} s, {peak.resident / 1e9:.2f} GB resident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--peers", nargs="*", default=["float32", "bfloat16"], help="dtypes, or unquantised"
    )
    parser.add_argument("--voxels", type=int, default=26_000)
    parser.add_argument("--frames", type=int, default=1292, help="1292 is 120 s")
    parser.add_argument(
        "--seconds", type=float, default=12, help="after which a contender has no more turns"
    )
    options = parser.parse_args()
    print(describe_machine())
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        options.folder = Path(folder)
        if options.voxels:
            weights, shape = sam3d_weights(gaussians=32), surface(options.voxels)
            compare(
                Sam3dGaussianDecoder, weights, plain_decoders.sam3d, shape, options.voxels, options
            )
            largest = dict(zip(("coords", "feats"), surface(42_000), strict=True))
            memory(Sam3dGaussianDecoder, largest, "out.ply", options.folder)
        if options.frames:
            latent = torch.randn(1, 256, options.frames)
            compare(
                SameSDecoder,
                same_s_weights(),
                plain_decoders.same_s,
                (latent,),
                17 * options.frames,
                options,
            )
            memory(SameSDecoder, {"latent": latent}, "out.wav", options.folder)


if __name__ == "__main__":
    main()
