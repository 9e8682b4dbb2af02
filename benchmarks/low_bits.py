"""Times weights of 3 to 6 bits beside our INT8 and comfy-kitchen, on shapes drawn from large models.

python benchmarks/low_bits.py --draw SEED
"""

import argparse
import itertools
import random
from collections import defaultdict
from functools import partial

import torch
from comfy_kitchen.backends.eager import w4a8_int8 as kitchen
from linear import LARGE_SHAPES

from comfy_int8 import QuantizedWeight, TensorWiseINT8Layout
from comfy_int8.bench.layers import COLD_ROWS, MB, spread
from comfy_int8.bench.peers import Ring
from comfy_int8.bench.timing import Job, describe_machine, race
from comfy_int8.ops.checks import BIT_PLANES, BITS

BANDS = {
    "1": (1,),
    "2": (2,),
    "3 to 8": (3, 4, 5, 8),
    "9 to 64": (12, 24, 64),
    "128 up": (128, 200, 512),
}
Ratios = dict[tuple[str, int], list[float]]


def ring(weight: QuantizedWeight, cold_bytes: int) -> Ring:
    count = max(1, -(-cold_bytes // weight.nbytes))
    return Ring(itertools.cycle([weight.map(torch.clone).linear for _ in range(count)]))


def kitchens_linear(weight: QuantizedWeight, x: torch.Tensor) -> Job:
    assert weight.group_scale is not None
    tensors = (
        weight.codes,
        weight.group_scale.view(torch.float8_e4m3fn),
        weight.scale,
        weight.codebook,
    )
    return partial(kitchen.w4a8_int8_linear, x, *tensors, out_dtype=x.dtype)


def time_products(w: torch.Tensor, rng: random.Random, cold_bytes: int, ratios: Ratios) -> None:
    weights = {b: QuantizedWeight.quantize(w, TensorWiseINT8Layout(256, bits=b)) for b in BITS}
    cold = {bits: ring(weight, cold_bytes) for bits, weight in weights.items()}
    for band, pool in BANDS.items():
        x = torch.randn(rng.choice(pool), w.shape[1])
        layers = cold if len(x) <= COLD_ROWS else {b: own.linear for b, own in weights.items()}
        jobs: dict[str, Job] = {str(bits): partial(layer, x) for bits, layer in layers.items()}
        seconds, rival = race(jobs, 1), rng.choice(list(BIT_PLANES))
        for bits in BIT_PLANES:
            ratios[f"our INT8, M {band}", bits].append(seconds["8"] / seconds[str(bits)])
        if len(x) <= 64:
            theirs = race({"": kitchens_linear(weights[rival], x)}, 0, 1)[""]
            ratios[f"comfy-kitchen, M {band}", 0].append(theirs / seconds[str(rival)])


def time_quantising(w: torch.Tensor, ratios: Ratios) -> None:
    for bits in BIT_PLANES:
        ours = partial(QuantizedWeight.quantize, w, TensorWiseINT8Layout(256, bits=bits))
        theirs = partial(kitchen.quantize_w4a8_int8_weight, w, bits=bits)
        seconds = race({"ours": ours, "theirs": theirs}, 0, 1)
        *tensors, _, codebook = theirs()
        restored = kitchen.dequantize_w4a8_int8_weight(*tensors, codebook, output_dtype=w.dtype)
        ratios["comfy-kitchen's quantiser", bits].append(seconds["theirs"] / seconds["ours"])
        errors = (own.sub_(w).norm().item() for own in (ours().dequantize(), restored))
        ratios["its error (ours over its)", bits].append(next(errors) / next(errors))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draw", type=int, required=True, metavar="SEED")
    parser.add_argument(
        "--cold-mb", type=int, default=256, help="weights to cycle through for small M"
    )
    options = parser.parse_args()
    print(describe_machine())
    rng, ratios = random.Random(options.draw), defaultdict[tuple[str, int], list[float]](list)
    for n, k in (shape for pool in LARGE_SHAPES.values() for shape in rng.sample(pool, 2)):
        w = torch.randn(n, k)
        time_products(w, rng, options.cold_mb * MB, ratios)
        time_quantising(w[: (4 << 20) // k], ratios)
    for (label, bits), values in sorted(ratios.items()):
        found = spread(values) or {}
        width = f"{bits} bits" if bits else "drawn widths"
        print(
            f"Against {label:28} {width:13} {found['geometric_mean']:8.2f} ({found['lowest']:.2f})"
        )


if __name__ == "__main__":
    main()
