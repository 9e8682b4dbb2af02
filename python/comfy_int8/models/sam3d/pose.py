"""Where SAM 3D places an object in front of the camera that saw it."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...errors import CheckpointError
from ...files import PathLike
from ..decoder import as_tensor
from ..latents import read_optional

_FORMS = [
    [holder + name for name in ("rotation", "translation", "scale")]
    for holder in ("stage1_data.", "")
]


def _rows(name: str, values: Any, *widths: int) -> Tensor:
    tensor = as_tensor(name, values).cpu().float()
    if tensor.dim() == 0:
        tensor = tensor[None]
    if tensor.shape[-1] not in widths or tensor.numel() == 0:
        raise ValueError(f"{name} must be [objects, {widths[0]}], got {list(tensor.shape)}")
    return tensor.reshape(-1, tensor.shape[-1])


class Pose(NamedTuple):
    """One row for each object, in PyTorch3D's conventions, which SAM 3D uses.

    A point p, as a row vector, goes to `scale * (p @ R) + translation`, where R is the matrix of
    `rotation`. The camera is at the origin and looks along Z, with X to the left and Y up.
    """

    rotation: Tensor  # [objects, 4]: unit quaternions, wxyz
    translation: Tensor  # [objects, 3]
    scale: Tensor  # [objects, 1]

    @classmethod
    def checked(cls, rotation: Any, translation: Any, scale: Any) -> "Pose":
        """SAM 3D stores one scale three times, so a scale for each axis is averaged."""
        rotation, translation = _rows("rotation", rotation, 4), _rows("translation", translation, 3)
        scale = _rows("scale", scale, 3, 1)
        if not len(rotation) == len(translation) == len(scale):
            raise ValueError(
                f"the pose has {len(rotation)} rotations, {len(translation)} translations and "
                f"{len(scale)} scales; it needs one of each for each object"
            )
        if not (rotation.norm(dim=1) > 0).all() or not (scale > 0).all():
            raise ValueError("a pose's rotation must not be zero, and its scale must be positive")
        return cls(F.normalize(rotation, dim=1), translation, scale.mean(1, keepdim=True))

    @classmethod
    def load(cls, path: PathLike) -> "Pose | None":
        """The pose that is saved beside a structured latent, or None if the file has none."""
        parts = read_optional(path, _FORMS)
        try:
            return None if parts is None else cls.checked(*parts)
        except ValueError as error:
            raise CheckpointError(path, str(error)) from error
