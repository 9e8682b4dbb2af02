"""Replays a step of a model as a CUDA graph, so that a thousand launches cost one."""

from collections.abc import Callable, Hashable
from typing import Any

import torch


class Replay:
    """Runs steps that work only on tensors which keep their place, and that read nothing back.

    A step runs as it is the first time that its key is seen, which also loads and tests its kernels.
    It is captured the second time. On other devices it always runs as it is.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.enabled = device.type == "cuda"
        self._graphs: dict[Hashable, Any] = {}
        self._pool: Any = None

    def forget(self) -> None:
        """Must be called if any tensor that a step uses has moved."""
        self._graphs.clear()
        self._pool = None

    def __call__(self, key: Hashable, step: Callable[[], None]) -> None:
        if not self.enabled or key not in self._graphs:
            step()
            self._graphs[key] = None
            return
        with torch.cuda.device(self.device):
            if self._graphs[key] is None:
                self._graphs[key] = self._capture(step)
            self._graphs[key].replay()

    def _capture(self, step: Callable[[], None]) -> Any:
        graph = torch.cuda.CUDAGraph()
        # No step leaves a result in the pool, so all the graphs can share one. Other threads, such as
        # ComfyUI's server, may go on using the card meanwhile.
        with torch.cuda.graph(
            graph, self._pool, torch.cuda.Stream(), capture_error_mode="thread_local"
        ):
            step()
        self._pool = graph.pool()
        return graph
