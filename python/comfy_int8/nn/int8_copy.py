"""An INT8 copy of a weight that someone else owns, and may replace or change at any time."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..quantized import QuantizedWeight, TensorWiseINT8Layout

_SAMPLES = 512


def _sample(weight: Tensor) -> Tensor:
    """Bytes from all over a matrix: evenly spaced rows, each at another column."""
    n, k = weight.shape
    rows = weight[:: -(-n // _SAMPLES)]
    step = (k - 1) // len(rows)
    diagonal = rows.as_strided((len(rows),), (rows.stride(0) + step * rows.stride(1),))
    return diagonal.clone(memory_format=torch.contiguous_format).view(torch.uint8)


class Int8Copy:
    """It is made when first asked for, and again whenever its source is no longer the same.

    PyTorch counts no change to `.data`, nor any in inference mode. So a caller must not ask while it
    knows of a change in place; a sample of the values is a last guard against the others. The source
    is not kept alive.
    """

    def __init__(self, layout: TensorWiseINT8Layout) -> None:
        self.layout = layout
        self._made: QuantizedWeight | None = None
        self._storage: Callable[[], object] = lambda: None
        self._origin: tuple[object, ...] = ()
        self._sample = torch.empty(0)

    def of(
        self, stored: Tensor, weight: Callable[[], Tensor], changes: Sequence[object] = ()
    ) -> QuantizedWeight:
        """The copy of `weight()`, which depends only on `stored` and on `changes`."""
        origin, sample = (stored.data_ptr(), stored.stride(), *changes), _sample(stored)
        if not (
            self._made
            and self._storage() is stored.untyped_storage()
            and self._origin == origin
            and torch.equal(self._sample, sample)
        ):
            self._made = None  # so that the two copies never exist together
            dither = stored.dtype == torch.int8 and bool(changes)
            self._made = QuantizedWeight.quantize(weight(), self.layout, dither)
            self._storage = weakref.ref(stored.untyped_storage())
            self._origin, self._sample = origin, sample
        return self._made
