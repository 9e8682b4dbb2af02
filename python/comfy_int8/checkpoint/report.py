"""What a conversion tells its user. The JSON report has the keys that published ones have."""

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..quantized import QuantizedWeight
from .entries import Checkpoint
from .families import family_of
from .guard import misread_kind
from .recipes import token_tables


def width_name(bits: int) -> str:
    return "INT8" if bits == 8 else f"{bits}-bit"


def layer_counts(checkpoint: Checkpoint) -> str:
    """Such as "168 4-bit and 2 INT8 layers"."""
    counts = Counter(layer.layout.bits for layer in checkpoint.int8_layers().values()) or {8: 0}
    parts = (f"{counts[bits]} {width_name(bits)}" for bits in sorted(counts))
    return f"{' and '.join(parts)} layers"


def caveats(checkpoint: Checkpoint) -> Iterator[str]:
    """What stock ComfyUI will not load of a file that we wrote."""
    layers = checkpoint.int8_layers()
    is_ours = family_of(checkpoint.entries)  # ComfyUI's own loaders never see it
    low_bit = {name: e for name, e in layers.items() if e.layout.bits < 8 and not is_ours}
    if any(layer.guarded for layer in layers.values()):
        kind = misread_kind(checkpoint)
        yield (
            f"ComfyUI's loaders do not read INT8 in {kind or 'some of these layers'}, so the file "
            "has a form that they refuse. comfy_int8.load_model reads it."
        )
    elif token_tables({name: layer.shape for name, layer in low_bit.items()}):
        yield "ComfyUI's own loaders refuse an embedding of fewer than 8 bits."
    elif any(layer.layout.bits != 4 for layer in low_bit.values()):
        yield "The loaders of ComfyUI 0.33 read only 4 and 8 bits; other widths need a later release."


def measure(name: str, w: Tensor, weight: QuantizedWeight) -> dict[str, Any]:
    """How far a quantised weight is from the original."""
    sums, worst = torch.zeros(4, dtype=torch.float64), 0.0
    rows = max(1, (1 << 18) // w.shape[1])  # in pieces, which stay in cache
    for start in range(0, len(w), rows):
        piece = slice(start, start + rows)
        exact, restored = w[piece].float(), weight[piece].dequantize()
        error = (restored - exact).abs_()
        worst = max(worst, error.max().item())
        sums += torch.stack([error.sum(), *(t.square().sum() for t in (error, exact, restored))])
    absolute, squared, size, restored_size = sums.tolist()
    lengths = (size * restored_size) ** 0.5
    return {
        "tensor": name,
        "shape": list(w.shape),
        "group_size": weight.layout.convrot_groupsize,
        "max_abs_err": worst,
        "mean_abs_err": absolute / w.numel(),
        "rel_l2": (squared / size) ** 0.5 if size else 0.0,
        "cosine": (size + restored_size - squared) / (2 * lengths) if lengths else 1.0,
    }


def summarize(
    source: Checkpoint, destination: Path, layers: list[dict[str, Any]], seconds: float
) -> dict[str, Any]:
    errors = [layer["rel_l2"] for layer in layers] or [0.0]
    groups = Counter(layer["group_size"] for layer in layers)
    return {
        "original_model_path": source.path.name,
        "quantized_model_path": destination.name,
        "comfy_kitchen_version": None,  # it takes no part
        "pytorch_version": str(torch.__version__),
        "cuda_version": torch.version.cuda,
        "method": "comfy-int8: torch.ops.int8.quantize, rotating in float32",
        "quantized_tensors": len(layers),
        "quantized_params": sum(layer["shape"][0] * layer["shape"][1] for layer in layers),
        "original_size_bytes": sum(file.stat().st_size for file in source.files),
        "quantized_size_bytes": destination.stat().st_size,
        "elapsed_seconds": seconds,
        "worst_rel_l2": max(errors),
        "median_rel_l2": statistics.median(errors),
        "worst_cosine": min((layer["cosine"] for layer in layers), default=1.0),
        "group_size_histogram": {str(size): groups[size] for size in sorted(groups)},
        "tensors_left_unquantized": "every tensor that per_tensor does not list",
        "per_tensor": layers,
    }
