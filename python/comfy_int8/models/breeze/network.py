"""Breeze's language model. The backbone predicts a frame's first code, the depth decoder the rest."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import Config
from ..projection import Projection, frozen
from ..transformer import Cache, gated_transformer
from ..weights import Weights
from .prompts import Segment
from .text_encoder import TextEncoder


class DepthDecoder(nn.Module):
    def __init__(
        self, weights: Weights, config: Config, width: int, books: int, classes: int
    ) -> None:
        super().__init__()
        self.transformer = gated_transformer(weights / "model", config)
        hidden = self.transformer.sizes.hidden
        self.projector = weights.linear("model.inputs_embeds_projector", hidden, width)
        self.norm = frozen(weights.float32("model.norm.weight", hidden))
        heads = weights.stored(
            "codebooks_head.weight", books - 1, hidden, classes, briefly=True
        )  # [in, out]
        self.heads = nn.ModuleList(Projection([head.t().contiguous()]) for head in heads)

    def forward(self, x: Tensor, cache: Cache | None, start: int) -> Tensor:
        """The logits of the code whose index is the position of x's last token."""
        y = self.transformer(self.projector(x), cache, start)[:, -1]
        return self.heads[start + x.shape[1] - 2](
            y, input_act="rms_norm", norm_weight=self.norm, norm_eps=self.transformer.sizes.eps
        )


class Network(nn.Module):
    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__()
        self.moves = 0  # each may change where the weights are
        self.books = config.integer("num_codebooks", 2)
        self.codebook_size = config.section("codec_config").integer("codebook_size")
        # The classes between the codebook's and the end of speech are reserved.
        self.end_of_speech = config.integer("vocab_size", self.codebook_size)
        self.closing_code = config.integer("codebook_eos_token_id", 0)
        self.context = (
            config.integer("max_position_embeddings")
            if "max_position_embeddings" in config
            else 2048
        )
        if self.closing_code >= self.end_of_speech:
            raise config.error("codebook_eos_token_id", "below vocab_size")

        self.backbone = gated_transformer(
            weights / "backbone_model", config.section("backbone_config"), head_norms=True
        )
        width = self.backbone.sizes.hidden
        self.norm = frozen(weights.float32("backbone_model.norm.weight", width))
        self.head = weights.linear("lm_head", self.end_of_speech + 1, width)
        self.text_encoder = TextEncoder(weights, config.section("text_encoder_config"), width)
        self.depth = DepthDecoder(
            weights / "depth_decoder",
            config.section("depth_decoder_config"),
            width,
            self.books,
            self.end_of_speech,
        )
        # One table serves both decoders, and exports differ in which name they keep.
        table = "depth_decoder.model.embed_tokens"
        twin = "backbone_model.embed_tokens.embed_audio_tokens"
        name = twin if f"{twin}.weight" in weights and f"{table}.weight" not in weights else table
        self.table = weights.table(name, self.books * self.end_of_speech, width)
        self.book_starts = frozen(torch.arange(self.books) * self.end_of_speech)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Network":
        self.moves += 1
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self.moves += 1
        super()._load_from_state_dict(*arguments, **options)

    @property
    def device(self) -> torch.device:
        return self.norm.device

    def embed_frames(self, codes: Tensor) -> Tensor:
        """[frames, books] to [frames, width]."""
        return self.table(codes + self.book_starts).sum(1)

    def embed_segment(self, segment: Segment) -> Tensor:
        if isinstance(segment, Tensor):  # a reference clip's frames, then one that closes it
            return self.embed_frames(
                F.pad(segment, (0, 0, 0, 1), value=self.closing_code).to(self.device)
            )
        return self.text_encoder(segment)

    def advance(self, x: Tensor, cache: Cache | None, starts: Tensor | int) -> Tensor:
        """Feeds [sequences, tokens, width] to the backbone. Returns the last token's normed state."""
        state = self.backbone(x, cache, starts)[:, -1]
        return F.rms_norm(state, state.shape[-1:], self.norm, self.backbone.sizes.eps)

    def complete_frame(
        self, state: Tensor, first: Tensor, cache: Cache, pick: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """The frames [sequences, books] that start with `first`. `pick(logits, book)` gives the rest."""
        codes = [first]
        x, start = torch.stack((state, self.table(first)), dim=1), 0
        for book in range(1, self.books):
            codes.append(pick(self.depth(x, cache, start), book))
            x, start = self.table(codes[-1][:, None], book * self.end_of_speech), book + 1
        return torch.stack(codes, dim=1)
