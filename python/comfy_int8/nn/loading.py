"""Fills any `nn.Module` from a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import methodcaller

import torch
from torch import Tensor, nn

from ..checkpoint import Checkpoint, Entry, StoredTensor, StoredWeight, open_checkpoint
from ..errors import CheckpointError
from ..files import PathLike
from ..quantized import QuantizedWeight
from .layer import QuantizedLayer
from .meta_buffers import values_for_meta_buffers
from .tree import Model, aliases, is_swappable, owner_of, swap, uncompiled, unsaved_buffers

# Names in Hugging Face's files, and what some release of transformers calls them in a model.
_RENAMES = (
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^(?=multi_modal_projector\.|vision_tower\.)", "model."),
    (r"^vision_tower\.vision_model\.", "model.vision_tower."),
)


def _named_as_in(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """A Hugging Face file may have older names than its model, and may lack the body's prefix.

    The reader of pickles takes a key `model` for a wrapper, which may be a part of the model after all.
    """
    known, prefix = model.state_dict().keys(), getattr(model, "base_model_prefix", "model")
    entries: dict[str, Entry] = {}
    for name, entry in checkpoint.entries.items():
        names = [name, *(re.sub(old, new, name) for old, new in _RENAMES)]
        fits = (new for start in ("", f"{prefix}.") for new in names if start + new in known)
        modern = next(fits, name)
        entries[name if modern in entries or modern in checkpoint.entries else modern] = entry
    body = [name for name in entries if not checkpoint.is_extra(name)]
    if known.isdisjoint(body) and any(f"{prefix}.{name}" in known for name in body):
        entries = {
            name if checkpoint.is_extra(name) else f"{prefix}.{name}": entry
            for name, entry in entries.items()
        }
    return replace(checkpoint, entries=entries)


def _check_all_used(model: nn.Module, checkpoint: Checkpoint, used: Iterable[str]) -> None:
    # Hugging Face models list the leftovers of old files that they ignore.
    ignored = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    ignored += [r"\.attn\.(masked_)?bias$", r"rotary_emb\.inv_freq$"]
    for name in sorted(checkpoint.entries.keys() - used):
        if not (checkpoint.is_extra(name) or any(re.search(pattern, name) for pattern in ignored)):
            cause = "the model has no such tensor; strict=False leaves it unused"
            raise CheckpointError(checkpoint.path, cause, name)


def _are_equal(first: Entry, second: Entry) -> bool:
    if first.shape != second.shape:
        return False
    if isinstance(first, StoredTensor) and isinstance(second, StoredTensor):
        return first.dtype == second.dtype and torch.equal(first.peek(), second.peek())
    return type(first) is type(second) and torch.equal(
        first.load_as(torch.float32), second.load_as(torch.float32)
    )


def _ties(model: nn.Module, checkpoint: Checkpoint, names: list[str]) -> list[list[str]]:
    """The names of one tensor of the model, split where the file has other values for some of them.

    Each list starts with a name that the file has, if it has any.
    """
    groups: list[list[str]] = []
    places: dict[
        tuple[nn.Module, str], list[str]
    ] = {}  # a shared module's tensor has several names
    for name in sorted(names, key=lambda name: name not in checkpoint.entries):
        place, entry = (
            (owner_of(model, name), name.rpartition(".")[2]),
            checkpoint.entries.get(name),
        )
        if entry is None:
            group = places.get(place, groups[0] if groups else [])
        else:
            group = next((g for g in groups if _are_equal(checkpoint.entries[g[0]], entry)), [])
        if places.setdefault(place, group) is not group:
            cause = f"it differs from {places[place][0]}, and the model has one module for both"
            raise CheckpointError(checkpoint.path, cause, name)
        if not group:
            groups.append(group)
        group.append(name)
    return groups


def _read_tensor(checkpoint: Checkpoint, name: str, target: Tensor, is_new: bool) -> Tensor:
    """The values to copy into `target` or, if `is_new`, the tensor that takes its place."""
    entry = checkpoint.entries.get(name)
    if target.is_floating_point() or entry is None or entry.shape != target.shape:
        entry = checkpoint.require(name, *target.shape)
    if not is_new:
        # It is cast as it is copied, so no second model is held.
        return entry.load() if isinstance(entry, StoredTensor) else entry.load_as(target.dtype)
    value = entry.load_as(target.dtype).to(_device_of(target))
    return nn.Parameter(value, target.requires_grad) if isinstance(target, nn.Parameter) else value


def _device_of(target: Tensor) -> torch.device:
    return torch.device("cpu") if target.is_meta else target.device


def load_model(
    model: Model,
    path: PathLike,
    *,
    strict: bool = True,
    mmap: bool = False,
    legacy_convrot_groupsize: int | None = None,
) -> Model:
    """Fills a model from a checkpoint, in place. After an error it is unchanged.

    Linear layers and embeddings that the file holds quantised become `Int8Linear` and `Int8Embedding`.
    Such a weight of any other module is dequantised. Tensors on the meta device are placed on the CPU.
    With `mmap` the model uses the file's own mapped bytes, and the file must then not be written into.
    """
    inner = uncompiled(model)
    checkpoint = _named_as_in(inner, open_checkpoint(path, legacy_convrot_groupsize))
    _fill(inner, checkpoint, checkpoint if mmap else checkpoint.copied(), strict)
    return model


def _fill(model: nn.Module, checkpoint: Checkpoint, lasting: Checkpoint, strict: bool) -> None:
    """`lasting` is the same checkpoint, for the tensors that the model will keep."""
    layers: dict[nn.Module, QuantizedWeight] = {}
    tensors: dict[bool, dict[str, Tensor]] = defaultdict(dict)  # by whether they are new
    for target, tied in aliases(model):
        owner = owner_of(model, tied[0])
        is_int8 = isinstance(owner, QuantizedLayer) and not tied[0].endswith("bias")
        if is_int8 and not tied[0].endswith("weight"):
            continue  # the scales and the marker come with the weight
        for i, names in enumerate(_ties(model, checkpoint, tied)):
            name, entry = names[0], checkpoint.entries.get(names[0])
            if is_int8 or (isinstance(entry, StoredWeight) and is_swappable(model, names)):
                shape = owner.quantized.shape if isinstance(owner, QuantizedLayer) else target.shape
                entry = lasting.require(name, *shape)
                if not isinstance(entry, StoredWeight):
                    raise CheckpointError(
                        checkpoint.path, "it is float, and the layer is INT8", name
                    )
                weight = entry.load().map(methodcaller("to", _device_of(target)))
                layers.update({owner_of(model, own): weight for own in names})
            else:
                is_new = target.is_meta or i > 0
                value = _read_tensor(lasting if is_new else checkpoint, name, target, is_new)
                tensors[is_new].update(dict.fromkeys(names, value))
    # Buffers that the model does not save, but that this file has.
    unsaved = {
        name: _read_tensor(lasting, name, buffer, True)
        for name, buffer in unsaved_buffers(model).items()
        if name in checkpoint.entries and checkpoint.entries[name].shape == buffer.shape
    }
    if strict:
        _check_all_used(model, checkpoint, [*model.state_dict(), *unsaved])

    for name, value in (values_for_meta_buffers(model, unsaved) | unsaved).items():
        setattr(owner_of(model, name), name.rpartition(".")[2], value)
    for is_new, values in tensors.items():
        model.load_state_dict(values, strict=False, assign=is_new)
    swap(model, layers)
