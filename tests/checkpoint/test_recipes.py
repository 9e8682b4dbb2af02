import pytest
import torch
import transformers

from comfy_int8.checkpoint import Checkpoint, Recipe, StoredTensor, quantized
from comfy_int8.checkpoint.recipes import linear_weights


def choose(shapes, **options):
    return Recipe(**options).choose(shapes, linear_weights(shapes))


def architecture(name, **sizes):
    """The real class's own tensor names, and which of them are linear layers."""
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        model = model_class(model_class.config_class(**sizes))
    linear = {f"{n}.weight" for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    return {n: tuple(t.shape) for n, t in model.state_dict().items()}, linear


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("LlamaForCausalLM", {"num_hidden_layers": 2}),
        ("T5ForConditionalGeneration", {}),
        ("UMT5EncoderModel", {}),
        ("WhisperForConditionalGeneration", {}),
        ("BertForMaskedLM", {}),
        ("CLIPTextModel", {}),
        ("GPTBigCodeForCausalLM", {}),
    ],
)
def test_exactly_the_linear_layers_of_the_blocks(name, sizes):
    shapes, linear = architecture(name, **sizes)
    assert set(choose(shapes)) == {n for n in linear if any(p.isdigit() for p in n.split("."))}


def test_gpt2s_transposed_matrices_stay_float():
    assert not choose(architecture("GPT2LMHeadModel")[0])


DIFFUSION = {
    "double_blocks.0": "img_mod.lin img_attn.qkv img_attn.proj img_mlp.0 txt_mlp.2",
    "single_blocks.0": "linear1 linear2 modulation.lin",
    "transformer_blocks.0": "norm1.linear norm1_context.linear attn.to_out.0 ff.net.0.proj",
    "single_transformer_blocks.0": "norm.linear proj_mlp proj_out attn.to_q",
    "blocks.0": "self_attn.q cross_attn.k_img ffn.0 ffn.2",
}
OUTSIDE = (
    "img_in time_in.in_layer final_layer.linear final_layer.adaLN_modulation.1 proj_out norm_out.linear "
    "text_embedding.0 time_projection.1 head.head"
)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_flux_and_wan(prefix):
    inside = {
        f"{prefix}{block}.{n}.weight" for block, names in DIFFUSION.items() for n in names.split()
    }
    outside = {f"{prefix}{name}.weight" for name in OUTSIDE.split()}
    shapes = dict.fromkeys(inside | outside, (3072, 3072)) | {"blocks.0.modulation": (6, 3072)}
    assert set(choose(shapes)) == inside


def test_group_sizes():
    shapes = {f"k{k}.weight": (8, k) for k in (1024, 1152, 96, 2**18)}
    assert {n: layout.convrot_groupsize for n, layout in choose(shapes).items()} == {
        "k1024.weight": 256,
        "k1152.weight": 64,
    }
    assert len(choose(shapes, convrot_groupsize=0)) == 3


def test_patterns():
    names = ["layers.1.mlp.up", "layers.1.attn.q", "layers.10.mlp.up", "lm_head", "embed_tokens"]
    shapes = {f"{name}.weight": (64, 64) for name in names}

    def chosen(**options):
        return [name.removesuffix(".weight") for name in choose(shapes, **options)]

    assert chosen(exclude="layers.1") == ["layers.10.mlp.up"]
    assert chosen(include=["*mlp*"], exclude=["layers.1?"]) == ["layers.1.mlp.up"]
    assert chosen(include=["lm_head.weight", "attn"]) == ["layers.1.attn.q", "lm_head"]
    for option in ("include", "exclude"):
        with pytest.raises(ValueError, match="'mpl' matches no"):
            chosen(**{option: ["mpl"]})


def test_a_file_keeps_float_what_comfyui_would_misread():
    risky = [
        "text_model.encoder.layers.0.mlp.fc1",
        "vision_model.encoder.layers.0.mlp.fc1",
        "cond_stage_model.model.transformer.resblocks.0.attn.out_proj",
        "text_encoders.t5base.transformer.encoder.block.0.layer.0.SelfAttention.k",
        "vae.decoder.mid_block.attentions.0.to_q",
    ]
    safe = "model.diffusion_model.blocks.0.ffn.0"
    file = Checkpoint(
        None, {f"{name}.weight": StoredTensor.of(torch.ones(8, 64)) for name in (*risky, safe)}
    )
    assert list(quantized(file, Recipe()).int8_layers()) == [f"{safe}.weight"]
    assert len(quantized(file, Recipe(include="mlp")).int8_layers()) == 2


def test_a_swiglus_gate_is_not_taken_for_a_router():
    shapes = {"blocks.0.mlp.gate.weight": (8, 256), "blocks.1.mlp.gate.weight": (1024, 256)}
    assert list(Recipe().choose(shapes, list(shapes))) == ["blocks.1.mlp.gate.weight"]
