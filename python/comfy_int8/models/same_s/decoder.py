"""The network that turns a latent into audio."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoint import Checkpoint, Progress
from ...errors import CheckpointError
from ..decoder import Decoder, as_tensor
from ..modes import decoding
from ..projection import Projection, frozen
from ..weights import Precision, Weights
from ..windowed import WindowBlock, tokens_at_once
from .files import TAPS, same_s_decoder

_PATCHES = 16  # for each frame of the latent
_FRAME = 1 + _PATCHES  # its tokens
_GROUP = 2 * _FRAME  # the tokens that attend to each other
_CHANNELS = 2


def _tanh_norm(weights: Weights, size: int) -> Tensor:
    vectors = [
        weights.vector("alpha", 1).expand(size),
        *(weights.vector(n, size) for n in ("gamma", "beta")),
    ]
    return torch.stack(vectors)


def _block(weights: Weights, width: int, head_dim: int) -> WindowBlock:
    inner = weights.shape("ff.proj_out.weight", width, None)[1]
    # The file has the value first, and the operator takes the gate first.
    glu = weights.matrix("ff.glu_proj", 2 * inner, width)
    halves = [glu[inner:], glu[:inner]]
    projections = (
        weights.linear("attn.to_qkv", 5 * width, width),
        weights.linear("attn.to_out", width, width),
        Projection(halves, weights.float32("ff.glu_proj.bias", 2 * inner).roll(inner)),
        weights.linear("ff.proj_out", width, inner, bias=True),
    )
    norms = (
        _tanh_norm(weights / "pre_norm", width),
        _tanh_norm(weights / "ff_norm", width),
        torch.stack([_tanh_norm(weights / f"attn.{name}_norm", head_dim) for name in "qk"]),
    )
    return WindowBlock(projections, "swiglu", width // head_dim, head_dim, norms)


class SameSDecoder(Decoder):
    """A clip flows through in tiles, and each stage keeps the few tokens that its next tile needs."""

    sample_rate = 44100

    def __init__(self, checkpoint: Checkpoint, precision: Precision = "stored") -> None:
        super().__init__(checkpoint)
        weights = Weights.at_precision(same_s_decoder(checkpoint), precision)
        width, self.latent_channels = weights.shape("project_in.weight", None, None)
        (head_dim,) = weights.shape("blocks.0.attn.q_norm.gamma", None)
        patch = weights.shape("mapping.weight", None, TAPS * width)[0]
        if head_dim % 32 or width % head_dim or patch % _CHANNELS:
            cause = f"no SAME-S has a width of {width}, heads of {head_dim} and patches of {patch}"
            raise CheckpointError(checkpoint.path, cause)
        self.patch_samples = patch // _CHANNELS
        self.running_std = frozen(weights.vector("running_std", 1))
        self.project_in = weights.linear("project_in", width, self.latent_channels, bias=True)
        self.new_tokens = frozen(weights.vector("new_tokens", width))
        self.blocks = nn.ModuleList(_block(w, width, head_dim) for w in weights.numbered("blocks"))
        self.mapping = weights.linear("mapping", patch, TAPS * width, bias=True)
        half = max(head_dim // 4, 16)
        frequencies = 10000 ** -(torch.arange(half, dtype=torch.float64) / half)
        angles = torch.arange(_GROUP)[:, None] * frequencies
        self.rope = frozen(torch.cat((angles.cos(), angles.sin()), dim=1).float())

    def _run(self, blocks: Iterable[nn.Module], x: Tensor) -> Tensor:
        for block in blocks:
            x = block(x, [_GROUP] * (len(x) // _GROUP), self.rope)
        return x

    def _first_half(self, latent: Tensor, tile_frames: int) -> Iterator[Tensor]:
        for tile in latent.split(tile_frames, dim=1):
            frames = self.project_in(tile.t().to(self.rope) * self.running_std)
            tokens = self.new_tokens.repeat(len(frames) + len(frames) % 2, _FRAME, 1)
            tokens[: len(frames), 0] = frames
            tokens[len(frames) :, 0] = 0
            yield self._run(self.blocks[: len(self.blocks) // 2], tokens.flatten(0, 1))

    def _second_half(self, tiles: Iterator[Tensor]) -> Iterator[Tensor]:
        """Its groups are shifted by a frame, with a copy of the first and last frame at the ends."""
        blocks = self.blocks[len(self.blocks) // 2 :]
        tile: Tensor | None = next(tiles)
        before = None
        while tile is not None:
            following = next(tiles, None)
            parts = [tile[:_FRAME] if before is None else before]
            parts += [tile, tile[-_FRAME:]] if following is None else [tile[:-_FRAME]]
            frames = self._run(blocks, torch.cat(parts)).unflatten(0, (-1, _FRAME))
            yield frames[before is None : len(frames) - (following is None), 1:].flatten(0, 1)
            before, tile = tile[-_FRAME:], following

    def _patches(self, tiles: Iterator[Tensor]) -> Iterator[Tensor]:
        """The convolution, as a product with overlapping runs of three tokens."""
        zeros = torch.zeros_like(self.new_tokens)[None]
        kept, width = zeros, zeros.shape[1]
        for tile in chain(tiles, [zeros]):
            x = torch.cat((kept, tile))
            yield self.mapping(x.view(-1).unfold(0, TAPS * width, width))
            kept = x[1 - TAPS :]

    @decoding()
    def decode(
        self, latent: Any, *, progress: Progress | None = None, tile_frames: int | None = None
    ) -> Tensor:
        """[B, 256, T] as float32 audio of [B, 2, 4096 T] on the CPU, which may pass full scale.

        `progress(frames, total)` may raise to stop. `tile_frames` is even, and changes no sample.
        """
        latent = as_tensor("the latent", latent)
        latent = latent[None] if latent.dim() == 2 else latent
        if latent.dim() != 3 or latent.shape[1] != self.latent_channels or 0 in latent.shape:
            raise ValueError(
                f"the latent must be [batch, {self.latent_channels}, frames], got {list(latent.shape)}"
            )
        batch, _, frames = latent.shape
        if tile_frames is None:
            tile_frames = tokens_at_once(self.rope.device) // _GROUP * 2
        if tile_frames < 2 or tile_frames % 2:
            raise ValueError(f"tile_frames must be even and positive, got {tile_frames}")
        audio = torch.empty(
            batch,
            _CHANNELS,
            frames * _PATCHES,
            self.patch_samples,
            dtype=torch.float32,
        )
        for item in range(batch):
            done = 0
            for patches in self._patches(
                self._second_half(self._first_half(latent[item], tile_frames))
            ):
                wanted = self._checked(patches)[: frames * _PATCHES - done]
                audio[item, :, done : done + len(wanted)] = wanted.unflatten(
                    1, (_CHANNELS, -1)
                ).transpose(0, 1)
                done += len(wanted)
                if progress:
                    progress(item * frames + done // _PATCHES, batch * frames)
        return audio.flatten(2)
