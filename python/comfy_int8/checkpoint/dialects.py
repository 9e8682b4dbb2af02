"""Finds the quantised layers among a file's tensors, in every dialect. It never guesses a format."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..errors import CheckpointError
from ..ops.checks import scales_per_row
from ..quantized import QuantizedWeight
from ..quantized.layout import (
    BLOCKWISE,
    GROUPWISE,
    GUARDED,
    LOW_BIT_FORMATS,
    TENSORWISE,
    TensorWiseINT8Layout,
    decode_marker,
    format_of,
)
from . import float8, low_bits
from .entries import Checkpoint, Entry, StoredTensor, StoredWeight, finite_scale, stored_scale

METADATA_KEY = "_quantization_metadata"
_SCALE_NAMES = ("weight_scale", "scale_weight", "weight_scale_inv")
# Activations are scaled at run time, so stored input scales are dropped with the rest.
COMPANIONS = (*_SCALE_NAMES, *low_bits.COMPANIONS, "comfy_quant", "input_scale", "scale_input")


def _header_markers(raw: Checkpoint) -> dict[str, Any]:
    """The markers in the header, by the name of their weight."""
    if METADATA_KEY not in raw.metadata:
        return {}
    try:
        layers = dict(json.loads(raw.metadata[METADATA_KEY])["layers"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(raw.path, f"its {METADATA_KEY} is damaged ({error!r})") from error
    named = {f"{layer}.weight".lstrip("."): fields for layer, fields in layers.items()}
    # ComfyUI also applies these names after it has removed the diffusion model's prefix.
    prefixed = {
        prefix + name: fields
        for name, fields in named.items()
        if name not in raw.entries
        for prefix in ("model.diffusion_model.", "model.model.", "model.", "net.")
    }
    return prefixed | named


def _scale_form(
    layout: TensorWiseINT8Layout, kind: str, shape: tuple[int, ...], stored: tuple[int, ...]
) -> tuple[TensorWiseINT8Layout, tuple[int, ...]]:
    """The layout with its true run of inputs for each scale, and the scale's shape as we keep it."""
    *rows, k = shape
    groups: int | None = 1
    if kind == BLOCKWISE:
        block = layout.scale_groupsize
        fits = block and len(rows) == 1 and stored == (-(-rows[0] // block), k // block)
        groups = stored[1] if fits else None
    elif math.prod(stored) == 1 and not layout.scale_groupsize:
        return layout, ()
    elif len(rows) == 2:
        groups = 1 if stored == (*rows, 1) else None
    else:
        groups = scales_per_row(stored, rows[0], k)
    declared = k if kind == TENSORWISE else layout.scale_groupsize
    if not groups or declared not in (0, k // groups):
        raise ValueError(
            f"a scale of shape {list(stored)} does not fit {kind} codes of {list(shape)}"
        )
    return replace(layout, scale_groupsize=k // groups if groups > 1 else 0), (*rows, groups)


def _int8_layer(
    raw: Checkpoint, name: str, tensors: Mapping[str, StoredTensor], fields: Mapping[str, Any]
) -> StoredWeight:
    prefix, weight = name.removesuffix("weight"), tensors[name]
    declared = TensorWiseINT8Layout.from_fields(fields)
    if weight.dtype != torch.int8:
        raise ValueError(f"its marker says INT8, but it is {weight.dtype}")
    kind, shape = fields.get("format", TENSORWISE), weight.shape
    if kind == GUARDED:
        shape = shape[:-1] if shape[-1:] == (1,) else ()
    if len(shape) != (3 if "num_experts" in fields else 2):
        form = "[N, K, 1]" if kind == GUARDED else "[N, K]"
        raise ValueError(f"an INT8 weight must be {form}, and its shape is {list(weight.shape)}")
    n, k = shape[-2:]
    if not declared.fits(k):
        raise ValueError(f"a group size of its marker {dict(fields)} does not divide K = {k}")
    if (fields.get("out_features", n), fields.get("in_features", k)) != (n, k):
        raise ValueError(f"its marker {dict(fields)} does not fit its shape {[n, k]}")
    stored = stored_scale(tensors, prefix)
    layout, scale_shape = _scale_form(declared, kind, shape, stored.shape)

    def load() -> QuantizedWeight:
        scale = finite_scale(stored, raw.path, name)
        if kind == BLOCKWISE:
            scale = scale.repeat_interleave(declared.scale_groupsize, 0)[:n]
        return QuantizedWeight(layout, weight.load().view(shape), scale.reshape(scale_shape))

    native = fields.get("format") in (TENSORWISE, GROUPWISE, GUARDED)
    converted = not (native and prefix + "weight_scale" in tensors)
    codes = torch.empty(shape, dtype=torch.int8, device="meta")
    outline = QuantizedWeight(layout, codes, codes.new_empty(scale_shape, dtype=torch.float32))
    return StoredWeight(outline, load, converted, guarded=kind == GUARDED)


def _unmarked(
    name: str,
    tensors: Mapping[str, StoredTensor],
    float8_markers: Mapping[str, StoredTensor],
    legacy_rotation: int | None,
) -> dict[str, Any] | None:
    """The marker that the file implies or the user vouches for, or None for a plain tensor."""
    prefix, dtype = name.removesuffix("weight"), tensors[name].dtype
    if dtype in float8.FORMATS.values() and any(
        prefix + scale in tensors for scale in _SCALE_NAMES[:2]
    ):
        return float8.implied_marker(name, float8_markers, dtype)
    if dtype != torch.int8:
        if dtype.itemsize == 1 and any(
            prefix + scale in tensors for scale in (*_SCALE_NAMES, "weight_s_rel")
        ):
            raise ValueError(f"it is {dtype} with a scale, a format that is not read")
        return None
    if prefix + "comfy_quant" in tensors:
        raise ValueError(
            "its marker is empty, so the file is damaged; download or convert it again"
        )
    if prefix + "scale_weight" not in tensors:
        raise ValueError("it is int8 but has no comfy_quant marker, so its format is unknown")
    if legacy_rotation is None:
        raise ValueError(
            "this legacy INT8 file does not record whether it was rotated; give "
            "legacy_convrot_groupsize (--legacy-convrot-groupsize): 0 if not, or else the group size"
        )
    return {"convrot": legacy_rotation > 0, "convrot_groupsize": legacy_rotation}


# By the format in a marker. Any other is a dialect of INT8, or is refused as such.
_READERS: dict[str, Callable[..., Entry]] = {
    **dict.fromkeys(float8.FORMATS, float8.float8_layer),
    **dict.fromkeys(LOW_BIT_FORMATS.values(), low_bits.low_bit_layer),
}


def with_int8_layers(raw: Checkpoint, legacy_rotation: int | None = None) -> Checkpoint:
    """Joins each quantised weight with its scales and marker into one checked entry."""
    tensors = {name: e for name, e in raw.entries.items() if isinstance(e, StoredTensor)}
    float8_markers = float8.file_markers(tensors)
    entries: dict[str, Entry] = {n: e for n, e in raw.entries.items() if n not in float8_markers}
    header = _header_markers(raw)
    for name in (name for name in tensors if name.endswith("weight")):
        prefix = name.removesuffix("weight")
        try:
            fields = header.get(name)
            if fields is None and prefix + "comfy_quant" in tensors:
                fields = decode_marker(tensors[prefix + "comfy_quant"].load())
            if fields is None:
                fields = _unmarked(name, tensors, float8_markers, legacy_rotation)
            if fields is None:
                entries.pop(prefix + "comfy_quant", None)
                continue
            if not isinstance(fields, dict):
                raise ValueError(f"its marker is not a JSON object: {fields!r}")
            read = _READERS.get(str(format_of(fields)), _int8_layer)
            entries[name] = read(raw, name, tensors, fields)
        except ValueError as error:
            raise CheckpointError(raw.path, str(error), name) from error
        for companion in COMPANIONS:
            entries.pop(prefix + companion, None)
    metadata = {key: value for key, value in raw.metadata.items() if key != METADATA_KEY}
    return replace(raw, entries=entries, metadata=metadata)
