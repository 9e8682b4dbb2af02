"""The network that turns a structured latent into Gaussians."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...checkpoint import Checkpoint, Progress
from ...errors import CheckpointError
from ..decoder import Decoder
from ..modes import decoding
from ..projection import frozen
from ..weights import Precision, Weights
from ..windowed import WindowBlock, tokens_at_once
from .latents import GRID, StructuredLatent, cell_numbers
from .splats import VALUES_PER_GAUSSIAN, Splats

SIGNATURE = "offset_perturbation"
_HEAD_DIM = 64
_WINDOW = 8

Tile = tuple[Tensor, list[int]]  # the rows of some whole windows, and each window's length


def _block(weights: Weights, width: int) -> WindowBlock:
    inner = weights.shape("mlp.mlp.0.weight", None, width)[0]
    shapes = {
        "attn.to_qkv": (3 * width, width),
        "attn.to_out": (width, width),
        "mlp.mlp.0": (inner, width),
        "mlp.mlp.2": (width, inner),
    }
    if "attn.q_rms_norm.gamma" in weights:
        cause = "this variant, which normalises queries and keys, is not read"
        raise CheckpointError(
            weights.checkpoint.path, cause, weights.prefix + "attn.q_rms_norm.gamma"
        )
    projections = [weights.linear(name, *shape, bias=True) for name, shape in shapes.items()]
    return WindowBlock(projections, "gelu_tanh", width // _HEAD_DIM, _HEAD_DIM)


def _tiles(coords: Tensor, shift: int, device: torch.device) -> list[Tile]:
    windows, order = cell_numbers(coords, _WINDOW, shift).sort(stable=True)
    tiles: list[list[int]] = []
    room = 0
    for length in windows.unique_consecutive(return_counts=True)[1].tolist():
        if length > room:
            tiles.append([])
            room = tokens_at_once(device)
        tiles[-1].append(length)
        room -= length
    return list(zip(order.to(device).split([sum(tile) for tile in tiles]), tiles, strict=True))


def _wide(rows: Tensor) -> Tensor:
    """On the CPU `index_copy_` moves one element at a time, so it is given the widest that there is."""
    return rows.view(torch.complex128) if rows.is_cpu else rows


class Sam3dGaussianDecoder(Decoder):
    """Each block runs over a few windows at a time, so only the voxels' own state grows with them."""

    def __init__(self, checkpoint: Checkpoint, precision: Precision = "stored") -> None:
        super().__init__(checkpoint)
        if SIGNATURE not in checkpoint.entries:
            cause = "this tensor is missing, so this is not SAM 3D's Gaussian decoder"
            raise CheckpointError(checkpoint.path, cause, SIGNATURE)
        weights = Weights.at_precision(checkpoint, precision)
        width, self.latent_channels = weights.shape("input_layer.weight", None, None)
        if width % _HEAD_DIM:
            cause = f"the width must be a multiple of {_HEAD_DIM}, got {width}"
            raise CheckpointError(checkpoint.path, cause, "input_layer.weight")
        self.perturbation = frozen(weights.float32(SIGNATURE, *weights.shape(SIGNATURE, None, 3)))
        self.input_weight = frozen(weights.float32("input_layer.weight", width, None))
        self.input_bias = frozen(weights.float32("input_layer.bias", width))
        self.blocks = nn.ModuleList(_block(block, width) for block in weights.numbered("blocks"))
        outputs = VALUES_PER_GAUSSIAN * len(self.perturbation)
        self.out_layer = weights.linear("out_layer", outputs, width, bias=True)
        count = width // 6
        exponents = torch.arange(count, dtype=torch.float32) / count
        angles = torch.arange(GRID, dtype=torch.float32)[:, None] * (1 / 10000**exponents)
        self.axis_embedding = frozen(torch.cat((angles.sin(), angles.cos()), dim=1))

    def _embed(self, coords: Tensor, feats: Tensor) -> Tensor:
        h = F.linear(feats.to(self.input_weight), self.input_weight, self.input_bias)
        step = tokens_at_once(h.device)
        for rows, places in zip(h.split(step), coords[:, 1:].to(h.device).split(step), strict=True):
            position = F.embedding(places, self.axis_embedding).flatten(1)
            rows[:, : position.shape[1]] += position
        return h

    @decoding()
    def forward(self, latent: StructuredLatent, progress: Progress | None = None) -> Tensor:
        """The raw output, [N, 14 G]."""
        if latent.feats.shape[1] != self.latent_channels:
            raise ValueError(
                f"feats must be [N, {self.latent_channels}], got {list(latent.feats.shape)}"
            )
        h = self._embed(*latent)
        partitions = [_tiles(latent.coords, shift, h.device) for shift in (0, _WINDOW // 2)]
        done = 0
        for i, block in enumerate(self.blocks):
            for rows, lengths in partitions[i % 2]:
                _wide(h).index_copy_(0, rows, _wide(block(h.index_select(0, rows), lengths)))
                done += len(rows)
                if progress:
                    progress(done, len(h) * len(self.blocks))
        return self._checked(self.out_layer(h, input_act="layer_norm", norm_eps=1e-5))

    @decoding()
    def decode(self, coords: Any, feats: Any, *, progress: Progress | None = None) -> Splats:
        """Gaussians on the CPU. `coords` is [N, 4] (batch item, x, y, z) or [N, 3], and `feats` [N, 8].

        `progress(done, total)` may raise to stop.
        """
        latent = StructuredLatent.checked(coords, feats)
        return Splats.from_raw(
            self(latent, progress).cpu(), latent.coords, self._checked(self.perturbation).cpu()
        )
