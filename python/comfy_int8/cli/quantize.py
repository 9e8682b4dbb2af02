"""Convert a float checkpoint to INT8, or to fewer bits."""

import argparse

from ..checkpoint import Recipe, convert, open_checkpoint
from ..checkpoint.recipes import parse_bits
from ..checkpoint.report import caveats, layer_counts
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
        "--bits",
        action="append",
        default=[],
        metavar="[GLOB=]BITS",
        help="3, 4, 5, 6 or 8 (the default), for all layers or for those that match; repeatable",
    )
    parser.add_argument(
        "--embeddings",
        action="store_true",
        help="also quantise token tables and output heads, to 8 bits unless --bits names them",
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
        help="one scale for each G inputs (default: 16 below 8 bits; else one a row, as ComfyUI needs)",
    )
    parser.add_argument(
        "--no-guard",
        dest="guard",
        action="store_false",
        help="write ComfyUI's form even of a model that its stock loaders would misread as noise",
    )


def run(options: argparse.Namespace) -> None:
    recipe = Recipe(
        options.include,
        options.exclude,
        options.convrot_groupsize,
        options.scale_groupsize,
        parse_bits(options.bits),
        options.embeddings,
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
        f"Wrote {options.destination}: {layer_counts(result)}, "
        f"{size(before)} to {size(options.destination.stat().st_size)}"
    )
    for line in caveats(result):
        print(line)
