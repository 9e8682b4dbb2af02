"""Finds and replaces the layers of any `nn.Module`."""

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ..quantized import QuantizedWeight
from .embedding import Int8Embedding
from .fused_steps import fuse_steps
from .layer import QuantizedLayer
from .linear import Int8Linear

Model = TypeVar("Model", bound=nn.Module)


def aliases(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each tensor of the state dict, with all the names that it has."""
    groups: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(groups.values())


def owner_of(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that are not in the state dict."""
    return {
        name: buffer
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if name.rpartition(".")[2] in owner_of(model, name)._non_persistent_buffers_set
    }


def _is_plain(layer: nn.Module) -> bool:
    """A layer with hooks or its own `forward` is not, since they would be lost. Nor is the output layer
    of `MultiheadAttention`, whose parent would dequantise it on every call."""
    return (
        getattr(layer.forward, "__func__", None) in (nn.Linear.forward, nn.Embedding.forward)
        and not isinstance(layer, NonDynamicallyQuantizableLinear)
        and getattr(layer, "max_norm", None) is None
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and layer.state_dict().keys() <= {"weight", "bias"}
    )


def is_swappable(model: nn.Module, names: list[str]) -> bool:
    """Whether the tensor with these names is only the weight of plain linear layers and embeddings."""
    return all(name.endswith(".weight") and _is_plain(owner_of(model, name)) for name in names)


def _with_weight(layer: nn.Module, weight: QuantizedWeight) -> QuantizedLayer:
    if isinstance(layer, QuantizedLayer):
        layer.set_weight(weight)
        return layer
    if isinstance(layer, nn.Embedding):
        return Int8Embedding(layer, weight)
    assert isinstance(layer, nn.Linear)
    return Int8Linear.from_weight(layer, weight)


def swap(model: nn.Module, weights: Mapping[nn.Module, QuantizedWeight]) -> None:
    """Gives each layer its weight, and replaces it first if it is a float one."""
    replacements = {layer: _with_weight(layer, weight) for layer, weight in weights.items()}
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
    if weights:
        fuse_steps(model)


def uncompiled(model: nn.Module) -> nn.Module:
    """`torch.compile` wraps a model, and the wrapper's name must not get into a file."""
    return getattr(model, "_orig_mod", model)
