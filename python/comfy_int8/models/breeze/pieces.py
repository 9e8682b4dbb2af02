"""Turns a text or a script into pieces, and each piece into a request for the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral

import numpy
import torch

from ...speech.scripts import parse_script
from ...speech.sentences import halves, pack, spoken_length, tidy
from .batch import Request
from .network import Network
from .prompts import Prompter, Segment, length
from .voice import Speaker, Voice

DEFAULT_MAX_FRAMES = 1500  # two minutes
SUGGESTED_GUIDANCE = 4.0  # for an instruction
_LEAST_ROOM = 64  # frames that a prompt must leave in the context
_LEAST_REFERENCE = 50
_REFERENCE_LENGTH = 200  # letters in a first piece that sets the voice: about 13 seconds


@dataclass(eq=False)
class Role:
    """One speaker. `reference` is None until a first piece has set the voice of the rest."""

    name: str | None
    instruction: str
    cfg_scale: float
    reference: tuple[Segment, ...] | None


@dataclass(eq=False)
class Piece:
    role: Role
    text: str
    key: tuple[int, ...]  # its place in the text, from which its random stream comes
    opens_turn: bool
    sets_voice: bool = False
    is_retry: bool = False
    request: Request | None = field(default=None, repr=False)

    @property
    def ready(self) -> bool:
        return self.sets_voice or self.role.reference is not None

    @property
    def rows(self) -> int:
        return 1 if self.role.cfg_scale == 1 else 2


def _length(piece: Piece | None) -> int:
    return spoken_length(piece.text) if piece else 0


@dataclass(frozen=True)
class Planner:
    network: Network
    prompter: Prompter
    tag: str  # the speaker token, such as S0
    seed: int
    max_chars: int
    max_frames: int | None

    def __post_init__(self) -> None:
        for name in ("max_chars", "max_frames"):
            if (value := getattr(self, name)) is not None and (
                not isinstance(value, Integral) or int(value) < 1
            ):
                raise ValueError(f"{name} must be a whole number from 1 up, got {value!r}")

    def reference(self, voice: Voice) -> tuple[Segment, ...]:
        codes, network = voice.codes.cpu().long(), self.network
        if (
            codes.shape[1] != network.books
            or codes.min() < 0
            or codes.max() >= network.codebook_size
        ):
            raise ValueError(
                f"the voice is from another model: this one takes {network.books} codes a frame, "
                f"each below {network.codebook_size}"
            )
        return self.prompter.segment(self.tag, tidy(voice.transcript).replace("\n", " ")), codes

    def _role(self, name: str | None, speaker: Speaker, cfg_scale: float | None) -> Role:
        if not isinstance(speaker, Speaker):
            raise ValueError(
                f"{name!r} must be a Speaker, such as Speaker(voice), got {type(speaker).__name__}"
            )
        if speaker.voice is not None and not isinstance(speaker.voice, Voice):
            raise ValueError(f"voice must come from clone() or Voice.load(), got {speaker.voice!r}")
        instruction = tidy(speaker.instruction or "").replace("\n", " ")
        scale = next(s for s in (speaker.cfg_scale, cfg_scale, SUGGESTED_GUIDANCE) if s is not None)
        if not 0 <= scale < math.inf:
            raise ValueError(f"cfg_scale must be 0 or more, got {scale}")
        # Without an instruction the negative prompt would be the prompt, so guidance changes nothing.
        return Role(
            name,
            instruction,
            scale if instruction else 1,
            self.reference(speaker.voice) if speaker.voice else None,
        )

    def plan(
        self, text: str, speakers: Speaker | Mapping[str, Speaker], cfg_scale: float | None
    ) -> list[Piece]:
        """With a mapping of speakers, the text is a script. Every piece is checked to fit."""
        if isinstance(speakers, Speaker):
            turns = [(self._role(None, speakers, cfg_scale), tidy(text))]
        else:
            roles = {name: self._role(name, one, cfg_scale) for name, one in speakers.items()}
            turns = [(roles[name], words) for name, words in parse_script(text, roles)]
        pieces: list[Piece] = []
        setters: dict[Role, Piece] = {}
        for turn, (role, words) in enumerate(turns):
            searching = role.reference is None and _length(setters.get(role)) < _LEAST_REFERENCE
            parts = pack(words, self.max_chars, _REFERENCE_LENGTH if searching else None)
            # A scene break such as * * * has nothing to say.
            spoken = [part for part in parts if any(map(str.isalnum, part))]
            own = [Piece(role, part, (turn, i), i == 0) for i, part in enumerate(spoken)]
            # A turn of a word or two says too little of a voice, so a later and longer one sets it.
            if searching and own and _length(own[0]) > _length(setters.get(role)):
                setters[role] = own[0]
            pieces += own
        for piece in setters.values():
            piece.sets_voice = True
        if not pieces:
            raise ValueError("the text is empty, or has no words")
        return pieces

    def capacity(self, pieces: list[Piece]) -> int:
        """Positions enough for any piece or half of one. Raises if a piece is too long."""
        requests = [self.request(piece) for piece in pieces]
        # A voice that is still to be set is no longer than the request that sets it.
        voices = {
            p.role: r.positions + 1 for p, r in zip(pieces, requests, strict=True) if p.sets_voice
        }
        needs = (
            request.positions + (0 if piece.ready else voices[piece.role])
            for piece, request in zip(pieces, requests, strict=True)
        )
        return min(max(needs), self.network.context) if self.max_frames else self.network.context

    def request(self, piece: Piece) -> Request:
        role = piece.role
        reference = role.reference or ()
        instructions = (role.instruction, None)[: piece.rows]
        prompts = tuple(self.prompter.segment(self.tag, piece.text, one) for one in instructions)
        used = length(reference) + len(prompts[0])
        if (room := self.network.context - 1 - used) < _LEAST_ROOM:
            raise ValueError(
                f"the prompt for {piece.text[:40]!r} takes {used} of the model's {self.network.context} "
                "positions; shorten the instruction or the reference, or lower max_chars"
            )
        seed = numpy.random.SeedSequence(self.seed % 2**64, spawn_key=piece.key).generate_state(1)
        frames = min(self.max_frames or DEFAULT_MAX_FRAMES, room)
        return Request(reference, prompts, role.cfg_scale, int(seed[0]), frames)

    def judge(self, piece: Piece, request: Request) -> list[Piece]:
        """What to make of a piece whose request is done: nothing if it stands, else those to try instead."""
        # The caller's limit cuts a piece off. Any other limit must not.
        if request.frames and (request.ended or request.max_frames == self.max_frames):
            if piece.sets_voice:
                piece.role.reference = self.reference(
                    Voice(torch.tensor(request.frames), piece.text)
                )
            return []
        if piece.is_retry:
            fault = (
                f"did not end within {request.max_frames} frames"
                if request.frames
                else "gave no speech"
            )
            raise ValueError(f"{piece.text[:60]!r} {fault}, even at a second try; try another seed")
        return [
            replace(
                piece,
                text=text,
                key=(*piece.key, i),
                opens_turn=piece.opens_turn and i == 0,
                sets_voice=piece.sets_voice and i == 0,
                is_retry=True,
                request=None,
            )
            for i, text in enumerate(halves(piece.text) if request.frames else [piece.text])
        ]
