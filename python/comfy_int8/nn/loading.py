"""Fills any `nn.Module` from a checkpoint."""

import re
from collections import defaultdict
from dataclasses import replace

from torch import Tensor, nn

from ..checkpoint import Checkpoint, Int8Layer, StoredTensor, open_checkpoint
from ..errors import CheckpointError
from ..files import PathLike
from .linear import Int8Linear
from .meta_buffers import values_for_meta_buffers
from .tree import Model, aliases, owner_of, swap, swappable_layers, uncompiled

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
    """A Hugging Face file may have older names than its model, and may lack the body's prefix."""
    known, prefix = model.state_dict().keys(), getattr(model, "base_model_prefix", "")

    def modern(name: str) -> str:
        renamed = (re.sub(old, new, name) for old, new in _RENAMES)
        names = [name, *renamed]
        fits = (new for start in ("", f"{prefix}.") for new in names if start + new in known)
        return next(fits, name)

    entries = {modern(name): entry for name, entry in checkpoint.entries.items()}
    prefixed = {f"{prefix}.{name}": entry for name, entry in entries.items()}
    return replace(
        checkpoint,
        entries=prefixed
        if known.isdisjoint(entries) and not known.isdisjoint(prefixed)
        else entries,
    )


def _check_all_used(model: nn.Module, checkpoint: Checkpoint) -> None:
    known = {*model.state_dict(), *(name for name, _ in model.named_buffers())}
    # Hugging Face models list the leftovers of old files that they ignore.
    ignored = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    ignored += [r"\.attn\.(masked_)?bias$", r"rotary_emb\.inv_freq$"]
    for name in sorted(checkpoint.entries.keys() - known):
        if not any(re.search(pattern, name) for pattern in ignored):
            cause = "the model has no such tensor; strict=False leaves it unused"
            raise CheckpointError(checkpoint.path, cause, name)


def _read_tensor(checkpoint: Checkpoint, name: str, target: Tensor) -> Tensor:
    entry = checkpoint.entries.get(name)
    if target.is_floating_point() or entry is None or entry.shape != target.shape:
        entry = checkpoint.require(name, *target.shape)
    if isinstance(entry, StoredTensor) and not target.is_meta:
        return entry.load()  # it is cast as it is copied, so no second model is held
    value = entry.load_as(target.dtype)
    return nn.Parameter(value, target.requires_grad) if isinstance(target, nn.Parameter) else value


def load_model(
    model: Model,
    path: PathLike,
    *,
    strict: bool = True,
    legacy_convrot_groupsize: int | None = None,
) -> Model:
    """Fills a model from a checkpoint, in place. After an error it is unchanged.

    Linear layers that the file holds as INT8 become `Int8Linear`, over the file's own mapped bytes. An
    INT8 weight of any other module is dequantised. Tensors on the meta device are placed on the CPU.
    """
    inner = uncompiled(model)
    _fill(inner, _named_as_in(inner, open_checkpoint(path, legacy_convrot_groupsize)), strict)
    return model


def _fill(model: nn.Module, checkpoint: Checkpoint, strict: bool) -> None:
    swappable = swappable_layers(model)
    layers: dict[nn.Linear | Int8Linear, tuple[Tensor, Tensor, Int8Layer]] = {}
    tensors: dict[bool, dict[str, Tensor]] = defaultdict(dict)  # by whether the target is on meta
    for target, names in aliases(model):
        name = next((name for name in names if name in checkpoint.entries), names[0])
        owner, entry = owner_of(model, name), checkpoint.entries.get(name)
        is_int8 = isinstance(owner, Int8Linear) and not name.endswith("bias")
        if is_int8 and not name.endswith("weight"):
            continue  # the scale and the marker come with the weight
        if is_int8 or (name in swappable and isinstance(entry, Int8Layer)):
            entry = checkpoint.require(name, *target.shape)
            if not isinstance(entry, Int8Layer):
                raise CheckpointError(checkpoint.path, "it is float, and the layer is INT8", name)
            assert isinstance(owner, nn.Linear | Int8Linear)
            codes, scale = (t.to("cpu" if target.is_meta else target.device) for t in entry.load())
            layers[owner] = (codes, scale, entry)
        else:
            tensors[target.is_meta].update(
                dict.fromkeys(names, _read_tensor(checkpoint, name, target))
            )
    if strict:
        _check_all_used(model, checkpoint)
    computed = values_for_meta_buffers(model)

    for module, name, value in computed:
        setattr(module, name, value)
    for on_meta, values in tensors.items():
        model.load_state_dict(values, strict=False, assign=on_meta)
    replacements: dict[nn.Module, Int8Linear] = {}
    for layer, (codes, scale, entry) in layers.items():
        if isinstance(layer, Int8Linear):
            layer.set_weight(codes, scale, entry.layout)
        else:
            replacements[layer] = Int8Linear.from_codes(layer, codes, scale, entry.layout)
    swap(model, replacements)
