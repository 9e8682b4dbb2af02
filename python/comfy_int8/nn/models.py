"""Quantises and saves any `nn.Module`."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from ..checkpoint import Checkpoint, Recipe, StoredTensor
from ..checkpoint.dialects import with_int8_layers
from ..checkpoint.guard import with_guards
from ..checkpoint.recipes import NOTHING_CHOSEN
from ..checkpoint.writing import write_checkpoint
from ..errors import CheckpointError
from ..files import PathLike, check_destination
from .linear import Int8Linear
from .prebuilt import Prebuilt
from .tree import Model, aliases, owner_of, swap, swappable_layers, uncompiled


def quantize_model(
    model: Model,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    convrot_groupsize: int | None = None,
    scale_groupsize: int = 0,
) -> Model:
    """Swaps a model's linear layers for `Int8Linear`, in place. After an error it is unchanged.

    The options are those of `Recipe`. Tied weights stay float.
    """
    if isinstance(model, nn.Linear):
        raise ValueError("a bare layer cannot be swapped in place; use Int8Linear.from_linear")
    layers = swappable_layers(model)
    shapes = {name: tuple(tensor.shape) for tensor, names in aliases(model) for name in names}
    chosen = Recipe(include, exclude, convrot_groupsize, scale_groupsize).choose(
        shapes, list(layers)
    )
    if not chosen:
        raise ValueError(NOTHING_CHOSEN)
    replacements: dict[nn.Module, Int8Linear] = {}
    for name, layout in chosen.items():
        try:
            replacements[layers[name]] = Int8Linear.from_linear(layers[name], layout)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    swap(model, replacements)
    return model


def _contents(model: nn.Module, path: Path) -> dict[str, StoredTensor]:
    """The state dict, with each tied float tensor under its first name only."""
    contents = {}
    for tensor, names in aliases(model):
        if tensor.is_meta:
            raise CheckpointError(path, "it is on the meta device, so it has no values", names[0])
        whole = isinstance(owner_of(model, names[0]), Int8Linear)
        contents.update(dict.fromkeys(names if whole else names[:1], StoredTensor.of(tensor)))
    return contents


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
