"""Show what a checkpoint holds, and check its quantised layers and checksums."""

import argparse
import json
import math
import sys
from collections import defaultdict

from ..checkpoint import Entry, StoredWeight, open_checkpoint
from ..checkpoint.report import layer_counts, width_name
from .common import add_source, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="list every tensor, as JSON")


def _kind(entry: Entry) -> str:
    if not isinstance(entry, StoredWeight):
        return str(entry.dtype).removeprefix("torch.")
    layout = entry.layout
    rotation = f"ConvRot {layout.convrot_groupsize}" if layout.convrot_groupsize else "no rotation"
    scale = f"{layout.scale_groupsize} inputs" if layout.scale_groupsize else "row"
    guard = ", guarded" * entry.guarded
    width = width_name(layout.bits)
    return f"{width}, {rotation}, a scale per {scale if entry.outline.scale.dim() else 'tensor'}{guard}"


def run(options: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(options.source, options.legacy_convrot_groupsize)
    if absent := [file for file in checkpoint.files if not file.exists()]:
        print(f"Only the index is read: none of its {len(absent)} shards is here", file=sys.stderr)
    else:
        for entry in checkpoint.entries.values():
            if (
                isinstance(entry, StoredWeight) or not entry.load_briefly
            ):  # a bare map checks nothing
                entry.load()  # checks scales and checksums
    entries = checkpoint.entries
    if options.json:
        listing = {
            name: {"kind": _kind(e), "shape": e.shape, "bytes": e.nbytes}
            for name, e in entries.items()
        }
        print(json.dumps(listing, indent=1))
        return
    kinds = defaultdict(list)
    for name, entry in entries.items():
        kinds[_kind(entry)].append(entry)
        if options.tensors:
            print(f"{name}  {list(entry.shape)}  {_kind(entry)}")
    print(f"{checkpoint.path}: {len(entries)} tensors, {layer_counts(checkpoint)}")
    for kind, group in sorted(kinds.items()):
        values = sum(math.prod(entry.shape) for entry in group)
        print(
            f"{len(group):6} tensors {values:16,} values {size(sum(e.nbytes for e in group)):>8}  {kind}"
        )
