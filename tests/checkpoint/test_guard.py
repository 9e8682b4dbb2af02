"""Files that a loader without INT8 would get. tests/comfyui has the same against ComfyUI itself."""

import pytest
import torch
import transformers
from helpers import assert_same
from safetensors.torch import load_file, save_file

from comfy_int8 import CheckpointError, load_model, quantize_model, save_model
from comfy_int8.checkpoint import Checkpoint, Recipe, StoredTensor, open_checkpoint
from comfy_int8.checkpoint.convert import converted
from comfy_int8.cli import main

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
ENCODERS = {
    "T5EncoderModel": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "vocab_size": 50},
    "BertModel": SIZES | {"vocab_size": 50},
    "Wav2Vec2Model": SIZES | {"conv_dim": [8] * 7},
    "Dinov2Model": SIZES,
}


def encoder(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**ENCODERS[name]))


@pytest.mark.parametrize("writer", ["quantize", "save_model"])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_float_loader_refuses_an_encoder_and_load_model_reads_it(tmp_path, name, writer):
    model, source = encoder(name), tmp_path / "float.safetensors"
    guarded, bare = tmp_path / "guarded.safetensors", tmp_path / "bare.safetensors"
    save_model(model, source)
    quantize_model(model)
    if writer == "quantize":
        assert main(["quantize", str(source), str(guarded)]) == 0
        assert main(["quantize", str(source), str(bare), "--no-guard"]) == 0
    else:
        save_model(model, guarded)
        save_model(model, bare, guard=False)
    encoder(name).load_state_dict(load_file(bare), strict=False)  # which is the danger
    with pytest.raises(RuntimeError, match="size mismatch"):
        encoder(name).load_state_dict(load_file(guarded), strict=False)
    for path in (guarded, bare):
        assert_same(load_model(encoder(name), path).state_dict(), model.state_dict())


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_an_unguarded_file_gains_its_guard_and_keeps_its_codes(tmp_path, capsys, bits):
    old, new = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    save_model(
        quantize_model(encoder("BertModel"), scale_groupsize=32, bits=bits), old, guard=False
    )
    assert main(["quantize", str(old), str(new)]) == 0
    assert "a form that they refuse" in capsys.readouterr().out
    before, after = (open_checkpoint(path).int8_layers() for path in (old, new))
    for name, layer in before.items():
        assert (after[name].guarded, after[name].layout) == (True, layer.layout)
        assert_same(after[name].load().tensors(), layer.load().tensors())


def guards(names, **options):
    """For each quantised layer among `names`, whether it is guarded."""
    entries = {f"{name}.weight": StoredTensor.of(torch.ones(8, 64)) for name in names.split()}
    layers = converted(Checkpoint(None, entries), Recipe(**options)).int8_layers()
    return [layer.guarded for layer in layers.values()]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("double_blocks.0.img_mlp.0 time_in.in_layer", [False]),
        ("transformer_blocks.0.attn.to_q time_text_embed.timestep_embedder.linear_1", [False]),
        ("model.layers.0.self_attn.k_proj", [False]),
        ("blocks.0.anything", [False]),
        ("single_transformer_blocks.0.attn.to_q x_embedder time_text_embed.linear_1", [True]),
        ("down_blocks.0.attentions.0.proj_in time_embedding.linear_1", [True]),
        ("double_blocks.0.img_mlp.0 time_in.in_layer controlnet_blocks.0", [True]),
        ("decoder.mid_block.attentions.0.to_q", [True]),
        ("blocks.0.ffn.0 blocks.0.ff_i.gate vae.decoder.blocks.0.to_q time_embedding", [False]),
    ],
)
def test_only_what_would_be_misread_is_guarded(names, expected):
    assert guards(names) == expected


def test_a_part_that_would_be_misread_is_guarded_if_it_is_asked_for():
    assert guards("blocks.0.to_q vae.decoder.blocks.0.to_q", include="to_q") == [False, True]


@pytest.mark.parametrize(
    "name",
    [
        "lora_unet_blocks_0_q.lora_down",
        "diffusion_model.blocks.0.q.lora_A",
        "blocks.0.q.lora_B.default",
        "blocks.0.processor.to_q_lora.down",
        "blocks.0.processor.qkv_lora1.up",
        "blocks.0.q.lora_linear_layer.down",
        "lora_unet_blocks_0_q.a1",
        "768.0.linear.0",
    ],
)
@pytest.mark.parametrize("words", [[], ["--include", "*"]])
def test_an_adapter_is_refused(tmp_path, capsys, name, words):
    save_file({f"{name}.weight": torch.ones(64, 64)}, source := tmp_path / "lora.safetensors")
    assert main(["quantize", str(source), str(tmp_path / "out.safetensors"), *words]) == 1
    assert "belongs to a LoRA" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_guarded_marker_on_other_codes_is_damage(tmp_path):
    save_model(quantize_model(encoder("BertModel")), path := tmp_path / "a.safetensors")
    save_file(
        {n: t.squeeze(-1) if t.dim() == 3 else t for n, t in load_file(path).items()},
        tmp_path / "b",
    )
    with pytest.raises(CheckpointError, match=r"must be \[N, K, 1\]"):
        open_checkpoint(tmp_path / "b")
