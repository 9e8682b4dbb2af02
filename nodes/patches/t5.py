"""T5's position bias, which at 512 tokens is 64 MB that ComfyUI may write four times in each layer."""

from typing import Any

import torch
from torch import Tensor, nn

from .attention import AttentionPatch, attention
from .base import INT8_AGREEMENT, Patch, class_name, is_close, is_plain, probe


def is_t5_attention(module: nn.Module) -> bool:
    return class_name(module) == "comfy.text_encoders.t5.T5Attention"


class BiasPatch(Patch):
    """The bias depends only on the distance, so its first column and first row hold all its values."""

    method = "compute_bias"

    def _from_edges(self, queries: int, keys: int, *where: Any) -> Tensor:
        column, row = (
            self.stock(queries, 1, *where)[..., 1:, 0],
            self.stock(1, keys, *where)[..., 0, :],
        )
        return torch.cat((column.flip(-1), row), -1).unfold(-1, keys, 1).flip(-2).contiguous()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def agrees() -> bool:
            return torch.equal(self._from_edges(40, 50, *args[2:]), self.stock(40, 50, *args[2:]))

        if len(args) == 4 and not kwargs and self.is_trusted(BiasPatch, agrees):
            return self._from_edges(*args)
        return self.stock(*args, **kwargs)


class MaskPatch(AttentionPatch):
    """Adds the padding's mask to the bias on our kernel, whose result lies in large pages."""

    def _masked(
        self, x: Tensor, mask: Tensor, past_bias: Tensor | None, optimized_attention: Any
    ) -> Any:
        def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, bias: Tensor) -> Tensor:
            both = torch.ops.int8._modulate.default(bias.expand(len(q), -1, -1, -1), shift=mask)
            return attention(optimized_attention, q, k, v, heads, both)

        return self.stock(x, mask=None, past_bias=past_bias, optimized_attention=attend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_known = len(args) == 1 and kwargs.keys() == {"mask", "past_bias", "optimized_attention"}
        if not (is_known and is_plain(args[0]) and is_plain(kwargs["mask"])):
            return super().__call__(*args, **kwargs)

        def agrees() -> bool:
            x, bias = probe(1, 8, args[0].shape[-1]) / 8, probe(1, self.module.num_heads, 8, 8)
            small = kwargs | {"mask": probe(1, 1, 8, 8) * 4, "past_bias": bias}
            return is_close(self._masked(x, **small)[0], self.stock(x, **small)[0], INT8_AGREEMENT)

        if self.is_trusted(MaskPatch, agrees):
            return self._masked(*args, **kwargs)
        return super().__call__(*args, **kwargs)
