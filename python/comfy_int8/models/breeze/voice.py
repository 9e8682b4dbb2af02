"""A voice: a clip's codes and its words. And a speaker in a dialogue."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoint import Checkpoint, StoredTensor, open_checkpoint, write_checkpoint
from ...errors import CheckpointError
from ...files import PathLike, check_destination

_FORMAT = "comfy-int8-breeze-voice"
_VERSION = "1"


def check_transcript(transcript: object) -> None:
    if not isinstance(transcript, str) or not transcript.strip():
        raise ValueError("a voice needs a transcript: the exact words of its reference clip")


@dataclass(frozen=True, eq=False)
class Voice:
    codes: Tensor  # [frames, 16]
    transcript: str

    def __post_init__(self) -> None:
        check_transcript(self.transcript)
        codes = self.codes
        if (
            codes.dim() != 2
            or not codes.numel()
            or codes.dtype not in (torch.int16, torch.int32, torch.int64)
        ):
            raise ValueError(
                f"a voice's codes must be integers, [frames, books], got {codes.dtype} {list(codes.shape)}"
            )

    def save(self, path: PathLike) -> None:
        """Writes a small safetensors file, all at once or not at all."""
        path = Path(path).expanduser()
        check_destination(path)
        metadata = {"content": _FORMAT, "format_version": _VERSION, "transcript": self.transcript}
        write_checkpoint(
            Checkpoint(path, {"codes": StoredTensor.of(self.codes.int())}, metadata), path
        )

    @classmethod
    def load(cls, path: PathLike) -> "Voice":
        file = open_checkpoint(path)
        codes, version = file.entries.get("codes"), file.metadata.get("format_version")
        if file.metadata.get("content") != _FORMAT or not isinstance(codes, StoredTensor):
            raise CheckpointError(path, "this is not a saved voice")
        if version != _VERSION:
            raise CheckpointError(
                path, f"its format version is {version}; update comfy-int8 to read it"
            )
        try:
            voice = cls(codes.load(), file.metadata.get("transcript", ""))
        except ValueError as error:
            raise CheckpointError(path, str(error)) from error
        return cls(voice.codes.to(torch.int64, copy=True), voice.transcript)


@dataclass(frozen=True, eq=False)
class Speaker:
    """A voice to copy, an instruction to follow, both or neither.

    With no `cfg_scale`, the call's applies, and failing that the suggested guidance.
    """

    voice: Voice | None = None
    instruction: str | None = None
    cfg_scale: float | None = None
