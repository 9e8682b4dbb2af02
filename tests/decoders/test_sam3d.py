import json
import sys
import types
from collections import defaultdict, deque

import numpy as np
import plain_decoders
import pytest
import torch
from helpers import assert_same, snr
from plyfile import PlyData
from random_decoders import sam3d_weights, surface
from safetensors.torch import load_file, save_file

from comfy_int8 import CheckpointError, Sam3dGaussianDecoder, StructuredLatent
from comfy_int8.checkpoint import open_checkpoint
from comfy_int8.cli import main

FIELDS = ("positions", "scales", "rotations", "opacities", "sh")


@pytest.fixture(scope="module")
def decoder(tiny_sam3d):
    return Sam3dGaussianDecoder.load(tiny_sam3d, "cpu")


def raw(decoder, coords, feats):
    return decoder(StructuredLatent.checked(coords, feats))


def read_ply(path):
    return torch.from_numpy(PlyData.read(path)["vertex"].data.view("<f4").reshape(-1, 17).copy())


@pytest.mark.parametrize(
    ("model", "case"), [("gs4", "small"), ("gs4", "object"), ("gs4", "batch"), ("gs32", "small")]
)
def test_upstream_vectors(shared, native, model, case):
    folder = shared / "golden/sam3d-gs-tiny"
    file = folder / f"slat_decoder_{'gs_4' if model == 'gs4' else 'gs'}.safetensors"
    inputs, outputs = (load_file(folder / f"{name}.safetensors") for name in ("inputs", "outputs"))
    latent = inputs[f"{case}.coords"], inputs[f"{case}.feats"]
    for precision, gate in (("int8", 32), ("float", 100), ("stored", 100)):
        decoder = Sam3dGaussianDecoder.load(file, "cpu", precision)
        assert snr(raw(decoder, *latent), outputs[f"{model}.{case}.raw"]) >= gate
    splats = decoder.decode(*latent)
    for field in FIELDS:
        expected = outputs[f"{model}.{case}.{field}"]
        torch.testing.assert_close(getattr(splats, field), expected, rtol=0, atol=1e-4)


def test_upstream_ply(shared, tmp_path):
    folder = shared / "golden/sam3d-gs-tiny"
    inputs = load_file(folder / "inputs.safetensors")
    decoder = Sam3dGaussianDecoder.load(folder / "slat_decoder_gs_4.safetensors", "cpu")
    decoder.decode(inputs["small.coords"], inputs["small.feats"]).save_ply(tmp_path / "a.ply")
    files = (tmp_path / "a.ply", folder / "gs4_small.ply")
    assert len({file.read_bytes().partition(b"end_header\n")[0] for file in files}) == 1
    torch.testing.assert_close(*map(read_ply, files), rtol=0, atol=1e-4)


def test_the_real_tensor_list_loads(shared, tmp_path):
    listing = json.loads((shared / "data/sam3d_slat_decoder_gs_4_tensors.json").read_bytes())
    weights = sam3d_weights()
    assert {
        n: {"dtype": f"F{8 * t.itemsize}", "shape": list(t.shape)} for n, t in weights.items()
    } == listing
    torch.save(weights, tmp_path / "real.ckpt")
    decoder = Sam3dGaussianDecoder.load(tmp_path / "real.ckpt", "cpu", "int8")
    assert decoder.decode(*surface(10)).positions.shape == (40, 3)


@pytest.mark.parametrize(("width", "blocks", "gaussians"), [(64, 1, 1), (320, 3, 7)])
def test_other_sizes_match_plain_pytorch(tmp_path, width, blocks, gaussians):
    weights = sam3d_weights(width, blocks, gaussians)
    torch.save(weights, tmp_path / "float.ckpt")
    coords, feats = surface(1500)
    full = torch.cartesian_prod(torch.tensor([3]), *[torch.arange(54, 64)] * 3)
    coords = torch.cat((coords, full))[torch.randperm(2500)]
    feats = torch.randn(2500, 8)
    expected = plain_decoders.sam3d({n: t.double() for n, t in weights.items()}, coords, feats)
    assert main(["quantize", str(tmp_path / "float.ckpt"), str(tmp_path / "int8.safetensors")]) == 0
    layers = open_checkpoint(tmp_path / "int8.safetensors").int8_layers()
    assert len(layers) == 4 * blocks
    for file, gate in (("float.ckpt", 100), ("int8.safetensors", 32)):
        assert (
            snr(raw(Sam3dGaussianDecoder.load(tmp_path / file, "cpu"), coords, feats), expected)
            >= gate
        )


def test_an_opaque_gaussian_stays_finite_in_the_file(decoder, tmp_path):
    splats = decoder.decode(*surface(5))
    splats.opacity_logits.fill_(20)
    splats.save_ply(tmp_path / "a.ply")
    assert_same(read_ply(tmp_path / "a.ply")[:, 9], torch.full((20,), 20.0))


def test_standing_upright_turns_each_gaussian_with_its_position(decoder):
    def turned(quaternions, vector):
        w, axis = quaternions.split((1, 3), 1)
        twice = 2 * torch.linalg.cross(axis, vector.expand_as(axis))
        return vector + w * twice + torch.linalg.cross(axis, twice)

    splats, vector = decoder.decode(*surface(20)), torch.tensor([0.3, -0.5, 0.8])
    z_to_minus_y = torch.tensor([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
    upright = splats.upright()
    torch.testing.assert_close(upright.positions, splats.positions @ z_to_minus_y)
    torch.testing.assert_close(
        turned(upright.rotations, vector), turned(splats.rotations, vector) @ z_to_minus_y
    )


@pytest.mark.parametrize(
    ("coords", "feats", "message"),
    [
        ([[0, 1, 2, 64]], (1, 8), r"row 0 of coords is \[0, 1, 2, 64\], outside the grid"),
        ([[1, 2, 3], [-1, 2, 3]], (2, 8), "row 1 .* outside the grid"),
        ([[0.5, 2, 3]], (1, 8), "whole numbers"),
        ([[2**40, 1, 2, 3]], (1, 8), "batch index"),
        ([[1, 2, 3], [4, 5, 6], [1, 2, 3]], (3, 8), "rows 0 and 2 of coords are duplicates"),
        ([[1, 2, 3]], (2, 8), "coords has 1 rows and feats has 2"),
        ([[1, 2]], (1, 8), r"coords must be \[N, 4\]"),
        ([[1, 2, 3]], (1, 32), r"feats must be \[N, 8\]"),
        (torch.zeros(0, 4), (0, 8), "from 1 to"),
        ("text", (1, 8), "coords must be a tensor"),
        ([[1, 2, float("nan")]], (1, 8), "coords holds NaN"),
    ],
)
def test_bad_latents(decoder, coords, feats, message):
    with pytest.raises(ValueError, match=message):
        decoder.decode(coords, torch.zeros(feats))


def save_as_the_other_pack_does(path, coords, feats, monkeypatch):
    """Objects of classes that cannot be imported when the file is read."""
    with monkeypatch.context() as patch:
        module = types.ModuleType("some_pack_sparse")
        patch.setitem(sys.modules, module.__name__, module)
        for name in ("SparseTensor", "SparseConvTensor"):
            setattr(module, name, type(name, (), {"__module__": module.__name__}))
        slat, data = module.SparseTensor(), module.SparseConvTensor()
        vars(data).update(_features=feats, indices=coords, spatial_shape=[np.int32(64)] * 3)
        vars(data).update(indice_dict={}, grid=torch.Tensor(), benchmark_record={})
        vars(slat).update(data=data, _shape=torch.Size([1, 8]), _layout=[slice(0, len(feats))])
        torch.save({"slat": slat, "stage1_data": {"scale": np.ones(3), "coords": coords * 0}}, path)


@pytest.mark.parametrize(
    "form", ["pt", "nested.pt", "object.pt", "extras.pt", "npz", "safetensors"]
)
def test_latent_files(form, tmp_path, monkeypatch):
    coords, feats = surface(30)
    path, plain = tmp_path / f"slat.{form}", {"coords": coords, "feats": feats}
    extras = {
        "a": defaultdict(list, b=[1]),
        "c": deque([1]),
        "d": {np.float32(1)},
        "e": torch.zeros(1).expand(9999, 9999),
    }
    {
        "pt": lambda: torch.save(plain, path),
        "nested.pt": lambda: torch.save({"slat": plain}, path),
        "object.pt": lambda: save_as_the_other_pack_does(path, coords, feats, monkeypatch),
        "extras.pt": lambda: torch.save(plain | extras, path, pickle_protocol=5),
        "npz": lambda: np.savez_compressed(path, coords=coords[:, 1:].byte(), feats=feats),
        "safetensors": lambda: save_file(plain, path),
    }[form]()
    assert_same(tuple(StructuredLatent.load(path)), (coords.long(), feats))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(tmp_path, zipped):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    torch.save({"slat": Writes()}, tmp_path / "slat.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(CheckpointError, match=r"slat\.pt"):
        StructuredLatent.load(tmp_path / "slat.pt")
    assert not (tmp_path / "written").exists()


def test_the_command_writes_a_file_for_each_object(decoder, tiny_sam3d, tmp_path):
    coords, feats = surface(40)
    coords[25:, 0] = 1
    torch.save({"coords": coords, "feats": feats}, tmp_path / "slat.pt")
    assert (
        main(["decode", *map(str, (tiny_sam3d, tmp_path / "slat.pt", tmp_path / "out.ply"))]) == 0
    )
    assert_same(
        read_ply(tmp_path / "out-1.ply")[:, :3], decoder.decode(coords[25:], feats[25:]).positions
    )
    assert len(read_ply(tmp_path / "out-0.ply")) == 100
    with pytest.raises(ValueError, match="holds one object"):
        decoder.decode(coords, feats).save_ply(tmp_path / "both.ply")


@pytest.mark.parametrize(
    "name", ["offset_perturbation", "blocks.1.attn.to_qkv.bias", "out_layer.weight"]
)
def test_damaged_weights_give_no_result(tiny_sam3d, tmp_path, name):
    weights = load_file(tiny_sam3d)
    weights[name][0] = float("nan")
    save_file(weights, tmp_path / "damaged.safetensors")
    with pytest.raises(CheckpointError, match=r"damaged\.safetensors: decoding gave NaN"):
        Sam3dGaussianDecoder.load(tmp_path / "damaged.safetensors", "cpu").decode(*surface(5))


def test_a_loaded_decoder_outlasts_its_file_casts_and_the_default_device(
    decoder, tiny_sam3d, tmp_path
):
    latent, path = surface(20), tmp_path / "copy.safetensors"
    path.write_bytes(tiny_sam3d.read_bytes())
    with torch.device("meta"):
        other = Sam3dGaussianDecoder.load(path, "cpu").half()
        path.write_bytes(bytes(path.stat().st_size))
        actual = other.decode(*latent).sh
    assert_same(actual, decoder.decode(*latent).sh)
