import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfy_int8.speech.scripts import parse_script
from comfy_int8.speech.sentences import halves, pack, tidy
from comfy_int8.speech.subtitles import Cue, to_srt


@pytest.mark.parametrize(
    "sentences",
    [
        [
            "Dr. Smith met Mrs. J. R. Jones.",
            "It cost $3.50 at 9 a.m. today!",
            "Was it so very much, really?",
        ],
        [
            "She asked, “Why not?” and left.",
            "“Come back here,” he said…",
            "See No. 5, e.g. Fig. 2 there.",
        ],
        ["1. Open the door and go in.", "2. Then close the door again."],
        ["That is taller than I.", "He said no.", "Nobody else knew it."],
        ["今天天气不错。", "圆周率是3.14！", "他说：“走吧。”", "你去不去呢？"],
    ],
)
def test_sentences_stay_whole(sentences):
    text = ("" if sentences[0].startswith("今") else " ").join(sentences)
    assert pack(text, max(map(len, sentences))) == sentences
    assert pack(text, 600) == [text]


def test_a_heading_ends_at_its_blank_line_and_wrapped_lines_are_joined():
    clean = "Chapter One\nIt was a dark and stormy night.\n我们出去走走。"
    assert (
        tidy(
            "\ufeffChapter One \r\n\r\n\r\nIt was a dark\r\nand stormy night.\r\n我们出去走走。\r\n"
        )
        == clean
    )
    assert pack(clean, 33) == ["Chapter One", "It was a dark and stormy night.", "我们出去走走。"]


def test_a_piece_keeps_its_paragraph_breaks():
    assert pack(tidy("One\n\nTwo\n第一章\n开始了"), 600) == ["One\nTwo\n第一章\n开始了"]


def test_an_overlong_sentence_is_cut_at_a_clause_and_never_inside_an_event():
    assert pack("We walked a long way, and then we rested by it.", 30) == [
        "We walked a long way,",
        "and then we rested by it.",
    ]
    assert pack("Well then (clears throat) we go", 20) == ["Well then", "(clears throat) we", "go"]


def test_chinese_pieces_are_shorter_because_they_take_longer():
    for text in ("今天天气不错，很好。" * 60, "好" * 600):
        assert [len(piece) for piece in pack(text, 600)] == [300, 300]


@given(
    text=st.text(" \n\r\tab AZ.,!?…“”()[]3。，！今天\u3000", max_size=300),
    max_chars=st.integers(1, 80),
    first=st.sampled_from([None, 20]),
)
def test_no_text_is_ever_dropped(text, max_chars, first):
    pieces = pack(tidy(text), max_chars, first)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    for piece in pieces:
        assert 0 < len(piece) <= max_chars
        assert "".join("".join(halves(piece)).split()) == "".join(piece.split())


CAST = ["Ann Lee", "Bob", "小明"]
TURNS = [
    ("Ann Lee", "Meet at 10:30, then. It is late."),
    ("Bob", "Fine: see https://a.b"),
    ("小明", "[笑] 好。"),
]


@pytest.mark.parametrize(
    "script",
    [
        "Ann Lee: Meet at 10:30, then. It is late.\nBob: Fine: see https://a.b\n小明: [笑] 好。",
        "\ufeffANN  LEE :Meet at\r\n10:30, then.\r\nIt is late.\r\n\r\n"
        "  bob: Fine: see\r\nhttps://a.b\r\n小明：[笑] 好。\r\n",
        "[Ann Lee]: Meet at 10:30, then. It is late.\n**Bob:** Fine: see https://a.b\n**小明**：\n[笑] 好。",
        "\ufeff"
        + json.dumps([{"Speaker": name.upper(), "text": text} for name, text in TURNS], indent=1),
    ],
)
def test_script_forms(script):
    assert parse_script(script, CAST) == TURNS


def test_a_sentence_with_a_colon_continues_the_turn():
    assert parse_script("Bob: Listen.\nThis is what I think: no.", CAST) == [
        ("Bob", "Listen. This is what I think: no.")
    ]


def test_a_name_may_end_in_a_digit():
    assert parse_script("Speaker 1:20 people came.", ["Speaker 1"]) == [
        ("Speaker 1", "20 people came.")
    ]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("Bob: Hi.\r\n\r\nBobb: Hello.", "line 3 .*'Bobb'"),
        ("Bob: Hi.\nBob (softly): Hello.", r"line 2 .*'Bob \(softly\)'"),
        ("Bob: Hi.\n**The old man by the sea:** Hello.", "line 2 .*old man"),
        ("\nHello.\nBob: Hi.", "line 2 .* no speaker"),
        ('[\n{"speaker": "Bob", "text": "a"},\n{"speaker": "Eve", "text": "b"}]', "line 3 .*'Eve'"),
        ('[{"speaker": "Bob"}]', "entry 1"),
        ('[{"speaker": "Bob",]', "not valid.* line 1"),
    ],
)
def test_script_faults_name_their_line(script, cause):
    with pytest.raises(ValueError, match=cause):
        parse_script(script, CAST)


def test_two_speakers_cannot_share_a_name():
    with pytest.raises(ValueError, match="name of its own"):
        parse_script("bob: Hi.", ["Bob", "BOB"])


def test_subtitle_times_carry():
    assert to_srt([Cue("Hi.", 59.9996, 3725.5)]) == "1\n00:01:00,000 --> 01:02:05,500\nHi.\n\n"


@pytest.mark.parametrize(
    "line",
    ["*Bob*: Hi.", "***Bob:*** Hi.", "**Bob: Hi.**", "[Bob] Hi.", "- bob: Hi.", "__Bob__: Hi."],
)
def test_other_ways_to_write_a_label(line):
    assert parse_script(f"Ann Lee: Well.\n{line}", CAST) == [("Ann Lee", "Well."), ("Bob", "Hi.")]


@pytest.mark.parametrize(
    "label",
    ["**Bob** (angry)", "[00:01] Bob", "*Carol*", "Smith, John", "Dr. Mary Jane Watson", "小红"],
)
def test_a_doubtful_label_is_never_spoken_by_the_speaker_before(label):
    with pytest.raises(ValueError, match="line 2 "):
        parse_script(f"Ann Lee: Well.\n{label}: Hi.", CAST)
