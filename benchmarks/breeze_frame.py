"""Times one frame of full-size Breeze, without the codec, beside plain PyTorch and the memory's limit.

python benchmarks/breeze_frame.py FOLDER    # made by random_breeze.py
"""

import argparse
from pathlib import Path

import torch
from plain_breeze import PlainBreeze
from random_breeze import RECIPES

from comfy_int8 import BreezeTTS
from comfy_int8.bench.limits import memory_readers
from comfy_int8.bench.timing import Job, describe_machine, race
from comfy_int8.models.breeze.batch import Batch, Request
from comfy_int8.models.breeze.network import Network
from comfy_int8.models.breeze.sampling import Sampling

TEXT = "The rain had stopped by the time we reached the harbour, and the boats were coming in."


def frame_weights(network: Network) -> list[torch.Tensor]:
    """What one frame reads, in order."""
    depth = network.depth
    passes = [part for head in depth.heads for part in (depth.projector, depth.transformer, head)]
    return [w for part in (*passes, network.backbone, network.head) for w in part.parameters()]


def frames(tts: BreezeTTS, guided: bool) -> Job:
    """Each call makes one more frame. The random model's end of speech is ignored."""
    prompts = (tts.prompter.segment("S0", TEXT, "A calm voice."), tts.prompter.segment("S0", TEXT))
    request = Request((), prompts[: 1 + guided], 4.0, 0, 1500)
    batch = Batch(tts.network, Sampling(), 2, request.positions)
    batch.admit(request)
    return batch.step


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--no-baselines", action="store_true", help="they need 11 GB more")
    options = parser.parse_args()
    print(describe_machine())
    jobs: dict[str, Job] = {}
    readers: dict[str, dict[str, Job]] = {}
    for kind in RECIPES:
        tts = BreezeTTS.load(options.folder / f"model-{kind}.safetensors", "cpu")
        jobs |= {kind: frames(tts, False), f"{kind}, guided": frames(tts, True)}
        weights = frame_weights(tts.network)
        label = f"reading {kind}'s {sum(w.nbytes for w in weights) / 1e9:.1f} GB"
        readers[label] = {
            f"{kind} {name}": job for name, job in memory_readers(weights.copy).items()
        }
    for dtype in () if options.no_baselines else (torch.float32, torch.bfloat16):
        plain = PlainBreeze(options.folder / "model.safetensors", dtype)
        plain.start(tts.network.embed_segment(tts.prompter.segment("S0", TEXT)))
        jobs[f"plain {dtype}"] = plain.frame
    seconds = race(
        jobs | {n: job for group in readers.values() for n, job in group.items()}, options.seconds
    )
    limits = {label: min(seconds[name] for name in group) for label, group in readers.items()}
    for name, time in ({name: seconds[name] for name in jobs} | limits).items():
        print(f"{name:32} {time * 1e3:6.0f} ms  {time / seconds['int8-convrot']:5.2f}x INT8")


if __name__ == "__main__":
    main()
