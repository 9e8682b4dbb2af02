"""Structured latents: the occupied voxels of a grid, and each one's features."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...errors import CheckpointError
from ...files import PathLike
from ..decoder import as_tensor
from ..latents import read_latent

GRID = 64
MAX_VOXELS = 1 << 20  # in a whole batch: four full grids
_MAX_ITEMS = 1024
# A plain dict; and the SparseTensor of SAM 3D's and TRELLIS's code, around spconv's or a plain one.
_FORMS = [
    (holder + coords, holder + feats)
    for holder in ("", "slat.", "data.", "slat.data.")
    for coords, feats in (("coords", "feats"), ("indices", "_features"), ("indices", "features"))
]


def cell_numbers(coords: Tensor, size: int = 1, shift: int = 0) -> Tensor:
    """A number for each voxel, which only those in the same cube of the same item share."""
    item, (x, y, z) = coords[:, 0], ((coords[:, 1:] + shift) // size).unbind(1)
    return ((item * GRID + x) * GRID + y) * GRID + z


def _checked_coords(coords: Tensor) -> Tensor:
    given = coords.cpu().double()
    if coords.shape[1] == 3:
        given = F.pad(given, (1, 0))
    limits = given.new_tensor([_MAX_ITEMS, GRID, GRID, GRID])
    wrong = ((given < 0) | (given >= limits) | (given != given.round())).any(1).nonzero()
    if len(wrong):
        raise ValueError(
            f"row {int(wrong[0])} of coords is {coords[int(wrong[0])].tolist()}, outside the grid: "
            f"x, y and z must be whole numbers from 0 to {GRID - 1}, "
            f"after a batch index from 0 to {_MAX_ITEMS - 1}"
        )
    cells, order = cell_numbers(given.long()).sort(stable=True)
    repeats = (cells[1:] == cells[:-1]).nonzero()
    if len(repeats):
        first, second = order[int(repeats[0]) :][:2].tolist()
        raise ValueError(
            f"rows {first} and {second} of coords are duplicates: both are the voxel {coords[first].tolist()}"
        )
    return given.long()


class StructuredLatent(NamedTuple):
    coords: Tensor  # int64 [N, 4]: the batch item, x, y and z
    feats: Tensor  # float32 [N, channels], de-normalised

    @classmethod
    def checked(cls, coords: Any, feats: Any) -> "StructuredLatent":
        """`coords` may lack the batch item."""
        coords, feats = as_tensor("coords", coords), as_tensor("feats", feats)
        if coords.dim() != 2 or coords.shape[1] not in (3, 4) or feats.dim() != 2:
            raise ValueError(
                "coords must be [N, 4] or [N, 3], and feats [N, channels], "
                f"got {list(coords.shape)} and {list(feats.shape)}"
            )
        if len(coords) != len(feats):
            raise ValueError(
                f"coords has {len(coords)} rows and feats has {len(feats)}; their lengths must match"
            )
        if not 0 < len(coords) <= MAX_VOXELS:
            raise ValueError(f"a latent must have from 1 to {MAX_VOXELS} voxels, got {len(coords)}")
        return cls(_checked_coords(coords), feats.float())

    @classmethod
    def load(cls, path: PathLike) -> "StructuredLatent":
        """From a .pt, .npz or safetensors file."""
        try:
            return cls.checked(*read_latent(path, _FORMS))
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(path, str(error)) from error
