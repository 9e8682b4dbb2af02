"""Reads a layer of 3 to 6 bits: ComfyUI's `asym_w4a8_int8` and its kin."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..errors import CheckpointError
from ..ops.checks import BIT_PLANES, GROUP_SCALE_DTYPES
from ..quantized import QuantizedWeight, TensorWiseINT8Layout
from ..quantized.layout import GUARDED, LOW_BIT_FORMATS
from ..quantized.weight import LOW_BIT_NAMES
from .entries import Checkpoint, StoredTensor, StoredWeight, finite_scale

COMPANIONS = tuple(name for name in LOW_BIT_NAMES.values() if name != "weight")
_UNREAD = {
    "weight_correction": "asymmetric codes, with a weight_correction",
    "pre_quant_scale": "a pre_quant_scale",
}


def _layout(
    declared: TensorWiseINT8Layout, codes: StoredTensor, group_scale: StoredTensor
) -> TensorWiseINT8Layout:
    """K follows from the group scales, and the width from K."""
    if codes.dtype not in (torch.int8, torch.uint8) or len(codes.shape) != 2:
        raise ValueError(
            f"its codes must be a matrix of int8, and are {codes.dtype} of {list(codes.shape)}"
        )
    if group_scale.dtype not in GROUP_SCALE_DTYPES:
        raise ValueError(
            f"its weight_s_rel is {group_scale.dtype}, and only float8_e4m3fn group scales are read"
        )
    n, size = codes.shape
    is_matrix = len(group_scale.shape) == 2 and group_scale.shape[0] == n
    k = group_scale.shape[1] * declared.scale_groupsize if is_matrix else 0
    widths = BIT_PLANES if declared.bits == 4 else [declared.bits]
    bits = next((bits for bits in widths if 0 < k * bits == size * 8), None)
    if bits is None:
        raise ValueError(
            f"codes of {[n, size]} and a weight_s_rel of {list(group_scale.shape)} do not fit "
            f"{LOW_BIT_FORMATS[declared.bits]} with groups of {declared.scale_groupsize}"
        )
    if not declared.fits(k):
        raise ValueError(
            f"K = {k} must be a multiple of 64, and of the ConvRot group size {declared.convrot_groupsize}"
        )
    return replace(declared, bits=bits)


def _check_floats(name: str, stored: StoredTensor, *shapes: tuple[int, ...]) -> None:
    if not stored.dtype.is_floating_point or stored.shape not in shapes:
        raise ValueError(
            f"its {name} must be floats of {list(shapes[0])}, and is {stored.dtype} of {list(stored.shape)}"
        )


def low_bit_layer(
    raw: Checkpoint, name: str, tensors: Mapping[str, StoredTensor], fields: Mapping[str, Any]
) -> StoredWeight:
    prefix, declared = name.removesuffix("weight"), TensorWiseINT8Layout.from_fields(fields)
    for part, variant in _UNREAD.items():
        if prefix + part in tensors:
            raise ValueError(f"it is {fields['format']} with {variant}, which is not read")
    if "num_experts" in fields:
        raise ValueError(f"it is a bank of experts in {fields['format']}, which is not read")
    codes, (scale, group_scale, codebook) = (
        tensors[name],
        (tensors.get(prefix + c) for c in COMPANIONS),
    )
    if scale is None or group_scale is None:
        raise ValueError(f"it needs both {prefix}weight_s_channel and {prefix}weight_s_rel")
    if guarded := fields["format"] == GUARDED:
        if codes.shape[2:] != (1,):
            raise ValueError(f"guarded codes must have three axes, and are {list(codes.shape)}")
        codes = replace(codes, shape=codes.shape[:2])
    layout, n = _layout(declared, codes, group_scale), codes.shape[0]
    _check_floats("weight_s_channel", scale, (n,), (n, 1))
    if layout.bits != 4 and (codebook is None) == (layout.bits == 3):
        has = "needs a" if codebook is None else "takes no"
        raise ValueError(f"a weight of {layout.bits} bits {has} weight_codebook")
    if codebook is not None:
        _check_floats("weight_codebook", codebook, (2**layout.bits,))

    def load() -> QuantizedWeight:
        scale_bytes = group_scale.load().view(torch.uint8)
        if n and (scale_bytes | 0x80).max() == 0xFF:
            raise CheckpointError(raw.path, "its weight_s_rel holds NaN", name)
        return QuantizedWeight(
            layout,
            codes.load().view(torch.int8).view(codes.shape),
            finite_scale(scale, raw.path, name).reshape(n),
            scale_bytes,
            None if codebook is None else finite_scale(codebook, raw.path, name, "codebook"),
        )

    outline = QuantizedWeight.zeros(layout, n, codes.shape[1] * 8 // layout.bits, "meta")
    outline = outline if codebook else replace(outline, codebook=None)
    return StoredWeight(outline, load, converted=layout != declared, guarded=guarded)
