"""Show the active back end, why each faster one is not in use, and the command that fixes it."""

import argparse

from ..diagnosis import diagnose


def add_arguments(_: argparse.ArgumentParser) -> None:
    """It has none."""


def run(_: argparse.Namespace) -> None:
    print(diagnose())
