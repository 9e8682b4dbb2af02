"""Breeze's prompt templates."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer
from torch import Tensor

from ...errors import CheckpointError

# Token ids that are encoded together, or a reference clip's [frames, books] codes.
Segment = tuple[int, ...] | Tensor

_CONTROL = re.compile(r"\[S\d+\]|<(ins_bos|ins_eos|bos|eos|pad|\|\w+\|)>|<(start|end)_of_image>")


def length(segments: Sequence[Segment]) -> int:
    """The positions that segments take. A clip ends with one frame more."""
    return sum(len(segment) + isinstance(segment, Tensor) for segment in segments)


class Prompter:
    def __init__(self, path: Path, vocabulary: int) -> None:
        try:
            self.tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(path, f"the tokenizer cannot be read ({error})") from error
        added = self.tokenizer.get_added_tokens_decoder()
        self.control = {t.content: i for i, t in added.items() if _CONTROL.fullmatch(t.content)}
        if missing := {"<bos>", "<ins_bos>", "<ins_eos>", "[S0]"} - self.control.keys():
            raise CheckpointError(
                path, f"this is not Breeze's tokenizer: it lacks {sorted(missing)}"
            )
        if max(*added, self.tokenizer.get_vocab_size(False) - 1) >= vocabulary:
            raise CheckpointError(path, f"it has more tokens than the model's {vocabulary}")
        # A control token that a user types is spelled out like any other text.
        self.tokenizer.add_special_tokens(list(self.control))
        self.tokenizer.encode_special_tokens = True
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def _encode(self, text: str) -> list[int]:
        if re.search("[\ud800-\udfff]", text):
            raise ValueError(f"{text[:40]!r} holds bytes that are not UTF-8")
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def segment(self, speaker: str, text: str, instruction: str | None = None) -> tuple[int, ...]:
        control = self.control
        if f"[{speaker}]" not in control:
            known = ", ".join(tag[1:-1] for tag in sorted(control) if tag.startswith("["))
            raise ValueError(f"speaker must be one of {known}, got {speaker!r}")
        ids = [control["<bos>"], control[f"[{speaker}]"]]
        if instruction:
            ids += [control["<ins_bos>"], *self._encode(instruction), control["<ins_eos>"]]
        return (*ids, *self._encode(text))
