"""Quantises a checkpoint, one tensor at a time."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from ..files import check_destination, replacing
from ..quantized import QuantizedWeight, TensorWiseINT8Layout
from .entries import Checkpoint, StoredTensor, StoredWeight
from .families import family_of, prepared
from .guard import measured_layers, misread_parts, refuse_adapters, with_guards
from .recipes import NOTHING_CHOSEN, Recipe, linear_weights, token_tables
from .report import measure, summarize
from .writing import Progress, write_checkpoint


def quantized(
    source: Checkpoint, recipe: Recipe, measurements: list[dict[str, Any]] | None = None
) -> Checkpoint:
    """The same checkpoint, whose chosen layers are quantised as they are loaded.

    Layers that are quantised already keep their codes, unless the recipe gives them fewer bits. Each
    load adds its errors to `measurements`.
    """
    shapes = {name: entry.shape for name, entry in source.entries.items()}
    kept = () if recipe.include else misread_parts(shapes)
    family = family_of(shapes)

    def open_to_choice(names: list[str]) -> list[str]:
        return [
            name
            for name in names
            if name not in kept
            and not (family and name.startswith(family.always_float))
            and (isinstance(e := source.entries[name], StoredWeight) or e.dtype.is_floating_point)
        ]

    def layer(name: str, layout: TensorWiseINT8Layout) -> StoredWeight:
        def load() -> QuantizedWeight:
            w = entry.peek() if isinstance(entry, StoredTensor) else entry.load_as(torch.float32)
            try:
                weight = QuantizedWeight.quantize(w, layout)
            except ValueError as error:
                raise CheckpointError(source.path, str(error), name) from error
            if measurements is not None:
                measurements.append(measure(name, w, weight))
            return weight

        entry = source.entries[name]
        marked = entry if isinstance(entry, StoredTensor) else entry.layout
        layout = replace(layout, full_precision=marked.full_precision)
        n, k = shapes[name]
        return StoredWeight(QuantizedWeight.zeros(layout, n, k, "meta"), load, converted=True)

    chosen = recipe.choose(
        shapes,
        open_to_choice(linear_weights(shapes)),
        open_to_choice(token_tables(shapes)),
        measured_layers(source),
    )
    held = source.int8_layers()
    layers = {
        name: layer(name, layout)
        for name, layout in chosen.items()
        if name not in held or layout.bits < held[name].layout.bits
    }
    return replace(source, entries={**source.entries, **layers})


def converted(
    source: Checkpoint,
    recipe: Recipe,
    measurements: list[dict[str, Any]] | None = None,
    *,
    guard: bool = True,
) -> Checkpoint:
    """What `convert` writes."""
    result = with_guards(quantized(prepared(source), recipe, measurements), guard)
    if not any(layer.converted for layer in result.int8_layers().values()):
        refuse_adapters(source, source.entries)
        already = len(source.int8_layers())
        cause = (
            f"{NOTHING_CHOSEN} ({already} layers are quantised already)"
            if already
            else NOTHING_CHOSEN
        )
        raise CheckpointError(source.path, cause)
    return result


def convert(
    source: Checkpoint,
    destination: Path,
    recipe: Recipe,
    report: Path | None = None,
    progress: Progress | None = None,
    *,
    guard: bool = True,
    overwrite: bool = True,
) -> Checkpoint:
    """Writes the quantised checkpoint, and returns what it holds. Nothing of the source is changed."""
    start = time.perf_counter()
    if destination.suffix != ".safetensors":
        raise ValueError(f"{destination} must end in .safetensors")
    measurements: list[dict[str, Any]] = []
    result = converted(source, recipe, measurements if report else None, guard=guard)
    check_destination(destination, source.files, overwrite)
    if report:
        check_destination(report, [*source.files, destination], overwrite)
    write_checkpoint(result, destination, progress)
    if report:
        summary = summarize(source, destination, measurements, time.perf_counter() - start)
        with replacing(report) as file:
            file.write(json.dumps(summary, indent=1).encode())
    return result
