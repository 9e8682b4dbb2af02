"""The `comfy-int8` command. Each module here is one subcommand, with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from . import bench, decode, demo, doctor, inspect, quantize, speak


def main(arguments: Sequence[str] | None = None) -> int:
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
        options.run(options)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"comfy-int8: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
