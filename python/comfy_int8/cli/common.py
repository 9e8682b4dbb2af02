"""What the subcommands share."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=path,
        help="a safetensors, .ckpt or cpu-amx file, a Hugging Face folder, or an MLC cache",
    )
    parser.add_argument(
        "--legacy-convrot-groupsize",
        type=int,
        metavar="G",
        help="how the INT8 layers of a file without markers were rotated; 0 for not at all",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="(default: a GPU if there is one)")
    parser.add_argument(
        "--precision",
        choices=("stored", "int8", "float"),
        default="stored",
        help="as in the file (the default), quantised while loading, or float32 as a reference",
    )


@contextmanager
def progress_bar(**style: Any) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of how much is done and the total. The bar appears at its first call."""
    bars: list[Any] = []

    def show(done: int, total: int) -> None:
        if not bars:
            bars.append(tqdm(total=total, **style))
        bars[0].total = total
        bars[0].update(done - bars[0].n)

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()


def size(count: float) -> str:
    return tqdm.format_sizeof(count, "B")
