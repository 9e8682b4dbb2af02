"""Cuts a long text into pieces of whole sentences. Only white space is ever lost."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import accumulate

_HAN = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
_HAN_GAP = re.compile(rf"(?<=[{_HAN}])\n|\n[{_HAN}]")
_CLOSERS = "[\"'”’»)\\]」』）》]*"
_SENTENCE_END = re.compile(
    rf"(?<![.!?…])(?P<stop>[.!?…]+){_CLOSERS}(?: |\n|(?=[{_HAN}]))|[。！？]+{_CLOSERS}[ \n]?|\n"
)
_ABBREVIATION = re.compile(
    r"\b(?:mr|mrs|ms|mx|dr|prof|sr|jr|st|mt|ft|gen|col|capt|lt|sgt|rev|hon|sen|gov|vs|cf|fig|vol"
    r"|approx|dept|inc|ltd|corp|ave|[a-z](?:\.[a-z])+|(?-i:[A-HJ-Z]))\.$",
    re.IGNORECASE,
)
_BEFORE_NUMBER = re.compile(
    r"\b(?:no|nos|p|pp|ch|jan|feb|mar|apr|aug|sept?|oct|nov|dec)\.$", re.IGNORECASE
)
# Where an overlong sentence is cut, best first: after a clause, after a word, anywhere.
_BREAKS = (re.compile(r"[,;:] |[，；：、—–] ?"), re.compile(" "), re.compile("."))
_EVENT = re.compile(r"\([^()]{1,20}\)|\[[^\[\]]{1,8}\]")
_LONGEST_PIECE = 900  # in Latin letters: about a minute


def tidy(text: str) -> str:
    """Undoes what editors add. Wrapped lines are joined, and one newline stands between paragraphs."""
    lines = unicodedata.normalize("NFC", text.replace("\ufeff", "")).splitlines()
    joined = "\n".join(line.strip() for line in lines).strip()
    # Chinese is not wrapped by hand, so there each line is a paragraph.
    return re.sub(
        r"\n+",
        lambda gap: "\n" if len(gap[0]) > 1 or _HAN_GAP.match(joined, gap.start()) else " ",
        joined,
    )


def _sentences(text: str) -> Iterator[str]:
    """Each keeps the white space that follows it."""
    start = 0
    for end in _SENTENCE_END.finditer(text):
        if end["stop"] and not end[0].endswith("\n"):
            before = text[max(start, end.start() - 12) : end.end("stop")]
            following = text[end.end() : end.end() + 1]
            if (
                following.islower()
                or _ABBREVIATION.search(before)
                or (following.isdigit() and _BEFORE_NUMBER.search(before))
                or (before[:-1].isdigit() and end.start() - start <= 2)  # a list's "1."
            ):
                continue
        yield text[start : end.end()]
        start = end.end()
    if start < len(text):
        yield text[start:]


def _cut(text: str, low: int, high: int, ideal: int) -> int:
    """The best place from `low` to `high` to cut a sentence, outside events such as (clears throat)."""
    events = [event.span() for event in _EVENT.finditer(text, 0, high + 22)]
    for pattern in _BREAKS:
        places = [
            found.end()
            for found in pattern.finditer(text, 0, high + 1)
            if low <= found.end() <= high + found[0].endswith(" ")
            and not any(begin < found.end() < end for begin, end in events)
        ]
        if places:
            return min(places, key=lambda place: abs(place - ideal))
    return ideal


def spoken_length(text: str) -> int:
    """A Chinese character takes about as long to say as three letters."""
    return len(text) + 2 * len(re.findall(f"[{_HAN}]", text))


def _within(sentence: str, max_chars: int, longest: int) -> Iterator[str]:
    start = 0
    while True:
        window = sentence[start : start + max_chars + 22]
        limit = min(max_chars, max(1, longest * len(window) // spoken_length(window)))
        if len(window) <= limit + window[-1].isspace():
            yield sentence[start:]
            return
        length = _cut(window, max(1, limit // 3), limit, limit)
        yield window[:length]
        start += length


def pack(text: str, max_chars: int, first_length: int | None = None) -> list[str]:
    """Pieces of up to `max_chars`, from tidy text. Only a longer sentence is ever cut.

    With `first_length`, a text that needs several pieces gets a first one about that short.
    """
    longest = max(max_chars, _LONGEST_PIECE)
    units = [
        unit for sentence in _sentences(text) for unit in _within(sentence, max_chars, longest)
    ]

    def fits(piece: str, longest: int) -> bool:
        return len(piece.strip()) <= max_chars and spoken_length(piece) <= longest

    first = longest if first_length is None or fits(text, longest) else first_length
    pieces = [""]
    for unit in units:
        # A word or two would say too little of a voice.
        short = len(pieces) == 1 and spoken_length(pieces[0]) >= first // 4
        if pieces[-1].strip() and not fits(pieces[-1] + unit, first if short else longest):
            pieces.append("")
        pieces[-1] += unit
    return [piece.strip() for piece in pieces if piece.strip()]


def halves(piece: str) -> list[str]:
    """A piece in two, between sentences if it has several. A single word comes back whole."""
    ends = list(accumulate(map(len, _sentences(piece))))[:-1]
    middle = len(piece) // 2
    if ends:
        place = min(ends, key=lambda end: abs(end - middle))
    elif " " in piece or re.search(f"[{_HAN}]", piece):
        place = _cut(piece, len(piece) // 4, 3 * len(piece) // 4, middle)
    else:
        place = 0
    return [half.strip() for half in (piece[:place], piece[place:]) if half.strip()]
