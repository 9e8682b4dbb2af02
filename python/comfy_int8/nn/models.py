"""Quantises and saves any `nn.Module`."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from ..checkpoint import Checkpoint, Recipe, StoredTensor
from ..checkpoint.dialects import with_int8_layers
from ..checkpoint.guard import with_guards
from ..checkpoint.recipes import NOTHING_CHOSEN, Bits, token_tables
from ..checkpoint.writing import write_checkpoint
from ..errors import CheckpointError
from ..files import PathLike, check_destination
from ..quantized import QuantizedWeight
from .layer import QuantizedLayer
from .prebuilt import Prebuilt
from .tree import Model, aliases, is_swappable, owner_of, swap, uncompiled


def quantize_model(
    model: Model,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    convrot_groupsize: int | None = None,
    scale_groupsize: int = 0,
    bits: Bits = 8,
    embeddings: bool = False,
) -> Model:
    """Swaps a model's linear layers for `Int8Linear`, in place. After an error it is unchanged.

    The options are those of `Recipe`. Tied weights stay float, unless one is a token table that
    `embeddings` asks for.
    """
    if isinstance(model, nn.Linear):
        raise ValueError("a bare layer cannot be swapped in place; use Int8Linear.from_linear")
    recipe = Recipe(include, exclude, convrot_groupsize, scale_groupsize, bits, embeddings)
    tensors = aliases(model)
    shapes = {name: tuple(tensor.shape) for tensor, names in tensors for name in names}
    tables = token_tables(shapes) if embeddings else []
    candidates = [
        (tensor, {name: owner_of(model, name) for name in names})
        for tensor, names in tensors
        if is_swappable(model, names)
    ]
    # Layers that share a weight change together or not at all.
    candidates = [
        (tensor, owners)
        for tensor, owners in candidates
        if len(set(owners.values())) == 1
        or (owners.keys() & tables and not any(map(recipe.excludes, owners)))
    ]
    layers = {name: layer for _, owners in candidates for name, layer in owners.items()}
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    chosen = recipe.choose(shapes, linear, [name for name in tables if name in layers])
    if not chosen:
        raise ValueError(NOTHING_CHOSEN)
    weights: dict[nn.Module, QuantizedWeight] = {}
    for tensor, owners in candidates:
        if names := sorted(owners.keys() & chosen, key=lambda name: (chosen[name].bits, name)):
            try:
                weight = QuantizedWeight.quantize(tensor.detach(), chosen[names[0]])
            except ValueError as error:
                raise ValueError(f"{names[0]}: {error}") from error
            weights.update(dict.fromkeys(owners.values(), weight))
    swap(model, weights)
    return model


def _contents(model: nn.Module, path: Path) -> dict[str, StoredTensor]:
    """The state dict, with each tied tensor under its first name only.

    A quantised layer that the model uses in several places is kept whole under each of its names.
    """
    contents = {}
    tied: set[str] = set()
    for tensor, names in aliases(model):
        if tensor.is_meta:
            raise CheckpointError(path, "it is on the meta device, so it has no values", names[0])
        first = owner_of(model, names[0])
        is_whole = isinstance(first, QuantizedLayer)
        kept = [name for name in names if owner_of(model, name) is first] if is_whole else names[:1]
        contents.update(dict.fromkeys(kept, StoredTensor.of(tensor)))
        tied.update(
            name.removesuffix("weight") + "comfy_quant" for name in names if name not in kept
        )
    return {name: stored for name, stored in contents.items() if name not in tied}


def save_model(model: nn.Module, path: PathLike, *, guard: bool = True) -> None:
    """Writes a model as one safetensors file in ComfyUI's format, all at once or not at all.

    With `guard`, layers that ComfyUI's loaders would misread get a form that they refuse.
    """
    path, model = Path(path).expanduser(), uncompiled(model)
    if isinstance(model, Prebuilt):
        raise ValueError(
            f"{type(model).__name__} rearranges its weights as it loads them, so its `load` could not "
            "read this file. `comfy-int8 quantize SOURCE DEST` writes the INT8 model that it can"
        )
    checkpoint = with_int8_layers(Checkpoint(path, _contents(model, path)))
    check_destination(path)
    write_checkpoint(with_guards(checkpoint, guard), path)
