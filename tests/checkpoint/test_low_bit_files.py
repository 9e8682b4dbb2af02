"""Files with weights of 3 to 6 bits, as comfy-kitchen writes and reads them."""

import json

import pytest
import torch
from comfy_kitchen.tensor import AsymW4A8Int8Layout, QuantizedTensor
from helpers import assert_same, relative_error
from safetensors.torch import load_file, save_file

from comfy_int8 import CheckpointError
from comfy_int8.checkpoint import open_checkpoint, write_checkpoint
from comfy_int8.cli import main

NAMES = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}
ERRORS = {3: 0.15, 4: 0.073, 5: 0.041, 6: 0.021, 8: 0.008}
W = torch.randn(12, 512, generator=torch.Generator().manual_seed(0))


def kitchens(**options):
    return QuantizedTensor.from_float(W, "AsymW4A8Int8Layout", **options)


def write(tmp_path, source, fields=(), **changes):
    marker = json.dumps({"format": NAMES[4], **dict(fields)}).encode()
    tensors = source.state_dict("weight") | {"comfy_quant": torch.tensor(list(marker)).byte()}
    named = {
        f"fc.{name}": t.contiguous() for name, t in (tensors | changes).items() if t is not None
    }
    save_file(named, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


VARIANTS = [
    *(({"bits": bits}, {"format": name}) for bits in NAMES for name in {NAMES[4], NAMES[bits]}),
    ({"codebook": False}, {"convrot": True}),
    ({"bits": 6, "group_size": 32}, {"params": {"group_size": 32}}),
    ({"convrot_groupsize": 64}, {"convrot_groupsize": 64}),
]


@pytest.mark.parametrize(("options", "fields"), sorted(VARIANTS, key=str))
def test_each_variant_is_read_and_survives_rewriting(tmp_path, options, fields):
    source = kitchens(**options)
    checkpoint = open_checkpoint(write(tmp_path, source, fields))
    (layer,) = checkpoint.entries.values()
    assert relative_error(layer.load_as(torch.float32), source.dequantize()) < 1e-6
    write_checkpoint(checkpoint, out := tmp_path / "out.safetensors")
    written = load_file(out)
    assert json.loads(bytes(written.pop("fc.comfy_quant")))["format"] == NAMES[layer.layout.bits]
    assert_same(written, source.state_dict("fc.weight"))


def test_other_dtypes_of_the_same_values(tmp_path):
    source = kitchens()
    expected = open_checkpoint(write(tmp_path, source)).entries["fc.weight"].load_as(torch.float32)
    stored = source.state_dict("weight")
    changes = {name: stored[name].view(torch.uint8) for name in ("weight", "weight_s_rel")}
    changes["weight_s_channel"] = stored["weight_s_channel"].double()[:, None]
    layer = open_checkpoint(write(tmp_path, source, **changes)).entries["fc.weight"]
    assert_same(layer.load_as(torch.float32), expected)


NAN_SCALES = torch.full((12, 32), 0x7F, dtype=torch.uint8)
FAULTS = [
    ("weight_correction", {"symmetric": False}, {}, {}),
    ("float32, and only float8_e4m3fn", {"scale_dtype": torch.float32}, {}, {}),
    ("from 16 to 256, got 8", {"group_size": 8}, {"group_size": 8}, {}),
    ("group_size = 0", {}, {"group_size": 0}, {}),
    ("do not fit asym_w4a8_int8 with groups of 32", {}, {"group_size": 32}, {}),
    ("do not fit w6a8_int8", {}, {"format": NAMES[6]}, {}),
    ("always rotated", {}, {"convrot": False}, {}),
    ("group size 1024", {}, {"convrot_groupsize": 1024}, {}),
    ("bank of experts", {}, {"num_experts": 2}, {}),
    ("pre_quant_scale", {}, {}, {"pre_quant_scale": torch.ones(512)}),
    ("needs both", {}, {}, {"weight_s_rel": None}),
    ("needs both", {}, {}, {"weight_s_channel": None}),
    ("matrix of int8", {}, {}, {"weight": W}),
    ("needs a weight_codebook", {"bits": 3}, {}, {"weight_codebook": None}),
    ("takes no weight_codebook", {"bits": 5}, {}, {"weight_codebook": torch.ones(32)}),
    (r"weight_codebook must be floats of \[16\]", {}, {}, {"weight_codebook": torch.ones(8)}),
    (r"weight_s_channel must be floats of \[12\]", {}, {}, {"weight_s_channel": torch.ones(1)}),
    ("codebook holds NaN", {}, {}, {"weight_codebook": torch.full((16,), torch.nan)}),
    ("scale holds NaN", {}, {}, {"weight_s_channel": torch.full((12,), torch.inf)}),
    *(("weight_s_rel holds NaN", {}, {}, {"weight_s_rel": NAN_SCALES + s}) for s in (0, 128)),
    ("format is unknown", {}, {}, {"comfy_quant": None}),
]


@pytest.mark.parametrize(("cause", "options", "fields", "changes"), FAULTS)
def test_what_is_not_served_is_refused_by_name(tmp_path, cause, options, fields, changes):
    path = write(tmp_path, kitchens(**options), fields, **changes)
    with pytest.raises(CheckpointError, match=rf"in\.safetensors: fc\.weight: .*{cause}"):
        open_checkpoint(path).entries["fc.weight"].load()


@pytest.fixture
def source(tmp_path):
    layers = (
        f"model.layers.0.{name}" for name in ("self_attn.q_proj", "mlp.up_proj", "mlp.down_proj")
    )
    weights = {f"{name}.weight": W.clone() for name in (*layers, "model.embed_tokens", "lm_head")}
    save_file(weights, tmp_path / "float.safetensors")
    return tmp_path / "float.safetensors"


def quantize(source, *options):
    out = source.with_name(f"{source.stem}-less.safetensors")
    assert main(["quantize", str(source), str(out), *options]) == 0
    return out


def widths(path):
    layers = open_checkpoint(path).int8_layers()
    for layer in layers.values():
        assert 0.8 < relative_error(layer.load_as(torch.float32), W) / ERRORS[layer.layout.bits] < 1
    return {name.split(".")[-2].removesuffix("_proj"): e.layout.bits for name, e in layers.items()}


@pytest.mark.parametrize("bits", NAMES)
def test_comfy_kitchen_reads_what_we_write(source, bits, capsys):
    out = quantize(source, "--bits", str(bits))
    assert ("later release" in capsys.readouterr().out) == (bits != 4)
    name, stored = "model.layers.0.mlp.up_proj.weight", load_file(out)
    fields = json.loads(bytes(stored[name.replace("weight", "comfy_quant")]))
    assert fields == {
        "format": NAMES[bits],
        "convrot": True,
        "convrot_groupsize": 256,
        "group_size": 16,
    }
    params = AsymW4A8Int8Layout.Params(
        scale=stored[name + "_s_rel"],
        s_channel=stored[name + "_s_channel"],
        codebook=stored.get(name + "_codebook"),
        orig_dtype=torch.float32,
        orig_shape=W.shape,
    )
    theirs = AsymW4A8Int8Layout.dequantize(stored[name], params)
    assert relative_error(theirs, open_checkpoint(out).entries[name].load_as(torch.float32)) < 1e-6
    assert main(["inspect", str(out)]) == 0
    assert f"{bits}-bit, ConvRot 256, a scale per 16 inputs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--bits mlp=3 --bits 4,down_proj=8", {"q": 4, "up": 3, "down": 8}),
        ("--bits up_proj=6 --exclude q_proj", {"up": 6, "down": 8}),
        ("--bits 4 --include q_proj --embeddings", {"q": 4, "embed_tokens": 8, "lm_head": 8}),
        (
            "--include q_proj --embeddings --bits embed_tokens=5 --exclude lm_head",
            {"q": 8, "embed_tokens": 5},
        ),
    ],
)
def test_each_part_has_its_own_width(source, options, expected):
    assert widths(quantize(source, *options.split())) == expected


def test_a_quantised_layer_changes_only_to_fewer_bits(source):
    first = quantize(source, "--bits", "up_proj=3")
    second = quantize(first, "--bits", "4")
    assert widths(second) == {"q": 4, "up": 3, "down": 4}
    kept = (load_file(path)["model.layers.0.mlp.up_proj.weight"] for path in (first, second))
    assert_same(*kept)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--bits 7", "3, 4, 5, 6 or 8, got 7"),
        ("--bits four", "GLOB=NUMBER, got 'four'"),
        ("--bits embed_tokens=4", "matches no layer that is quantised"),
        ("--bits 4 --convrot-groupsize 0", "always rotated"),
        ("--bits 4 --scale-groupsize 96", "power of 2"),
    ],
)
def test_a_bad_width_is_named(source, options, cause, capsys):
    out = source.with_name("out.safetensors")
    assert main(["quantize", str(source), str(out), *options.split()]) == 1
    assert cause in capsys.readouterr().err
    assert not out.exists()


def test_a_layer_that_comfyui_measures_keeps_its_shape(tmp_path):
    names = ("transformer_blocks.0.attn2.to_k", "transformer_blocks.0.attn2.to_v", "time_embed.0")
    save_file({f"{name}.weight": W.clone() for name in names}, source := tmp_path / "u.safetensors")
    assert widths(quantize(source, "--bits", "4")) == {"to_k": 8, "to_v": 4}
    assert widths(quantize(source, "--bits", "to_k=4", "--overwrite")) == {"to_k": 4, "to_v": 8}
