"""The INT8 counterpart of `nn.Linear`."""

import torch
from torch import Tensor, nn

from ..quantized import QuantizedWeight, TensorWiseINT8Layout
from .layer import QuantizedLayer


class Int8Linear(QuantizedLayer):
    """A linear layer whose weight is int8 `codes` and float32 `weight_scale`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        convrot_groupsize: int = 0,
    ) -> None:
        """A layer of zeros, for `load_state_dict` to fill."""
        layout = TensorWiseINT8Layout(convrot_groupsize)
        super().__init__(QuantizedWeight.zeros(layout, out_features, in_features, device), dtype)
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.bias = nn.Parameter(zeros) if bias else None

    @classmethod
    def from_weight(cls, like: nn.Linear, weight: QuantizedWeight) -> "Int8Linear":
        """A layer with this weight, that shares the bias of `like` and takes its dtype and mode."""
        layer = cls(like.in_features, like.out_features, False, "meta", like.weight.dtype)
        layer.set_weight(weight)
        layer.bias = like.bias
        return layer.train(like.training)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, layout: TensorWiseINT8Layout | None = None
    ) -> "Int8Linear":
        """Quantises a layer. The default rotation is 256, else 64, else none."""
        if layout is None:
            sizes = (size for size in (256, 64) if linear.in_features % size == 0)
            layout = TensorWiseINT8Layout(next(sizes, 0))
        return cls.from_weight(linear, QuantizedWeight.quantize(linear.weight.detach(), layout))

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_weight(x, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {super().extra_repr()}"
        )
