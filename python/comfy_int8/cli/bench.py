"""Race the INT8 linear layer against the other libraries on this CPU, in about a minute."""

import argparse
import json
import sys
from dataclasses import asdict

from ..bench.layers import MB, summarize, summary_lines, table_head, table_row, time_layer
from ..bench.peers import peers
from ..bench.timing import describe_machine
from ..files import check_destination, replacing
from ..ops.checks import MAX_K
from .common import path

_SHAPES = ((2048, 2048), (3072, 768), (1536, 8960), (3072, 3072))  # Breeze, SAM 3D, Wan and Flux
_MAX_VALUES = 1 << 28


def _size(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MAX_K:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to {MAX_K}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--json",
        type=path,
        nargs="?",
        const=path("-"),
        metavar="FILE",
        help="also write the results as JSON, to this file or else to standard output",
    )
    add(
        "--shape",
        type=_size,
        nargs=2,
        action="append",
        metavar=("N", "K"),
        help="a weight to time; repeatable",
    )
    add(
        "--rows",
        type=_size,
        nargs="+",
        default=[1, 4, 16, 77, 512],
        metavar="M",
        help="numbers of tokens",
    )


def run(options: argparse.Namespace) -> None:
    shapes, rows = options.shape or _SHAPES, sorted(set(options.rows))
    if any(max(n * k, rows[-1] * n, rows[-1] * k) > _MAX_VALUES for n, k in shapes):
        raise ValueError(f"each matrix may have at most {_MAX_VALUES} values")
    to_stdout = str(options.json) == "-"
    if options.json and not to_stdout:
        check_destination(options.json)
    table = sys.stderr if to_stdout else sys.stdout
    print(describe_machine(), table_head(peers()), sep="\n", file=table)
    timings = []
    for n, k in shapes:
        for timing in time_layer(n, k, rows, peers(), min(128 * MB, 256 * n * k), 0.5):
            timings.append(timing)
            print(table_row(timing), file=table, flush=True)
    print(*summary_lines(timings), sep="\n", file=table)
    results = {"machine": describe_machine(), "results": [asdict(t) for t in timings]}
    text = json.dumps(results | {"summary": summarize(timings)}, indent=1)
    if to_stdout:
        print(text)
    elif options.json:
        with replacing(options.json) as file:
            file.write(text.encode())
