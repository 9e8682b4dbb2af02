"""Reads the values of `--cast NAME=VOICE`, where VOICE is a saved voice or a description."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..models.breeze import Speaker, Voice

_SAVED = ".safetensors"
# It ends in a suffix, starts as a path does, holds a backslash, or is one word with a slash or underscore.
_LIKE_A_PATH = re.compile(r".*\.[A-Za-z]\w+|(~|\.{0,2}/|[A-Za-z]:/).*|.*\\.*|\S*[/_]\S*", re.ASCII)
_SENTENCE_ENDS = (".", "!", "?", "。", "！", "？")


def _voice_file(value: str) -> Path | None:
    """None for a description. Whatever may be a mistyped path is refused, and never taken for one."""
    typed = os.path.expanduser(value.strip("\"'"))  # noqa: PTH111 (Path's raises for an unknown user)
    # Path's methods raise for a description that is too long to be a file's name.
    is_file, is_folder = os.path.isfile, os.path.isdir
    if is_file(typed):
        if not typed.lower().endswith(_SAVED):
            raise ValueError(f"--cast takes saved voices; make one from {value} with --save-voice")
        return Path(typed)
    if is_file(typed + _SAVED):
        raise ValueError(f"--cast: there is no file {value}; did you mean {value}{_SAVED}?")
    in_a_folder = "/" in typed and is_folder(Path(typed).parent)
    if _SAVED in typed.lower() or (
        (_LIKE_A_PATH.fullmatch(typed) or in_a_folder) and not typed.endswith(_SENTENCE_ENDS)
    ):
        raise ValueError(
            f"--cast: there is no file {value}. If that describes a voice, end it with a full stop"
        )
    return None


def _split(entry: str) -> tuple[str, str]:
    name, _, value = entry.partition("=")
    return name.strip(), value.strip()


def cast_files(entries: Iterable[str]) -> list[Path]:
    return [file for entry in entries if (file := _voice_file(_split(entry)[1]))]


def read_cast(entries: Iterable[str]) -> dict[str, Speaker]:
    """A name given twice gets both a voice and an instruction."""
    fields: dict[str, dict[str, Any]] = {}
    for name, value in map(_split, entries):
        own, file = fields.setdefault(name, {}), _voice_file(value)
        kind = "voice" if file else "instruction"
        if value and kind in own:
            raise ValueError(f"--cast gives {name} more than one {kind}")
        if value:
            own[kind] = Voice.load(file) if file else value
    return {name: Speaker(**own) for name, own in fields.items()}
