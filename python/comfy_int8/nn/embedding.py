"""The INT8 counterpart of `nn.Embedding`."""

from torch import Tensor, nn

from ..quantized import QuantizedWeight
from .layer import QuantizedLayer


class Int8Embedding(QuantizedLayer):
    """A table of which only the rows that are looked up are dequantised."""

    def __init__(self, like: nn.Embedding, weight: QuantizedWeight) -> None:
        """A table with this weight, and the sizes, dtype and mode of `like`."""
        super().__init__(weight, like.weight.dtype)
        self.num_embeddings, self.embedding_dim = like.num_embeddings, like.embedding_dim
        self.padding_idx = like.padding_idx
        self.train(like.training)

    def forward(self, ids: Tensor) -> Tensor:
        return self.quantized.embedding(ids, self.float_dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {super().extra_repr()}"
