"""Generates the pieces of a text together, refilling the batch as they finish."""

import logging
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from .batch import Batch, Request
from .pieces import Piece, Planner
from .sampling import Sampling

logger = logging.getLogger("comfy_int8")

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MAX_ROWS = 64  # past this the products are bound by arithmetic, and a larger batch gains nothing


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        available = psutil.virtual_memory().available
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
        if limit.isdigit():  # past it the process is killed, with no error to recover from
            return min(available, int(limit) - psutil.Process().memory_info().rss)
        return available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in ("allocate memory", "not enough memory", "out of memory")
    )


class Scheduler:
    """`pieces` holds, in the order of the text, those that have not been taken away yet."""

    def __init__(
        self,
        planner: Planner,
        pieces: list[Piece],
        sampling: Sampling,
        batch_size: int | None,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, got {batch_size}")
        self.planner, self.pieces, self.sampling, self.progress = (
            planner,
            pieces,
            sampling,
            progress,
        )
        self.capacity = planner.capacity(pieces)
        self.least_rows = max(piece.rows for piece in pieces)
        if batch_size is None:
            row_bytes = planner.network.backbone.cache_bytes(self.capacity)
            rows = min(_MAX_ROWS, _free_bytes(planner.network.device) * 3 // 4 // row_bytes)
        else:
            rows = batch_size * self.least_rows
        self.rows = max(self.least_rows, min(rows, sum(piece.rows for piece in pieces)))
        self.batch: Batch | None = None
        self.waiting = list(pieces)
        self.running: dict[Request, Piece] = {}
        self.finished_frames = 0

    def advance(self) -> None:
        """Starts one piece if there is room for it, and otherwise adds a frame to all that run."""
        try:
            self._work()
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error) or self.rows == self.least_rows:
                raise
            self._start_over_with_half()
        for request in [request for request in self.running if request.done]:
            self._finish(self.running.pop(request), request)
        if not (self.running or self.waiting):
            self.batch = None
        if self.progress:
            self.progress(*self._frames_done_and_expected())

    def _work(self) -> None:
        if self.batch is None:
            self.batch = Batch(self.planner.network, self.sampling, self.rows, self.capacity)
        self.batch.release()
        piece = next((piece for piece in self.waiting if piece.ready), None)
        if piece is None or len(self.batch.rows) + piece.rows > self.rows:
            self.batch.step()
            return
        piece.request = self.planner.request(piece)
        self.waiting.remove(piece)
        self.running[piece.request] = piece
        self.batch.admit(piece.request)

    def _start_over_with_half(self) -> None:
        """The pieces that were running come out the same again, as each has its own random stream."""
        self.batch, self.rows = None, max(self.least_rows, self.rows // 2)
        logger.warning("Out of memory; going on with a batch of %d", self.rows)
        for piece in self.running.values():
            piece.request = None
        self.waiting[:0] = self.running.values()
        self.running.clear()

    def _finish(self, piece: Piece, request: Request) -> None:
        self.finished_frames += len(request.frames)
        if instead := self.planner.judge(piece, request):
            place = self.pieces.index(piece)
            self.pieces[place : place + 1] = instead
            self.waiting[:0] = instead

    def _frames_done_and_expected(self) -> tuple[int, int]:
        def expected(piece: Piece) -> int:  # speech takes about a frame for each letter
            return min(len(piece.text), self.planner.max_frames or 1 << 30)

        done = self.finished_frames + sum(len(request.frames) for request in self.running)
        left = sum(max(1, expected(p) - len(request.frames)) for request, p in self.running.items())
        return done, done + left + sum(map(expected, self.waiting))
