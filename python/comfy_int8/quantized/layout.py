"""One quantised layer's format, and the `comfy_quant` marker that records it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import BITS, GROUP_SIZES, LOW_BIT_COLUMNS, is_rotation_size

TENSORWISE = "int8_tensorwise"  # ComfyUI's name for one scale a tensor, and for one a row
GROUPWISE = "int8_groupwise"  # ours; ComfyUI refuses a format that it does not know
GUARDED = "int8_guarded"  # ours, with either kind of scale; the codes have a last axis of size 1
INNER_FORMAT = "guarded_format"  # in the marker of a guarded layer of fewer than 8 bits
BLOCKWISE = "int8_blockwise"  # convert_to_quant's; read only
# ComfyUI's names. Some tools write the one for 4 bits whatever the width.
LOW_BIT_FORMATS = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}
_FORMATS = (TENSORWISE, GROUPWISE, GUARDED, BLOCKWISE, *LOW_BIT_FORMATS.values())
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


def format_of(fields: Mapping[str, Any], default: str | None = None) -> Any:
    name = fields.get("format", default)
    inner = fields.get(INNER_FORMAT)
    return inner if name == GUARDED and inner in LOW_BIT_FORMATS.values() else name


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

    With `bits` below 8, the codes stand for INT8 ones with one scale a row. They are always rotated,
    and each `scale_groupsize` of them, 16 by default, have a further scale.
    """

    convrot_groupsize: int = 0
    scale_groupsize: int = 0
    full_precision: bool = False
    bits: int = 8

    def __post_init__(self) -> None:
        if self.convrot_groupsize == 1 or not is_rotation_size(self.convrot_groupsize, 0):
            raise ValueError(
                f"the ConvRot group size must be 0 or a power of 4 from 4 up, "
                f"got {self.convrot_groupsize}"
            )
        if type(self.bits) is not int or self.bits not in BITS:
            raise ValueError(f"bits must be 3, 4, 5, 6 or 8, got {self.bits!r}")
        if self.bits < 8:
            self._check_low_bits()
        elif self.scale_groupsize < 0 or self.scale_groupsize % 32:
            raise ValueError(
                f"the scale group size must be 0 or a multiple of 32, got {self.scale_groupsize}"
            )

    def _check_low_bits(self) -> None:
        object.__setattr__(self, "scale_groupsize", self.scale_groupsize or GROUP_SIZES[0])
        if self.scale_groupsize not in GROUP_SIZES:
            raise ValueError(
                f"with {self.bits} bits the scale group size must be a power of 2 from 16 to 256, "
                f"got {self.scale_groupsize}"
            )
        if not self.convrot_groupsize:
            raise ValueError(
                f"{self.bits}-bit weights are always rotated, so ConvRot cannot be off"
            )

    def fits(self, k: int) -> bool:
        """Whether a layer with K inputs can have this layout."""
        sizes = self.convrot_groupsize, self.scale_groupsize, LOW_BIT_COLUMNS * (self.bits < 8)
        return not any(size and k % size for size in sizes)

    def scale_shape(self, n: int, k: int) -> tuple[int, int]:
        """With fewer than 8 bits, that of the group scales."""
        return n, k // self.scale_groupsize if self.scale_groupsize else 1

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "TensorWiseINT8Layout":
        """Reads a marker's JSON object, in any dialect of docs/formats.md."""
        # ComfyUI-INT8-Fast writes no format.
        implied = TENSORWISE if {"convrot", "quarot", "per_row"} & fields.keys() else None
        name = format_of(fields, implied)
        if name not in _FORMATS:
            raise ValueError(
                f"its format is {name!r}, and only {', '.join(_FORMATS)} are read"
                if name
                else "its marker names no format"
            )
        full_precision = _field(fields, "full_precision_matrix_mult", False)
        if bits := next((bits for bits, own in LOW_BIT_FORMATS.items() if own == name), 0):
            rotation = _field(fields, "convrot_groupsize", 256) * _field(fields, "convrot", True)
            if (run := _field(fields, "group_size", 16)) == 0:
                raise ValueError("its marker has group_size = 0")
            return cls(rotation, run, full_precision, bits)
        rotation = 0
        for key in ("quarot", "convrot"):
            if _field(fields, key, False):
                rotation = _field(fields, f"{key}_groupsize", 256)
                if rotation == 0:
                    raise ValueError(f"its marker asks for a rotation with {key}_groupsize = 0")
        run = 0
        if name != TENSORWISE:
            run = _field(fields, "group_size", 128 if name == BLOCKWISE else 0)
        return cls(rotation, run, full_precision)

    def to_fields(self) -> dict[str, Any]:
        int8 = GROUPWISE if self.scale_groupsize else TENSORWISE
        fields: dict[str, Any] = {"format": LOW_BIT_FORMATS.get(self.bits, int8)}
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
