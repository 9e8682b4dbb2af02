"""The base of the package's own models."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from .layer import without_casting

_Self = TypeVar("_Self", bound="Prebuilt")


class Prebuilt(nn.Module):
    """A model that its own `load` builds from a checkpoint, whose tensors it renames and rearranges.

    Its state dict is therefore no such checkpoint. It follows `.to()` to a device, but is never cast.
    """

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        return super()._apply(without_casting(fn), recurse)
