"""Breeze's prompt templates."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from ...errors import CheckpointError
from ...files import unreadable

# Token ids that are encoded together, or a reference clip's [frames, books] codes.
Segment = tuple[int, ...] | Tensor

_CONTROL = re.compile(r"\[S\d+\]|<(ins_bos|ins_eos|bos|eos|pad|\|\w+\|)>|<(start|end)_of_image>")


def length(segments: Sequence[Segment]) -> int:
    """The positions that segments take. A clip ends with one frame more."""
    return sum(len(segment) + isinstance(segment, Tensor) for segment in segments)


def _added_tokens(tokenizer: Any) -> dict[int, Any]:
    if hasattr(tokenizer, "compile"):
        return tokenizer.compile().added_tokens
    return tokenizer.get_added_tokens_decoder()


def _spelling_out(tokenizer: Any, control: list[str]) -> tuple[Any, dict[str, Any]]:
    """What encodes, and its options, so that a control token which a user types is like any other text.

    From 1.0 on, the library encodes only with a compiled tokenizer.
    """
    tokenizer.add_special_tokens(control)
    if hasattr(tokenizer, "compile"):
        return tokenizer.compile(), {
            "encode_special_tokens": True,
            "padding": None,
            "truncation": None,
        }
    tokenizer.encode_special_tokens = True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, {}


class Prompter:
    def __init__(self, path: Path, vocabulary: int) -> None:
        try:
            tokenizer = Tokenizer.from_file(str(path))
            added = _added_tokens(tokenizer)
        except Exception as error:  # the library raises nothing narrower
            raise unreadable(path, f"the tokenizer cannot be read ({error})") from error
        self.control = {t.content: i for i, t in added.items() if _CONTROL.fullmatch(t.content)}
        if missing := {"<bos>", "<ins_bos>", "<ins_eos>", "[S0]"} - self.control.keys():
            raise CheckpointError(
                path, f"this is not Breeze's tokenizer: it lacks {sorted(missing)}"
            )
        self.tokenizer, self._options = _spelling_out(tokenizer, list(self.control))
        if max(*added, self.tokenizer.get_vocab_size(False) - 1) >= vocabulary:
            raise CheckpointError(path, f"it has more tokens than the model's {vocabulary}")

    def _encode(self, text: str) -> list[int]:
        if re.search("[\ud800-\udfff]", text):
            raise ValueError(f"{text[:40]!r} holds bytes that are not UTF-8")
        return self.tokenizer.encode(text, add_special_tokens=False, **self._options).ids

    def segment(self, speaker: str, text: str, instruction: str | None = None) -> tuple[int, ...]:
        control = self.control
        if f"[{speaker}]" not in control:
            known = ", ".join(tag[1:-1] for tag in sorted(control) if tag.startswith("["))
            raise ValueError(f"speaker must be one of {known}, got {speaker!r}")
        ids = [control["<bos>"], control[f"[{speaker}]"]]
        if instruction:
            ids += [control["<ins_bos>"], *self._encode(instruction), control["<ins_eos>"]]
        return (*ids, *self._encode(text))
