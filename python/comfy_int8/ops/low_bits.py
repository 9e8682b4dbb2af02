"""Weights of 3 to 6 bits in plain PyTorch. `core/low_bits.h` describes the format."""

import torch
from torch import Tensor

from .checks import BIT_PLANES

_SCALES = 127  # the finite float8 values without a sign
_CANDIDATES = 16
_CELLS = 1024  # a value's place, in quarters from -128


def _float8_values(scale_bytes: Tensor) -> Tensor:
    """Through float16, whose exponent has one more bit, since some devices have no float8."""
    wide = scale_bytes.view(torch.int8).to(torch.int16)
    return ((wide << 7) & ~0x4000).view(torch.float16).float() * 256


def _int8_levels(levels: Tensor, scales: Tensor) -> Tensor:
    return (levels * scales).nan_to_num_(-127).clamp_(-127, 127).round_()


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)


def unpack(weight: Tensor, group_scale: Tensor, codebook: Tensor | None, bits: int) -> Tensor:
    """The [N, K] INT8 codes that a weight stands for."""
    k, widths = weight.shape[1] * 8 // bits, BIT_PLANES[bits]
    planes = weight.view(torch.uint8).split([k * width // 8 for width in widths], 1)
    low, *high = (
        (plane[..., None] >> _shifts(width, weight.device)).flatten(1) & (2**width - 1)
        for plane, width in zip(planes, widths, strict=True)
    )
    codes = low | high[0] << widths[0] if high else low
    levels = codes.float() - 2 ** (bits - 1) if codebook is None else codebook[codes.int()]
    groups = levels.unflatten(1, (group_scale.shape[1], -1))
    return _int8_levels(groups, _float8_values(group_scale)[..., None]).flatten(1).to(torch.int8)


def _pack(codes: Tensor, bits: int) -> Tensor:
    planes = []
    for width in BIT_PLANES[bits]:
        fields = (codes & (2**width - 1)).unflatten(1, (-1, 8 // width))
        planes.append((fields << _shifts(width, codes.device)).sum(-1, dtype=torch.uint8))
        codes = codes >> width
    return torch.cat(planes, 1).view(torch.int8)


class Search:
    """Chooses group scales and codes, with the same bits as `cpu/quantize_low_bits.cpp`."""

    def __init__(self, bits: int, codebook: Tensor | None, device: torch.device) -> None:
        def count(*span: int) -> Tensor:
            return torch.arange(*span, device=device)

        self._bits, self._first_code = bits, int(codebook is None)
        half = 2 ** (bits - 1)
        levels = count(1 - half, half).float() if codebook is None else codebook
        scales = _float8_values(count(_SCALES).to(torch.uint8))
        self._levels = _int8_levels(levels, scales[:, None])
        # For each scale and integer, the code at or below it.
        self._lower = (self._levels[:, 1:-1, None] <= count(-128, 128)).sum(1)
        lower = self._lower.repeat_interleave(4, 1)
        middles = 2 * count(_CELLS) + 1 - _CELLS
        down, up = (middles - 8 * self._levels.gather(1, lower + i).int() for i in (0, 1))
        errors = torch.minimum(down * down, up * up).int()
        self._errors = errors.t().unfold(1, _CANDIDATES, 1)  # by cell, first candidate, candidate
        reaches = torch.maximum(-levels[0], levels[-1]) * scales * 4
        below = (reaches <= count(_CELLS // 2)[:, None]).sum(1)
        self._first_candidates = (below - _CANDIDATES // 2).clamp(1, _SCALES - _CANDIDATES)

    def encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """[N, K/g, g] values within 127, as the planes of their codes and the bytes of their scales."""
        cells = (groups * 4 + 512).long()
        reach = torch.maximum(cells - _CELLS // 2, _CELLS // 2 - 1 - cells).amax(-1, keepdim=True)
        first = self._first_candidates[reach]
        sums = self._errors[cells, first].sum(-2, keepdim=True, dtype=torch.int32)
        scales = first + sums.argmin(-1)
        lower = self._lower[scales, cells // 4]
        is_up = 2 * groups > self._levels[scales, lower] + self._levels[scales, lower + 1]
        codes = (lower + is_up + self._first_code).to(torch.uint8)
        return _pack(codes.flatten(1), self._bits), scales.flatten(1).to(torch.uint8)
