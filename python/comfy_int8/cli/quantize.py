"""Convert a float checkpoint to INT8."""

import argparse

from ..checkpoint import Recipe, convert, open_checkpoint
from ..checkpoint.guard import misread_kind
from .common import add_source, path, progress_bar, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("destination", type=path, help="the .safetensors file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    parser.add_argument("--report", type=path, help="write each layer's error to this JSON file")
    for flag, meaning in (
        ("--include", "quantise only the layers that match, such as 'mlp' or 'blocks.*.attn'"),
        ("--exclude", "keep the layers that match float"),
    ):
        parser.add_argument(
            flag, action="append", default=[], metavar="GLOB", help=f"{meaning}; repeatable"
        )
    parser.add_argument(
        "--convrot-groupsize",
        type=int,
        metavar="G",
        help="a power of 4, or 0 for no rotation (default: 256, else 64)",
    )
    parser.add_argument(
        "--scale-groupsize",
        type=int,
        default=0,
        metavar="G",
        help="one scale for each G inputs, which stock ComfyUI cannot load (default: one a row)",
    )
    parser.add_argument(
        "--no-guard",
        dest="guard",
        action="store_false",
        help="write ComfyUI's form even of a model that its stock loaders would misread as noise",
    )


def run(options: argparse.Namespace) -> None:
    recipe = Recipe(
        options.include, options.exclude, options.convrot_groupsize, options.scale_groupsize
    )
    source = open_checkpoint(options.source, options.legacy_convrot_groupsize)
    with progress_bar(desc="Quantising", unit="B", unit_scale=True) as progress:
        result = convert(
            source,
            options.destination,
            recipe,
            options.report,
            progress,
            guard=options.guard,
            overwrite=options.overwrite,
        )
    before = sum(entry.nbytes for entry in source.entries.values())
    print(
        f"Wrote {options.destination}: {len(result.int8_layers())} INT8 layers, "
        f"{size(before)} to {size(options.destination.stat().st_size)}"
    )
    if any(layer.guarded for layer in result.int8_layers().values()):
        print(
            f"ComfyUI's loaders do not read INT8 in {misread_kind(result) or 'some of these layers'}, so "
            "the file has a form that they refuse. comfy_int8.load_model reads it."
        )
