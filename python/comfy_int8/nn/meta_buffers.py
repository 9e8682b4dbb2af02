"""Buffers that a model computes for itself have no values if it was built on the meta device."""

import copy
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn


def _rebuild(model: nn.Module, path: str, names: list[str]) -> dict[str, Tensor]:
    """Those that a Hugging Face model's `_init_weights` sets. It works on a stand-in for the module."""
    module, parts = model.get_submodule(path), path.split(".")
    owners = [model.get_submodule(".".join(parts[:i])) for i in range(len(parts), -1, -1)]
    initialize: Any = next((o._init_weights for o in owners if hasattr(o, "_init_weights")), None)
    if initialize is None or not all(p.is_meta for p in module.parameters()):
        return {}
    unset = -123  # a value that every signed dtype holds
    stand_in = copy.copy(module)
    stand_in._buffers = {
        name: torch.full_like(buffer, unset, device="cpu")
        if name in names and buffer is not None
        else buffer
        for name, buffer in module._buffers.items()
    }
    with torch.device("cpu"):
        initialize(stand_in)
    made = dict(stand_in.named_buffers(recurse=False, remove_duplicate=False))
    return {
        n: made[n]
        for n in names
        if n in made and made[n].is_signed() and not (made[n] == unset).any()
    }


def values_for_meta_buffers(model: nn.Module, filled: Container[str]) -> dict[str, Tensor]:
    """A value for each tensor on the meta device that is neither in the state dict nor `filled`.

    The model is not changed.
    """
    found = {}
    for path, module in model.named_modules():
        prefix = f"{path}.".lstrip(".")
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        names = [
            n
            for n, t in (unsaved | vars(module)).items()
            if isinstance(t, Tensor) and t.is_meta and prefix + n not in filled
        ]
        values = _rebuild(model, path, names) if names else {}
        for name in names:
            if name not in values:
                raise ValueError(
                    f"{prefix}{name} is on the meta device, and no checkpoint holds it; "
                    "give it its value before loading"
                )
            found[prefix + name] = values[name]
    return found
