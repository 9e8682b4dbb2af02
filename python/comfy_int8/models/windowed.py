"""The transformer block of both decoders, which attends within windows of consecutive tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .projection import Projection, frozen


def tokens_at_once(device: torch.device) -> int:
    """On a CPU a block's intermediates should stay in cache, and on a GPU launches should be few."""
    return 816 if device.type == "cpu" else 32768


class WindowBlock(nn.Module):
    """A norm before attention and before the MLP: five operator calls in all.

    The norms are dynamic tanh if `tanh_norms` gives those of attention, the MLP and the heads.
    Otherwise they are layer norms without weights, and the heads have none.
    """

    def __init__(
        self,
        projections: Sequence[Projection],
        activation: str,
        heads: int,
        head_dim: int,
        tanh_norms: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.qkv, self.out, self.up, self.down = projections
        self.activation = activation
        self.head_shape = (-1, heads, head_dim)
        self.norm = "dynamic_tanh" if tanh_norms else "layer_norm"
        self.attention_norm, self.mlp_norm, self.head_norms = (
            frozen(tanh_norms[i]) if tanh_norms else None for i in range(3)
        )

    def forward(self, x: Tensor, lengths: Sequence[int], rope: Tensor | None = None) -> Tensor:
        """x is [tokens, width], and `lengths` cuts it into windows."""
        qkv = self.qkv(x, input_act=self.norm, norm_weight=self.attention_norm)
        mixed = torch.ops.int8._window_attention.default(
            qkv.unflatten(1, self.head_shape), lengths, self.head_norms, rope
        )
        del qkv  # so that the MLP reuses memory that is in cache
        x = self.out(mixed, residual=x)
        hidden = self.up(x, input_act=self.norm, norm_weight=self.mlp_norm)
        return self.down(hidden, input_act=self.activation, residual=x)
