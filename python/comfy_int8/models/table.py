"""The embedding of the package's own models."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..quantized import QuantizedWeight, Weight


class Table(nn.Module):
    """Gives float32 rows of a weight that stays as it was stored, quantised or not."""

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.rows, self.width = weight.shape
        self._layout = None if isinstance(weight, Tensor) else weight.layout
        tensors = {"values": weight} if isinstance(weight, Tensor) else weight.tensors()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, ids: Tensor, first_row: int = 0) -> Tensor:
        held: dict[str, Any] = self._buffers
        if self._layout is None:
            return F.embedding(ids, held["values"][first_row:]).float()
        return QuantizedWeight(self._layout, **held)[first_row:].embedding(ids)
