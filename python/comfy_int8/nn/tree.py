"""Finds and replaces the layers of any `nn.Module`."""

from typing import TypeVar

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


def swappable_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The plain linear layers, by each name of their weight, that no other module's weight is tied to.

    A layer with hooks or its own `forward` stays, since they would be lost. So does the output layer of
    `MultiheadAttention`, whose parent would dequantise it on every call.
    """
    found = {}
    for _, names in aliases(model):
        if all(name.endswith(".weight") for name in names):
            layer, *others = (owner_of(model, name) for name in names)
            if (
                isinstance(layer, nn.Linear)
                and getattr(layer.forward, "__func__", None) is nn.Linear.forward
                and not isinstance(layer, NonDynamicallyQuantizableLinear)
                and not (layer._forward_hooks or layer._forward_pre_hooks)
                and layer.state_dict().keys() <= {"weight", "bias"}
                and all(other is layer for other in others)
            ):
                found.update(dict.fromkeys(names, layer))
    return found


def swap(model: nn.Module, replacements: dict[nn.Module, Int8Linear]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]


def uncompiled(model: nn.Module) -> nn.Module:
    """`torch.compile` wraps a model, and the wrapper's name must not get into a file."""
    return getattr(model, "_orig_mod", model)
