"""Reads a dialogue script: `Name: line` lines, or a JSON list of speakers and texts."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .sentences import tidy

# Name:  [Name]:  **Name:**  **Name**:  with either colon.
_LABEL = re.compile(r"(?P<bold>\*\*)?(?P<name>[^:：*]{1,80})(?:\*\*\s*[:：]|[:：](?(bold)\s*\*\*))")
# A label that could be a misspelt name, and is not just a sentence with a colon in it.
_LIKE_A_NAME = re.compile(r"\[.*\]|[^\s,;!?，。；！？]+(?: [^\s,;!?]+){0,2}(?: ?\(.*\))?")


class Turn(NamedTuple):
    speaker: str
    text: str


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().strip("[]【】 \t").split())


def _is_like_a_name(name: str, around_colon: str) -> bool:
    """Not if the colon belongs to a time or an address."""
    return bool(_LIKE_A_NAME.fullmatch(name) and not re.match(r"\d:\d\d|.://", around_colon))


def _json_labels(script: str) -> Iterator[tuple[int, str, str]]:
    try:
        items = json.loads(script)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the script starts like JSON, but is not valid: {error}") from error
    places = [found.start() for found in re.finditer(r'(?i)"speaker"\s*:', script)]
    line, counted = 1, 0
    for i, item in enumerate(items):
        fields = (
            {key.lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
        )
        if not all(isinstance(fields.get(key), str) for key in ("speaker", "text")):
            raise ValueError(f'entry {i + 1} of the script needs a "speaker" and a "text"')
        if i < len(places):
            line, counted = line + script.count("\n", counted, places[i]), places[i]
        yield line, fields["speaker"], fields["text"]


def _line_labels(script: str, known: dict[str, str]) -> Iterator[tuple[int, str | None, str]]:
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", script)), 1):
        label = _LABEL.match(line)
        name = label["name"].strip() if label else ""
        if label and (
            _key(name) in known or label["bold"] or _is_like_a_name(name, line[label.end() - 2 :])
        ):
            yield number, name, line[label.end() :]
        else:
            yield number, None, line


def parse_script(script: str, speakers: Iterable[str]) -> list[Turn]:
    """Names match in any letter case. A line without one continues the turn before it."""
    known: dict[str, str] = {}
    for speaker in speakers:
        if not _key(speaker) or known.setdefault(_key(speaker), speaker) != speaker:
            raise ValueError(f"each speaker needs a name of its own, got {speaker!r}")
    script = script.replace("\ufeff", "")
    labels = (
        _json_labels(script) if re.match(r"\s*\[\s*\{", script) else _line_labels(script, known)
    )
    turns: list[tuple[str, list[str]]] = []
    for number, name, text in labels:
        if name is not None:
            if _key(name) not in known:
                raise ValueError(
                    f"line {number} of the script: {name!r} is not one of the speakers "
                    f"({', '.join(known.values())}). If it is meant to be spoken, join it to the line before"
                )
            turns.append((known[_key(name)], []))
        if turns:
            turns[-1][1].append(text)
        elif text:
            raise ValueError(f"line {number} of the script has no speaker; start it with 'Name:'")
    return [Turn(speaker, text) for speaker, lines in turns if (text := tidy("\n".join(lines)))]
