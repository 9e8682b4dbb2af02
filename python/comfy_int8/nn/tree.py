"""Finds and replaces the layers of any `nn.Module`."""

from typing import TypeVar, cast

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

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


def is_swappable(model: nn.Module, names: list[str]) -> bool:
    """Whether the tensor with these names is the weight of one plain linear layer, and of nothing else.

    A layer with hooks or its own `forward` stays, since they would be lost. So does the output layer of
    `MultiheadAttention`, whose parent would dequantise it on every call.
    """
    layer, *others = (owner_of(model, name) for name in names)
    return (
        all(name.endswith(".weight") for name in names)
        and isinstance(layer, nn.Linear)
        and getattr(layer.forward, "__func__", None) is nn.Linear.forward
        and not isinstance(layer, NonDynamicallyQuantizableLinear)
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and layer.state_dict().keys() <= {"weight", "bias"}
        and all(other is layer for other in others)
    )


def swappable_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """By each name of their weight."""
    return {
        name: cast(nn.Linear, owner_of(model, name))
        for _, names in aliases(model)
        if names[0].endswith(".weight") and is_swappable(model, names)
        for name in names
    }


def swap(model: nn.Module, replacements: dict[nn.Module, Int8Linear]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]


def uncompiled(model: nn.Module) -> nn.Module:
    """`torch.compile` wraps a model, and the wrapper's name must not get into a file."""
    return getattr(model, "_orig_mod", model)
