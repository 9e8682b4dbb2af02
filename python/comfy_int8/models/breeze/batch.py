"""Sequences that are generated together, so that one read of the weights serves them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..modes import inference
from ..replay import Replay
from .network import Network
from .prompts import Segment, length
from .sampling import Sampling

_KEPT_REFERENCES = 8
_FAULT = -1  # in place of a first code, if the model's output is not finite


@dataclass(eq=False)
class Request:
    """One stretch of speech to generate, and the frames that it has so far."""

    reference: tuple[Segment, ...]  # shared with other requests, and computed once; may be empty
    prompts: tuple[Segment, ...]  # what follows it: the prompt, and with guidance the negative one
    cfg_scale: float
    seed: int
    max_frames: int
    frames: list[list[int]] = field(default_factory=list)
    ended: bool = False  # the model itself chose to stop

    @property
    def done(self) -> bool:
        return self.ended or len(self.frames) >= self.max_frames

    @property
    def positions(self) -> int:
        """How many it may need."""
        return length(self.reference) + max(map(len, self.prompts)) + self.max_frames


@dataclass
class _Row:
    """A sequence in the batch. A request with guidance has two, which receive the same codes."""

    request: Request
    negative: bool
    random: torch.Generator
    start: int


class Batch:
    """The state of up to `size` sequences, in tensors that keep their place on the device.

    The live sequences are always the first rows. Since no operator lets one row affect another, and
    each request has its own random stream, a request's codes do not depend on its company.
    """

    def __init__(self, network: Network, sampling: Sampling, size: int, capacity: int) -> None:
        self.network, self.sampling, self.size, self.capacity = network, sampling, size, capacity
        self.rows: list[_Row] = []
        self._replay, self._moves = Replay(network.device), network.moves
        self.cache = network.backbone.new_cache(size, capacity)
        self.depth_cache = network.depth.transformer.new_cache(size, network.books)
        # By identity, each reference that is kept and its keys and values.
        self._references: dict[int, tuple[tuple[Segment, ...], Tensor]] = {}

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=network.device)

        classes = network.end_of_speech + 1
        self.state = zeros(size, network.backbone.sizes.hidden)
        self.seen = zeros(size, classes, dtype=torch.bool)  # first codes so far
        # The frame just made, then the first code of the next.
        self.codes = zeros(size, network.books + 1, dtype=torch.int64)
        self.starts = zeros(size, dtype=torch.int64)
        self.partners = zeros(2, size, dtype=torch.int64)  # the rows of the prompt and its negative
        self.guidance = zeros(size, 1)
        self.uniforms = zeros(size, network.books)
        self.reserved = zeros(classes, dtype=torch.bool)
        self.reserved[network.codebook_size : network.end_of_speech] = True

    @inference()
    def admit(self, request: Request) -> None:
        """Runs a request's prompts through the backbone, and picks its first code."""
        network, first = self.network, len(self.rows)
        for negative, prompt in enumerate(request.prompts):
            i, start = len(self.rows), length(request.reference)
            if request.reference:
                self._place_reference(request.reference, i)
            x = network.embed_segment(prompt)[None]
            self.state[i] = network.advance(x, self.cache[i : i + 1], start)[0]
            random = torch.Generator().manual_seed(request.seed)
            self.rows.append(_Row(request, bool(negative), random, start + len(prompt)))
        rows = slice(first, len(self.rows))
        self.seen[rows] = False
        self._describe_rows()
        self._draw(rows)
        self._pick_first(rows, len(request.prompts) > 1)
        self._note_first_code(request, int(self.codes[first, -1]))

    def step(self) -> None:
        """Adds a frame to every request. None of them may be done."""
        count = len(self.rows)
        self._draw(slice(count))
        if self._moves != self.network.moves:
            self._replay.forget()
            self._moves = self.network.moves
        guided = any(row.negative for row in self.rows)
        self._replay((count, guided), lambda: self._advance(count, guided))
        for row, (*frame, following) in zip(self.rows, self.codes[:count].tolist(), strict=True):
            row.start += 1
            if not row.negative:
                row.request.frames.append(frame)
                self._note_first_code(row.request, following)

    @inference()
    def release(self) -> None:
        """Frees the rows of requests that are done, by moving the last rows into their places."""
        holes = [i for i, row in enumerate(self.rows) if row.request.done]
        for hole in reversed(holes):
            row, last = self.rows.pop(), len(self.rows)
            if hole != last:
                self.rows[hole] = row
                self.cache.positions(hole, row.start).copy_(self.cache.positions(last, row.start))
                for tensor in (self.state, self.seen, self.codes):
                    tensor[hole] = tensor[last]
        if holes and self.rows:
            self._describe_rows()

    def _place_reference(self, reference: tuple[Segment, ...], row: int) -> None:
        positions = self.cache.positions(row, length(reference))
        if id(reference) in self._references:
            positions.copy_(self._references[id(reference)][1])
            return
        x = torch.cat([self.network.embed_segment(segment) for segment in reference])
        self.network.advance(x[None], self.cache[row : row + 1], 0)
        if len(self._references) == _KEPT_REFERENCES:
            del self._references[next(iter(self._references))]
        self._references[id(reference)] = (reference, positions.clone())

    def _describe_rows(self) -> None:
        rows = self.rows
        place = {(row.request, row.negative): i for i, row in enumerate(rows)}
        partners = [
            [place.get((row.request, negative), i) for i, row in enumerate(rows)]
            for negative in (False, True)
        ]
        self.partners[:, : len(rows)] = torch.tensor(partners)
        self.starts[: len(rows)] = torch.tensor([row.start for row in rows])
        self.guidance[: len(rows), 0] = torch.tensor([row.request.cfg_scale for row in rows])

    @inference()
    def _draw(self, rows: slice) -> None:
        draws = [
            torch.rand(self.network.books, generator=row.random, dtype=torch.float32)
            for row in self.rows[rows]
        ]
        self.uniforms[rows] = torch.stack(draws)

    def _note_first_code(self, request: Request, code: int) -> None:
        if code == _FAULT:
            raise ValueError("the model's output is NaN or infinite; its weights may be damaged")
        request.ended = code == self.network.end_of_speech

    # What follows runs on the device alone, with no value read back.

    def _guided(self, logits: Tensor, rows: slice) -> Tensor:
        """A row without guidance is its own negative, and so comes out unchanged."""
        positive, negative = logits[self.partners[:, rows] - (rows.start or 0)]
        return negative + self.guidance[rows] * (positive - negative)

    def _pick_first(self, rows: slice, guided: bool, earlier_logits: Sequence[Tensor] = ()) -> None:
        logits = self.network.head(self.state[rows])
        logits = self._guided(logits, rows) if guided else logits
        allowed = self.sampling.penalize(logits, self.seen[rows]).masked_fill(
            self.reserved, -math.inf
        )
        first = self.sampling.pick(allowed, self.uniforms[rows, :1])
        sound = torch.cat((logits, *earlier_logits), dim=1).sum(1).isfinite()
        self.codes[rows, -1] = first.masked_fill(~sound, _FAULT)

    @inference()
    def _advance(self, count: int, guided: bool) -> None:
        network, rows = self.network, slice(count)
        depth_logits: list[Tensor] = []

        def pick(logits: Tensor, book: int) -> Tensor:
            logits = (self._guided(logits, rows) if guided else logits)[:, : network.codebook_size]
            depth_logits.append(logits)
            return self.sampling.pick(logits, self.uniforms[rows, book : book + 1])

        first = self.codes[rows, -1]
        frames = network.complete_frame(self.state[rows], first, self.depth_cache[rows], pick)
        self.seen[rows].scatter_(1, first[:, None], True)
        self.codes[rows, :-1] = frames
        x = network.embed_frames(frames)[:, None]
        self.state[rows] = network.advance(x, self.cache[rows], self.starts[rows])
        self.starts[rows] += 1
        self._pick_first(rows, guided, depth_logits)
