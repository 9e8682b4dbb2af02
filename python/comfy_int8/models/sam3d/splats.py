"""Gaussian splats: from the network's raw output, into ComfyUI's frame, and as a PLY file."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...files import PathLike, check_destination, replacing
from .latents import GRID
from .pose import Pose

VALUES_PER_GAUSSIAN = 14
_REACH = 0.75  # how far a Gaussian may be from its voxel's centre, in voxels
_SCALE_SHIFT = math.log(math.expm1(0.004))
_SMALLEST_SCALE = 0.0009
_OPACITY_SHIFT = math.log(0.1 / 0.9)
_PLY_FIELDS = (
    "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"
)


def _times(first: Tensor, second: Tensor) -> Tensor:
    """The Hamilton product of quaternions: the rotation `second`, then `first`."""
    (a, u), (b, v) = first.split([1, 3], dim=-1), second.split([1, 3], dim=-1)
    scalar = a * b - (u * v).sum(-1, keepdim=True)
    return torch.cat((scalar, a * v + b * u + torch.linalg.cross(u.expand_as(v), v)), dim=-1)


def _rotated(points: Tensor, quaternions: Tensor) -> Tensor:
    w, axis = quaternions.split([1, 3], dim=-1)
    across = 2 * torch.linalg.cross(axis, points)
    return points + w * across + torch.linalg.cross(axis, across)


@dataclass(frozen=True, eq=False)
class Splats:
    """One row for each Gaussian, in the order of the voxels. The model's own frame has Z up."""

    positions: Tensor  # [M, 3], within about 0.5 of the origin
    scales: Tensor  # [M, 3], linear
    quaternions: Tensor  # [M, 4], wxyz, of any length
    opacity_logits: Tensor  # [M, 1]
    sh: Tensor  # [M, 1, 3]; RGB is 0.5 + 0.2821 sh
    batch_index: Tensor  # [M]

    @classmethod
    def from_raw(cls, raw: Tensor, coords: Tensor, perturbation: Tensor) -> "Splats":
        count = len(perturbation)
        offsets, colours, scales, turns, opacities = (
            part.unflatten(1, (count, -1))
            for part in raw.split([count * n for n in (3, 3, 3, 4, 1)], dim=1)
        )
        offsets = (offsets + perturbation).tanh_().mul_(_REACH)
        positions = offsets.add_(coords[:, None, 1:] + 0.5).div_(GRID).sub_(0.5)
        scales = F.softplus(scales + _SCALE_SHIFT).hypot_(raw.new_tensor(_SMALLEST_SCALE))
        turns = torch.add(raw.new_tensor([1, 0, 0, 0]), turns, alpha=0.1)
        parts = (positions, scales, turns, opacities + _OPACITY_SHIFT, colours[:, :, None].clone())
        positions, scales, turns, opacities, sh = (part.flatten(0, 1) for part in parts)
        return cls(
            positions, scales, turns, opacities, sh, coords[:, 0].int().repeat_interleave(count)
        )

    @property
    def rotations(self) -> Tensor:
        """[M, 4]: unit quaternions, wxyz."""
        return F.normalize(self.quaternions, dim=1)

    @property
    def opacities(self) -> Tensor:
        """[M, 1], from 0 to 1."""
        return self.opacity_logits.sigmoid()

    def unbatch(self) -> list["Splats"]:
        """Each object of a batch, by ascending batch index."""
        ordered, order = self.batch_index.sort(stable=True)
        counts = ordered.unique_consecutive(return_counts=True)[1].tolist()
        if len(counts) == 1:
            return [self]
        columns = (getattr(self, field.name)[order].split(counts) for field in fields(self))
        return [Splats(*parts) for parts in zip(*columns, strict=True)]

    def upright(self) -> "Splats":
        """Turned to the frame of ComfyUI and of most splat viewers, where Y points down."""
        x, y, z = self.positions.unbind(1)
        quarter_turn_about_x = self.quaternions.new_tensor([1, 1, 0, 0]) * math.sqrt(0.5)
        return replace(
            self,
            positions=torch.stack((x, -z, y), dim=1),
            quaternions=_times(quarter_turn_about_x, self.quaternions),
        )

    def posed(self, pose: Pose) -> "Splats":
        """Each object where the photograph shows it, in ComfyUI's frame.

        The camera is at the origin and looks along Z, with X to the right and Y down. Call this in
        place of `upright`.
        """
        objects, rows = self.batch_index.unique(return_inverse=True)
        if len(objects) != len(pose.rotation):
            raise ValueError(
                f"the pose is for {len(pose.rotation)} objects, and the latent has {len(objects)}"
            )
        # Multiplying row vectors by a rotation's matrix applies its inverse. Half a turn about Z
        # then leads from PyTorch3D's frame to ComfyUI's.
        inverse = pose.rotation * torch.tensor([1, -1, -1, -1])
        rotation = _times(torch.tensor([0.0, 0, 0, 1]), inverse)[rows]
        translation = (pose.translation * torch.tensor([-1, -1, 1]))[rows]
        scale = pose.scale[rows]
        return replace(
            self,
            positions=scale * _rotated(self.positions, rotation) + translation,
            scales=scale * self.scales,
            quaternions=_times(rotation, self.quaternions),
        )

    def save_ply(self, path: PathLike) -> None:
        """Writes one object in the usual layout of Gaussian splats, all at once or not at all."""
        if len(self.batch_index.unique()) > 1:
            raise ValueError("a PLY file holds one object; save each of splats.unbatch()")
        path = Path(path).expanduser()
        check_destination(path)
        header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(self.positions)}"]
        header += [*(f"property float {name}" for name in _PLY_FIELDS.split()), "end_header", ""]
        normals = torch.zeros_like(self.positions)
        columns = (
            self.positions,
            normals,
            self.sh[:, 0],
            self.opacity_logits,
            self.scales.log(),
            self.quaternions,
        )
        with replacing(path) as file:
            file.write("\n".join(header).encode())
            file.write(torch.cat(columns, dim=1).cpu().numpy().astype("<f4", copy=False).data)
