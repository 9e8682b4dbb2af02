"""Placing splats by SAM 3D's pose, against rotation matrices."""

import pytest
import torch
from helpers import assert_same
from plyfile import PlyData
from random_decoders import surface

from comfy_int8 import CheckpointError, Pose, Sam3dGaussianDecoder
from comfy_int8.cli import main

STORED = {
    "rotation": torch.tensor([[0.3, -0.5, 0.1, 0.8]]),
    "translation": torch.tensor([[0.2, -0.1, 2.0]]),
    "scale": torch.full((1, 3), 0.7),
}


@pytest.fixture(scope="module")
def decoder(tiny_sam3d):
    return Sam3dGaussianDecoder.load(tiny_sam3d, "cpu")


def matrices(quaternions):
    """As the exponential of each one's axis and angle."""
    w, axis = quaternions.double().split([1, 3], dim=1)
    length = axis.norm(dim=1, keepdim=True)
    vector = 2 * torch.atan2(length, w) * axis / length
    skew = torch.linalg.cross(torch.eye(3).double()[None], vector[:, None])
    return torch.linalg.matrix_exp(skew).float()


def covariances(splats):
    axes = matrices(splats.rotations) * splats.scales[:, None]
    return axes @ axes.mT


def test_each_object_moves_rigidly_to_its_own_pose(decoder):
    coords, feats = surface(90)
    coords[:, 0] = torch.tensor([7, 0, 2]).repeat(30)
    splats = decoder.decode(coords, feats)
    rotation, translation, scale = torch.randn(3, 4), torch.randn(3, 3), torch.rand(3, 1) + 0.5
    posed = splats.posed(Pose.checked(rotation, translation, scale))
    flip = torch.tensor([-1.0, -1, 1])
    for i, (before, after) in enumerate(zip(splats.unbatch(), posed.unbatch(), strict=True)):
        linear = scale[i] * matrices(rotation)[i] * flip
        torch.testing.assert_close(
            after.positions, before.positions @ linear + translation[i] * flip
        )
        torch.testing.assert_close(
            covariances(after), linear.T @ covariances(before) @ linear, rtol=1e-4, atol=1e-9
        )
        assert_same(after.sh, before.sh)


def test_an_object_at_the_upper_left_of_the_photograph_is_there_in_comfyui(decoder):
    splats = decoder.decode(*surface(30)).posed(Pose.checked([1, 0, 0, 0], [2, 2, 5], 1))
    right, down, ahead = splats.positions.mean(0)
    assert max(right, down) < -1
    assert ahead > 4


def test_the_command_uses_the_pose_that_is_beside_the_latent(tiny_sam3d, decoder, tmp_path, capsys):
    coords, feats = surface(30)
    latent, output = tmp_path / "slat.pt", tmp_path / "a.ply"
    command = ["decode", str(tiny_sam3d), str(latent), str(output), "--pose", "--device", "cpu"]
    torch.save({"slat": {"coords": coords, "feats": feats}}, latent)
    assert Pose.load(latent) is None
    assert main(command) != 0
    assert "--pose needs a rotation" in capsys.readouterr().err
    torch.save({"slat": {"coords": coords, "feats": feats}, "stage1_data": STORED}, latent)
    assert main(command) == 0
    expected = decoder.decode(coords, feats).posed(Pose.checked(**STORED))
    assert PlyData.read(output)["vertex"]["z"].tolist() == expected.positions[:, 2].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotation": torch.eye(3)}, r"rotation must be \[objects, 4\]"),
        ({"rotation": torch.zeros(4)}, "must not be zero"),
        ({"scale": torch.tensor(-1.0)}, "must be positive"),
        ({"translation": torch.zeros(2, 3)}, "1 rotations, 2 translations"),
        ({"translation": torch.full((3,), torch.nan)}, "translation holds NaN"),
    ],
)
def test_bad_poses(change, message, tmp_path):
    torch.save(STORED | change, tmp_path / "slat.pt")
    with pytest.raises(CheckpointError, match=message):
        Pose.load(tmp_path / "slat.pt")


def test_a_pose_for_another_number_of_objects(decoder):
    coords, feats = surface(30)
    coords[20:, 0] = 1
    with pytest.raises(ValueError, match="pose is for 1 objects, and the latent has 2"):
        decoder.decode(coords, feats).posed(Pose.checked(**STORED))
