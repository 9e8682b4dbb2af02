import json
import pickle

import pytest
import torch
from helpers import assert_same, random_codes, relative_error, rotated
from safetensors.torch import load_file, save_file

from comfy_int8 import CheckpointError, TensorWiseINT8Layout
from comfy_int8.checkpoint import Recipe, convert, open_checkpoint, write_checkpoint

N = K = 256  # square, so that a scale applied along the wrong axis would raise no error
CODES, ROWS = random_codes(N, K), torch.rand(N, 1) + 0.5
BLOCKS, RUNS = torch.rand(2, 2) + 0.5, torch.rand(N, 8) + 0.5
CORE = {"format": "int8_tensorwise"}
ROTATED = {**CORE, "convrot": True, "convrot_groupsize": 64}


def marker(content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    return torch.tensor(list(data), dtype=torch.uint8)


def write(tmp_path, fields=None, header=None, layer="fc", **tensors):
    tensors = {"weight": CODES, "weight_scale": ROWS, **tensors}
    if fields is not None:
        tensors["comfy_quant"] = marker(fields)
    metadata = header and {"_quantization_metadata": json.dumps({"layers": header})}
    named = {f"{layer}.{name}": tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(named, tmp_path / "in.safetensors", metadata)
    return tmp_path / "in.safetensors"


def spread(scale):
    return scale.repeat_interleave(N // len(scale), 0).repeat_interleave(K // scale.shape[1], 1)


DIALECTS = {
    "core": ({"fields": ROTATED}, ROWS, 64),
    "no rotation": ({"fields": {**CORE, "convrot_groupsize": 64}}, ROWS, 0),
    "default group": ({"fields": {**CORE, "convrot": True}}, ROWS, 256),
    "params": (
        {"fields": {**CORE, "params": {"convrot": True, "convrot_groupsize": 16}}},
        ROWS,
        16,
    ),
    "top level wins": ({"fields": {**ROTATED, "params": {"convrot_groupsize": 16}}}, ROWS, 64),
    "breeze": (
        {"fields": {**ROTATED, "in_features": K, "out_features": N, "has_bias": False}},
        ROWS,
        64,
    ),
    "vector scale": ({"fields": CORE, "weight_scale": ROWS[:, 0]}, ROWS, 0),
    "half scale": ({"fields": CORE, "weight_scale": ROWS.half()}, ROWS.half(), 0),
    "scalar": ({"fields": {**CORE, "per_row": True}, "weight_scale": torch.tensor(2.0)}, 2, 0),
    "input scale": ({"fields": CORE, "input_scale": torch.tensor(9.0)}, ROWS, 0),
    "header": ({"header": {"fc": ROTATED}}, ROWS, 64),
    "header replaces": ({"header": {"fc": ROTATED}, "fields": b"\0\0"}, ROWS, 64),
    "header less prefix": (
        {"header": {"fc": ROTATED}, "layer": "model.diffusion_model.fc"},
        ROWS,
        64,
    ),
    "int8-fast": ({"fields": {"convrot": True, "per_row": True}}, ROWS, 256),
    "int8-fast plain": ({"fields": {"convrot": False, "per_row": True}}, ROWS, 0),
    "quarot": ({"fields": {"quarot": True, "quarot_groupsize": 16}}, ROWS, 16),
    "blockwise": (
        {"fields": {"format": "int8_blockwise"}, "weight_scale": BLOCKS},
        spread(BLOCKS),
        0,
    ),
    "old blockwise": (
        {
            "fields": {"format": "int8_blockwise", "params": {"group_size": 32}},
            "weight_scale": RUNS[:8],
        },
        spread(RUNS[:8]),
        0,
    ),
    "groupwise": (
        {"fields": {**ROTATED, "format": "int8_groupwise"}, "weight_scale": RUNS},
        spread(RUNS),
        64,
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_is_read_and_survives_rewriting(tmp_path, dialect):
    content, scale, rotation = DIALECTS[dialect]
    checkpoint = open_checkpoint(write(tmp_path, **content))
    (layer,) = checkpoint.entries.values()
    w = layer.load_as(torch.float32)
    assert relative_error(w, rotated(CODES.double() * scale, rotation)) < 1e-6
    write_checkpoint(checkpoint, tmp_path / "out.safetensors")
    (again,) = open_checkpoint(tmp_path / "out.safetensors").entries.values()
    assert_same(again.load_as(torch.float32), w)


FLOAT8, EIGHT = {"format": "float8_e4m3fn"}, CODES.to(torch.float8_e4m3fn)


@pytest.mark.parametrize("full_precision", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scale", [torch.tensor(0.003), ROWS])
@pytest.mark.parametrize("dialect", ["marker", "header", "scaled_fp8"])
def test_scaled_float8_is_quantised(tmp_path, dialect, scale, dtype, full_precision):
    weight, metadata = CODES.to(dtype), None
    fields = {"format": str(dtype)[6:], "full_precision_matrix_mult": full_precision}
    tensors = {"fc.weight": weight, "fc.weight_scale": scale, "fc.input_scale": torch.ones(())}
    if dialect == "marker":
        tensors["fc.comfy_quant"] = marker(fields)
    elif dialect == "header":
        metadata = {"_quantization_metadata": json.dumps({"layers": {"fc": fields}})}
    else:
        tensors = {"fc.weight": weight, "fc.scale_weight": scale, "fc.scale_input": torch.ones(())}
        tensors["scaled_fp8"] = torch.zeros(2 * full_precision, dtype=dtype)
    save_file(tensors, tmp_path / "in.safetensors", metadata)
    convert(
        open_checkpoint(tmp_path / "in.safetensors"), out := tmp_path / "out.safetensors", Recipe()
    )
    assert set(load_file(out)) == {"fc.weight", "fc.weight_scale", "fc.comfy_quant"}
    layer = open_checkpoint(out).entries["fc.weight"]
    assert layer.layout.full_precision == full_precision
    assert relative_error(layer.load_as(torch.float32), weight.float() * scale) < 0.01


FAULTS = {
    "no comfy_quant marker": {},
    "marker is empty": {"fields": b"\0" * 30},
    "is empty": {"fields": b""},
    "not JSON": {"fields": b'{"format": "int8'},
    "is not JSON": {"fields": b"\xff\xfe\xfa"},
    "not a JSON object": {"fields": [1]},
    "names no format": {"fields": {"group_size": 3}},
    "'convrot_w4a4'": {"fields": {"format": "convrot_w4a4"}},
    "says float8_e4m3fn": {"fields": FLOAT8},
    "with a scale": {"weight": CODES.byte()},
    "float8_e4m3fn with a scale": {"weight": EIGHT, "weight_scale": None, "weight_scale_inv": RUNS},
    "one for each row": {"weight": EIGHT, "weight_scale": RUNS},
    "pre_quant_scale": {"fields": FLOAT8, "weight": EIGHT, "pre_quant_scale": torch.ones(K)},
    "its scale holds NaN": {"weight": EIGHT, "weight_scale": torch.tensor(torch.nan)},
    "power of 4.* 128": {"fields": {**ROTATED, "convrot_groupsize": 128}},
    "convrot_groupsize = 0": {"fields": {**ROTATED, "convrot_groupsize": 0}},
    "does not divide": {"fields": {**ROTATED, "convrot_groupsize": 1024}},
    "convrot = 'false'": {"fields": {**CORE, "convrot": "false"}},
    "says INT8": {"fields": CORE, "weight": CODES.float()},
    "no floating-point": {"fields": CORE, "weight_scale": None},
    r"shape \[256, 8\]": {"fields": CORE, "weight_scale": RUNS},
    r"shape \[1, 256\]": {"fields": CORE, "weight_scale": ROWS.view(1, N)},
    r"shape \[256, 1\]": {"fields": {"format": "int8_blockwise"}},
    "does not fit its shape": {"fields": {**CORE, "in_features": 512}},
    r"must be \[N, K\]": {"fields": CORE, "weight": CODES.view(4, 64, K)},
    "NaN or infinity": {"fields": CORE, "weight_scale": ROWS / (ROWS > 0.6)},
    "whether it was rotated": {"weight_scale": None, "scale_weight": ROWS},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_nothing_is_guessed(tmp_path, cause):
    path = write(tmp_path, **FAULTS[cause])
    with pytest.raises(CheckpointError, match=rf"in\.safetensors: fc\.weight: .*{cause}") as error:
        open_checkpoint(path).entries["fc.weight"].load()
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


@pytest.mark.parametrize("rotation", [0, 64])
def test_the_user_can_vouch_for_a_legacy_file(tmp_path, rotation):
    path = write(tmp_path, weight_scale=None, scale_weight=ROWS, scale_input=torch.tensor(1.0))
    (layer,) = open_checkpoint(path, rotation).entries.values()
    assert relative_error(layer.load_as(torch.float32), rotated(CODES * ROWS, rotation)) < 1e-6


def test_an_empty_marker_on_a_float_weight_is_ignored(tmp_path):
    path = write(tmp_path, b"\0" * 9, weight=CODES.float(), weight_scale=None)
    assert [entry.dtype for entry in open_checkpoint(path).entries.values()] == [torch.float32]


def test_a_bank_of_experts(tmp_path):
    fields = {**ROTATED, "num_experts": 4}
    path = write(tmp_path, fields, weight=CODES.view(4, 64, K), weight_scale=ROWS.view(4, 64, 1))
    write_checkpoint(open_checkpoint(path), again := tmp_path / "again.safetensors")
    w = open_checkpoint(again).entries["fc.weight"].load_as(torch.float32)
    assert relative_error(w, rotated(CODES * ROWS, 64).view(4, 64, K)) < 1e-6


def test_markers_are_written_as_comfyui_writes_them():
    layout = TensorWiseINT8Layout(256)
    text = b'{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 256}'
    assert_same(layout.to_marker(), marker(text))
    for one in (layout, TensorWiseINT8Layout(), TensorWiseINT8Layout(64, 128, True)):
        assert TensorWiseINT8Layout.from_marker(one.to_marker()) == one


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda data: data[:40], "cut short"),
        (lambda _: b"", "empty"),
        (lambda _: b"some notes", "not a safetensors file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (lambda _: b"\n<!DOCTYPE html><html>Not found</html>", "web page"),
    ],
)
def test_a_bad_download_is_named(tmp_path, damage, cause):
    path = write(tmp_path, CORE)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=rf"in\.safetensors: .*{cause}"):
        open_checkpoint(path)
