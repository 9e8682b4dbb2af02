"""What a parent module sees when it reads an INT8 layer's `.weight`."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..quantized import QuantizedWeight


class Layer(Protocol):
    float_dtype: torch.dtype

    @property
    def quantized(self) -> QuantizedWeight: ...

    def apply_weight(self, x: Tensor, bias: Tensor | None = None) -> Tensor: ...


class WeightView(Tensor):
    """A read-only float tensor that is dequantised only if its values are used.

    Parents cast activations to `weight.dtype`, or multiply by the weight themselves. With the bare
    codes, both would give noise.
    """

    layer: Layer

    def __new__(cls, layer: Layer) -> "WeightView":
        weight = layer.quantized
        view = Tensor._make_wrapper_subclass(
            cls, weight.shape, dtype=layer.float_dtype, device=weight.codes.device
        )
        view.layer = layer
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({self.layer})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls):
            return args[1].layer.apply_weight(args[0], *args[2:], **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:  # `.data` must stay read-only too
            return cls(args[0].layer)
        if func._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            raise RuntimeError("an INT8 layer's weight is read-only; change it before quantising")
        args, kwargs = tree_map_only(
            cls, lambda view: view.layer.quantized.dequantize(view.dtype), (args, kwargs or {})
        )
        return func(*args, **kwargs)
