"""Reads scaled float8 layers, in which most text encoders are published, as float tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .entries import Checkpoint, StoredTensor, finite_scale, stored_scale

FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
# Older files have no markers, but one tensor of this name. Two elements ask for full precision.
FILE_MARKER = "scaled_fp8"
_PIECE = 1 << 20  # values that are widened at a time


def file_markers(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {name: t for name, t in tensors.items() if name.rpartition(".")[2] == FILE_MARKER}


def implied_marker(
    name: str, markers: Mapping[str, StoredTensor], dtype: torch.dtype
) -> dict[str, Any]:
    """For a float8 weight that has a scale, but no marker of its own."""
    own = (t for key, t in markers.items() if name.startswith(key.removesuffix(FILE_MARKER)))
    return {
        "format": str(dtype).removeprefix("torch."),
        "full_precision_matrix_mult": any(math.prod(t.shape) == 2 for t in own),
    }


def float8_layer(
    raw: Checkpoint, name: str, tensors: Mapping[str, StoredTensor], fields: Mapping[str, Any]
) -> StoredTensor:
    """The weight times its scale, in bfloat16, which is 16 times as fine as float8."""
    prefix, weight = name.removesuffix("weight"), tensors[name]
    if weight.dtype not in FORMATS.values() or not weight.shape:
        raise ValueError(
            f"its marker says {fields['format']}, but it is {weight.dtype} of {list(weight.shape)}"
        )
    if prefix + "pre_quant_scale" in tensors:
        raise ValueError("it is float8 with a pre_quant_scale, a format that is not read")
    stored = stored_scale(tensors, prefix)
    n, *rest = weight.shape
    if math.prod(stored.shape) != 1 and stored.shape not in ((n,), (n, *[1] * len(rest))):
        raise ValueError(
            f"a float8 weight of {list(weight.shape)} needs one scale, or one for each row, "
            f"and its scale has shape {list(stored.shape)}"
        )

    def load() -> Tensor:
        scale = (
            finite_scale(stored, raw.path, name).reshape(-1, *[1] * len(rest)).expand(weight.shape)
        )
        values = weight.peek()
        result = torch.empty(weight.shape, dtype=torch.bfloat16, device=values.device)
        rows = _PIECE // max(math.prod(rest), 1) + 1
        for out, own, factor in zip(*(t.split(rows) for t in (result, values, scale)), strict=True):
            out.copy_(own.float().mul_(factor))
        return result

    full_precision = fields.get("full_precision_matrix_mult") is True
    return StoredTensor(torch.bfloat16, weight.shape, load, full_precision=full_precision)
