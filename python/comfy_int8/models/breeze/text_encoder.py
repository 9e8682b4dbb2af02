"""Breeze's text encoder: a bidirectional T5Gemma 2, and the projection to the backbone's width."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import Config
from ..projection import frozen
from ..transformer import UNLIMITED, Attention, GemmaLayer, Sizes, Transformer, rope_frequencies
from ..weights import Weights

_NORMS = ("pre_self_attn", "post_self_attn", "pre_feedforward", "post_feedforward")


def _layers(weights: Weights, config: Config, sizes: Sizes) -> list[GemmaLayer]:
    config.choice("hidden_activation", "gelu_pytorch_tanh")
    reach = config.integer("sliding_window")
    windows = {
        "full_attention": (UNLIMITED, UNLIMITED),
        "sliding_attention": ((reach - 1) // 2, reach // 2),
    }
    kinds = config.values.get("layer_types")
    if (
        not isinstance(kinds, list)
        or len(kinds) != sizes.layers
        or any(k not in [*windows] for k in kinds)
    ):
        raise config.error("layer_types", f"{sizes.layers} of {' and '.join(windows)}")
    frequencies = {
        kind: rope_frequencies(config.section("rope_parameters").section(kind), sizes.head_dim)
        for kind in set(kinds)
    }
    scale = config.number("query_pre_attn_scalar") ** -0.5

    def layer(source: Weights, kind: str) -> GemmaLayer:
        attention = Attention(
            source / "self_attn", sizes, frequencies[kind], windows[kind], 1, scale
        )
        return GemmaLayer(source, attention, _NORMS)

    return [layer(weights / f"layers.{i}", kind) for i, kind in enumerate(kinds)]


class TokenTable(nn.Module):
    """A text touches few of its 600 MB, so it stays on the CPU wherever the model goes."""

    end_of_image: Tensor

    def __init__(self, weights: Weights, width: int, end_of_image_id: int) -> None:
        super().__init__()
        self.table = weights.table("embed_tokens", None, width)
        self.register_buffer("end_of_image", weights.float32("embed_tokens.eoi_embedding", width))
        self.end_of_image_id = end_of_image_id

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TokenTable":
        return self

    def forward(self, ids: Sequence[int]) -> Tensor:
        index = torch.tensor(ids, device=self.end_of_image.device)
        x = self.table(index) * self.table.width**0.5
        x[index == self.end_of_image_id] = self.end_of_image
        return x


class TextEncoder(nn.Module):
    def __init__(self, weights: Weights, config: Config, width: int) -> None:
        super().__init__()
        sizes, own = Sizes.read(config), weights / "text_encoder"
        self.tokens = TokenTable(own, sizes.hidden, config.integer("eoi_token_index", 0))
        self.transformer = Transformer(_layers(own, config, sizes))
        self.norm = frozen(own.float32("norm.weight", sizes.hidden) + 1)
        self.projection = weights.linear("text_encoder_proj", width, sizes.hidden)

    def states(self, ids: Sequence[int]) -> Tensor:
        """One segment, [tokens, hidden], after the final norm."""
        x = self.transformer(self.tokens(ids).to(self.norm.device)[None])[0]
        return F.rms_norm(x, x.shape[-1:], self.norm, self.transformer.sizes.eps)

    def forward(self, ids: Sequence[int]) -> Tensor:
        return self.projection(self.states(ids))
