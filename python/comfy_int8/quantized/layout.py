"""One INT8 layer's format, and the `comfy_quant` marker that records it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import is_rotation_size

TENSORWISE = "int8_tensorwise"  # ComfyUI's name for one scale a tensor, and for one a row
GROUPWISE = "int8_groupwise"  # ours; ComfyUI refuses a format that it does not know
GUARDED = "int8_guarded"  # ours, with either kind of scale; the codes have a last axis of size 1
BLOCKWISE = "int8_blockwise"  # convert_to_quant's; read only
_FORMATS = (TENSORWISE, GROUPWISE, GUARDED, BLOCKWISE)
_MAX_MARKER_BYTES = 1 << 16


def decode_marker(marker: Tensor) -> dict[str, Any] | None:
    """A marker's JSON object. None if its bytes are missing or all zero, as in some damaged files."""
    if marker.dtype != torch.uint8 or marker.numel() > _MAX_MARKER_BYTES:
        raise ValueError(
            f"its marker is {marker.numel()} values of {marker.dtype}, not a short text"
        )
    data = marker.cpu().numpy().tobytes().rstrip(b"\0")
    try:
        fields = json.loads(data) if data else None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its marker is not JSON ({error})") from error
    if data and not isinstance(fields, dict):
        raise ValueError(f"its marker is not a JSON object: {data[:80]!r}")
    return fields


def _field(fields: Mapping[str, Any], key: str, default: Any) -> Any:
    """A key from the top level or else from `params`, which must have the default's type."""
    params = fields.get("params")
    value = fields.get(key, params.get(key, default) if isinstance(params, dict) else default)
    if type(value) is not type(default):
        raise ValueError(f"its marker has {key} = {value!r}, not a {type(default).__name__}")
    return value


@dataclass(frozen=True)
class TensorWiseINT8Layout:
    """How a layer's codes are to be read.

    `convrot_groupsize` is 0 without a rotation. `scale_groupsize` is 0 for one scale a row or a
    tensor. `full_precision` asks for a float product with the dequantised weight.
    """

    convrot_groupsize: int = 0
    scale_groupsize: int = 0
    full_precision: bool = False

    def __post_init__(self) -> None:
        if self.convrot_groupsize == 1 or not is_rotation_size(self.convrot_groupsize, 0):
            raise ValueError(
                f"the ConvRot group size must be 0 or a power of 4 from 4 up, "
                f"got {self.convrot_groupsize}"
            )
        if self.scale_groupsize < 0 or self.scale_groupsize % 32:
            raise ValueError(
                f"the scale group size must be 0 or a multiple of 32, got {self.scale_groupsize}"
            )

    def fits(self, k: int) -> bool:
        """Whether a layer with K inputs can have this layout."""
        return not any(size and k % size for size in (self.convrot_groupsize, self.scale_groupsize))

    def scale_shape(self, n: int, k: int) -> tuple[int, int]:
        return n, k // self.scale_groupsize if self.scale_groupsize else 1

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "TensorWiseINT8Layout":
        """Reads a marker's JSON object, in any dialect of docs/formats.md."""
        # ComfyUI-INT8-Fast writes no format.
        implied = TENSORWISE if {"convrot", "quarot", "per_row"} & fields.keys() else None
        name = fields.get("format", implied)
        if name not in _FORMATS:
            raise ValueError(
                f"its format is {name!r}, and only {', '.join(_FORMATS)} are read"
                if name
                else "its marker names no format"
            )
        rotation = 0
        for key in ("quarot", "convrot"):
            if _field(fields, key, False):
                rotation = _field(fields, f"{key}_groupsize", 256)
                if rotation == 0:
                    raise ValueError(f"its marker asks for a rotation with {key}_groupsize = 0")
        run = 0
        if name != TENSORWISE:
            run = _field(fields, "group_size", 128 if name == BLOCKWISE else 0)
        return cls(rotation, run, _field(fields, "full_precision_matrix_mult", False))

    def to_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"format": GROUPWISE if self.scale_groupsize else TENSORWISE}
        if self.convrot_groupsize:
            fields.update(convrot=True, convrot_groupsize=self.convrot_groupsize)
        if self.scale_groupsize:
            fields.update(group_size=self.scale_groupsize)
        if self.full_precision:
            fields.update(full_precision_matrix_mult=True)
        return fields

    @classmethod
    def from_marker(cls, marker: Tensor) -> "TensorWiseINT8Layout":
        """Reads a `comfy_quant` tensor."""
        return cls.from_fields(decode_marker(marker) or {})

    def to_marker(self) -> Tensor:
        """The `comfy_quant` tensor: UTF-8 JSON as uint8."""
        data = json.dumps(self.to_fields()).encode()
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")
