"""The `comfy-int8` command. Each module here is one subcommand, with `add_arguments` and `run`."""

import argparse
import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from . import bench, decode, demo, doctor, inspect, quantize, speak


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A shutdown or a closed terminal then closes and cleans up our files, as Ctrl-C does."""
    names = ("SIGTERM", "SIGHUP", "SIGBREAK")
    numbers = [
        number
        for name in (names if threading.current_thread() is threading.main_thread() else ())
        # Under nohup, SIGHUP stays ignored.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's encoding lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="comfy-int8", description="Make and run INT8 checkpoints."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (quantize, inspect, speak, decode, demo, bench, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    words = sys.argv[1:] if arguments is None else arguments
    # Only a subcommand's own parser lets its positional arguments follow its options.
    chosen = commands.choices.get(words[0]) if words else None
    options = chosen.parse_intermixed_args(words[1:]) if chosen else parser.parse_args(words)
    try:
        with _unwinding_on_signals():
            options.run(options)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"comfy-int8: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
