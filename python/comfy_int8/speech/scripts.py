"""Reads a dialogue script: `Name: line` lines, or a JSON list of speakers and texts."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .sentences import tidy

_COLON = re.compile("[:：]")
_NO_LABELS_COLON = re.compile(r"(?<=\d):\d\d|://")  # of a time, or an address
_BRACKETED = re.compile(r"[\[【]([^\]】]{1,80})[\]】]")
_LONGEST_LABEL = 80


class Turn(NamedTuple):
    speaker: str
    text: str


def _key(name: str) -> str:
    """A name without its letter case, spacing, brackets, emphasis or list marker."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().strip("[]【】*_->• \t").split())


def _is_like_a_label(head: str, known: dict[str, str]) -> bool:
    """Whether what stands before a colon could be meant as a speaker, and is not just a sentence."""
    words = re.sub(r"\(.*?\)|（.*?）", "", head).split()
    names_one = any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", _key(head)) for name in known)
    return bool(words) and (
        head[0] + head[-1] == "[]"
        or head[0] in "*_"
        or all(word[0].isupper() for word in words)
        or (names_one and len(words) <= 5)
        or (len(words) <= 3 and not re.search("[,;!?，。；！？]", head))
    )


def _split_label(line: str, known: dict[str, str]) -> tuple[str | None, str]:
    for colon in _COLON.finditer(line, 0, _LONGEST_LABEL):
        head, rest = line[: colon.start()].strip(), line[colon.end() :]
        if _key(head) not in known and _NO_LABELS_COLON.match(line, colon.start()):
            continue
        # Emphasis that the label left open closes after the colon, or at the end of the line.
        opened = head[: len(head) - len(head.lstrip("*_"))]
        if opened and not head.endswith(opened):
            rest = rest.replace(opened, "", 1)
        if _key(head) in known:
            return head, rest
        if _is_like_a_label(head, known) and not _starts_with_a_name(line, known):
            return head.strip("*_ "), rest
        break
    if found := _starts_with_a_name(line, known):
        return found[1], line[found.end() :]
    return None, line


def _starts_with_a_name(line: str, known: dict[str, str]) -> re.Match[str] | None:
    """As in `[Name] words`. Any other text in brackets is a vocal event."""
    found = _BRACKETED.match(line)
    return found if found and _key(found[1]) in known else None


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
        yield number, *_split_label(line, known)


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
