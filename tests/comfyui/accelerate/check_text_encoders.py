"""Int8AccelerateClip, on small encoders of each type that ComfyUI builds from its own classes."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import comfy.ops
import comfy.sd
import comfy.utils
import pytest
import torch
from comfy import sd1_clip
from comfy.text_encoders import gemma4, llama, qwen35, t5
from harness import FORMS, accelerate, operator_calls, pack_module, random_lora, write_file
from helpers import assert_same, relative_error
from huggingface_hub import snapshot_download
from random_comfyui import shapes_of
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from comfy_int8.checkpoint import Recipe, convert, open_checkpoint

SMALL = {"vocab_size": 500, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "stop_tokens": []}
T5 = json.loads(Path(t5.__file__).with_name("t5_config_xxl.json").read_bytes())
SMALL_T5 = {
    "vocab_size": 500,
    "d_model": 256,
    "d_ff": 512,
    "num_layers": 2,
    "num_heads": 4,
    "d_kv": 16,
}


def language_model(
    config, stack=llama.Llama2_, bases=(llama.BaseLlama, llama.BaseGenerate), **changes
):
    """As each of ComfyUI's own, but of any size, and without the towers for images and sound."""

    class Model(*bases, torch.nn.Module):
        def __init__(self, _, dtype, device, operations):
            torch.nn.Module.__init__(self)
            settings = config()
            vars(settings).update(SMALL | changes)
            self.num_layers = settings.num_hidden_layers
            self.model = stack(settings, device=device, dtype=dtype, ops=operations)

    return Model


def t5_model(**changes):
    return lambda _, *rest: t5.T5(T5 | changes, *rest)


QWEN3 = (llama.BaseLlama, llama.BaseQwen3, llama.BaseGenerate)
KINDS = {
    "llama": language_model(llama.Llama2Config),
    "qwen2.5": language_model(llama.Qwen25_7BVLI_Config, lm_head=True),
    "qwen3": language_model(llama.Qwen3_4BConfig, bases=QWEN3),
    "qwen3 with a head": language_model(llama.Qwen3_8BConfig, bases=QWEN3, lm_head=True),
    "gemma2": language_model(llama.Gemma2_2B_Config),
    "gemma3": language_model(llama.Gemma3_4B_Config, sliding_attention=[9, False]),
    # ComfyUI's layers stay for these two, around our linear layers and head.
    "gemma4": language_model(
        gemma4.Gemma4Config,
        gemma4.Gemma4Transformer,
        (gemma4.Gemma4Base,),
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=1.0,
    ),
    "qwen3.5": language_model(qwen35.Qwen35Config, qwen35.Qwen35Transformer, (qwen35.Qwen35,)),
    "t5": t5_model(**SMALL_T5),
    "umt5": t5_model(**SMALL_T5, model_type="umt5"),
}
OWN_LAYERS = list(KINDS)[:6]


def shapes(kind):
    return shapes_of(lambda: KINDS[kind]({}, torch.bfloat16, "meta", comfy.ops.manual_cast))


def load(model_class, state):
    """As `load_text_encoder_state_dicts` does, for a model that it would not recognise."""
    inner = partial(
        sd1_clip.SDClipModel,
        textmodel_json_config={},
        model_class=model_class,
        special_tokens={"pad": 0},
        enable_attention_masks=True,
    )
    outer = partial(sd1_clip.SD1ClipModel, name="own", clip_model=inner)
    options = {
        "dtype": torch.bfloat16,
        "quantization_metadata": comfy.utils.detect_layer_quantization(state, ""),
    }
    target = SimpleNamespace(params={}, clip=outer, tokenizer=mock.Mock())
    return comfy.sd.CLIP(target, state_dict=[state], model_options=options)


def small(folder, kind, form="int8", **options):
    """Norms have a gain near 1 and scores a spread near 1, or a random model magnifies any rounding."""
    state = load_file(write_file(folder, shapes(kind), form, **options))
    for name, w in state.items():
        if name.endswith("norm.weight") and kind in ("gemma2", "gemma3", "qwen3.5"):
            state[name] = w - 1
        elif name.endswith("q_norm.weight") and kind == "gemma4":  # which does not scale its scores
            state[name] = w / 16
        elif name.endswith("layer.0.layer_norm.weight"):  # nor does T5
            state[name] = w / 2
    return load(KINDS[kind], state)


def as_tokens(ids):
    return {"own": [[(token, 1.0) for token in ids]]}


def encode(clip, count=100):
    """Some padding follows the text."""
    return clip.encode_from_tokens(as_tokens([*range(3, count), 0, 0, 0]))[:, : count - 3]


def logits_of(clip, prompt, following):
    """While it generates, made to say `following` so that each step can be compared."""
    seen, words = [], iter(following)

    def sample_token(_, logits, *__, **___):
        seen.append(logits.clone())
        return torch.tensor([[next(words)]])

    with mock.patch.object(llama.BaseGenerate, "sample_token", sample_token):
        clip.generate(as_tokens(prompt), max_length=len(following), seed=0)
    return torch.cat(seen)


def generate(clip):
    return logits_of(clip, range(3, 8), range(20, 36))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_encoding(tmp_path, kind, form):
    clip = small(tmp_path, kind, form)
    stock, fast = encode(clip), accelerate(clip)
    encode(fast)
    with operator_calls() as calls:
        result = encode(fast)
    assert 1e-3 < relative_error(result, stock) < 0.06
    assert calls["int8::multi_linear"] > 0
    assert calls["int8::quantize"] == 0
    assert calls["aten::linear"] == 0
    assert calls["int8::attention"] > 0 or kind == "gemma4"
    assert_same(encode(clip), stock)  # the input is as it was
    assert_same(encode(fast), result)


@pytest.mark.parametrize("form", FORMS[:4])
@pytest.mark.parametrize("kind", list(KINDS)[:-2])
def test_generating(tmp_path, kind, form):
    clip = small(tmp_path, kind, form)
    stock, fast = generate(clip), accelerate(clip)
    generate(fast)
    with operator_calls() as calls:
        result = generate(fast)
    assert max(map(relative_error, result, stock)) < 0.08
    assert calls["aten::linear"] == 0
    assert (calls["int8::_gated_layers"] + calls["int8::_attention"] >= 15) == (kind in OWN_LAYERS)
    assert_same(generate(clip), stock)


@pytest.mark.parametrize("kind", OWN_LAYERS)
def test_our_layers_compute_what_comfyuis_do(tmp_path, kind):
    """With every layer left float, no rounding hides a wrong window, angle or norm."""
    clip = small(tmp_path, kind, "float")
    stock, fast = generate(clip), accelerate(clip, exclude="model", attention=False)
    with operator_calls() as calls:
        assert relative_error(generate(fast), stock) < 1e-4
    assert calls["int8::_gated_layers"] + calls["int8::_attention"] >= 15


def test_a_deep_model_that_magnifies_rounding_keeps_our_layers(tmp_path):
    model_class = language_model(llama.Gemma3_4B_Config, num_hidden_layers=30)
    names = shapes_of(lambda: model_class({}, torch.bfloat16, "meta", comfy.ops.manual_cast))
    with operator_calls() as calls:
        generate(accelerate(load(model_class, load_file(write_file(tmp_path, names, "int8")))))
    assert calls["int8::_attention"] >= 15 * 30


@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_t5s_bias_and_padding_are_exact(tmp_path, kind):
    """With every layer left float, and too few tokens for INT8 attention."""
    clip = small(tmp_path, kind, "float")
    assert relative_error(encode(accelerate(clip, exclude="encoder"), 40), encode(clip, 40)) < 1e-5


def test_layers_that_the_file_or_the_user_keeps_float(tmp_path):
    def float_products(clip, **options):
        fast = accelerate(clip, **options)
        encode(fast)
        with operator_calls() as calls:
            encode(fast)
        assert relative_error(generate(fast), generate(clip)) < 0.08
        return calls["aten::linear"]

    assert float_products(small(tmp_path, "qwen3", "float8", full_precision=["o_proj"])) == 4
    assert float_products(small(tmp_path, "qwen3", keep_float=["layers.1"])) == 7
    assert float_products(small(tmp_path, "qwen3"), exclude="layers.0.mlp, layers.2") == 10
    with pytest.raises(ValueError, match="'lyers' matches no tensor"):
        accelerate(small(tmp_path, "qwen3"), exclude="lyers")


@pytest.mark.parametrize("form", FORMS[:4])
def test_loras_before_and_after(tmp_path, form):
    clip = small(tmp_path, "qwen3", form)
    lora = random_lora(shapes("qwen3"), "text_encoders.own.transformer.")

    def with_lora(clip, strength=1.0):
        return comfy.sd.load_lora_for_models(None, clip, lora, 0, strength)[1]

    for run in encode, generate:
        fast = accelerate(clip)
        plain, stock = run(fast), run(with_lora(clip))
        assert relative_error(plain, stock) > 0.3
        assert relative_error(run(accelerate(with_lora(clip))), stock) < 0.06
        assert relative_error(run(with_lora(fast)), stock) < 0.06
        assert relative_error(run(with_lora(fast, -1.0)), run(with_lora(clip, -1.0))) < 0.06
        assert_same(run(fast), plain)


def test_a_model_on_a_gpu_is_passed_through(tmp_path):
    clip = small(tmp_path, "t5")
    clip.patcher.load_device = torch.device("cuda")
    assert accelerate(clip) is clip


def halved(method):
    return lambda *args, **kwargs: method(*args, **kwargs) / 2


@pytest.mark.usefixtures("patches_may_fail")
@pytest.mark.parametrize(
    ("owner", "method", "change"),
    [
        (comfy.ops.manual_cast.Linear, "forward", lambda f: lambda m, x: f(m, x.tanh())),
        (llama.MLP, "forward", halved),
        (llama.RMSNorm, "forward", halved),
        (llama.BaseQwen3, "logits", halved),
        (llama, "apply_rope", lambda _: lambda q, k, freqs_cis: (q, -k)),
        (
            llama.Llama2_,
            "init_kv_cache",
            lambda f: lambda *args: [list(layer) for layer in f(*args)],
        ),
    ],
)
def test_a_later_comfyui_keeps_its_own_results(tmp_path, monkeypatch, owner, method, change):
    monkeypatch.setattr(owner, method, change(getattr(owner, method)))
    clip = small(tmp_path, "qwen3", "float")
    for run in encode, generate:
        assert relative_error(run(accelerate(clip)), run(clip)) < 0.06


@pytest.mark.usefixtures("patches_may_fail")
def test_an_unknown_object_is_passed_through(tmp_path, monkeypatch):
    strange = SimpleNamespace(patcher=SimpleNamespace(load_device=torch.device("cpu")))
    assert accelerate(strange) is strange
    clip = small(tmp_path, "t5")
    accelerate(clip)
    monkeypatch.delattr(pack_module("patches.install"), "install")
    assert accelerate(clip) is clip


def test_another_nodes_patch_is_kept(tmp_path):
    clip = small(tmp_path, "qwen3")

    def silenced(clip):
        clip, key = clip.clone(), "own.transformer.model.layers.1.mlp.down_proj.forward"
        clip.patcher.add_object_patch(key, lambda x: x[..., :256] * 0)
        return clip

    for run in encode, generate:
        stock = run(silenced(clip))
        assert relative_error(run(clip), stock) > 0.15
        assert relative_error(run(accelerate(silenced(clip))), stock) < 0.06
        assert relative_error(run(silenced(accelerate(clip))), stock) < 0.06


TEXT = (
    "A weathered lighthouse stands on a basalt cliff at dusk, while gulls wheel over the breaking waves "
    "and a fishing boat turns for home. Warm light spills from the keeper's cottage onto wet stones, "
    "and the last orange of the sunset catches the underside of heavy storm clouds far out at sea. "
    "Shot on medium format film with a wide lens, fine grain, and deep focus from foreground to horizon."
)


FLAN_T5 = t5_model(d_model=768, d_ff=2048, num_layers=12, num_heads=12)


def pretrained(name):
    folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    return load_file(f"{folder}/model.safetensors"), AutoTokenizer.from_pretrained(folder)(
        TEXT
    ).input_ids


def test_real_t5():
    state, ids = pretrained("google/flan-t5-base")
    clip = load(FLAN_T5, state)
    stock = clip.encode_from_tokens(as_tokens(ids))
    assert relative_error(accelerate(clip).encode_from_tokens(as_tokens(ids)), stock) < 0.03


def test_real_llama():
    state, ids = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
    }
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "rope_theta": 1e5}
    clip = load(language_model(llama.Llama2Config, **sizes), state)
    stock, fast = (
        logits_of(c, ids[:50], ids[50:]).log_softmax(1) for c in (clip, accelerate(clip))
    )
    assert (stock.exp() * (stock - fast)).sum(1).mean() < 0.03  # the Kullback-Leibler divergence


def test_a_real_encoder_whose_int8_file_has_no_rotation(tmp_path):
    """ComfyUI keeps its activations in float, where outliers do no harm."""
    state, ids = pretrained("google/flan-t5-base")
    save_file(
        {n: t for n, t in state.items() if not n.startswith("decoder")},
        source := tmp_path / "t5.safetensors",
    )
    convert(
        open_checkpoint(source),
        path := tmp_path / "int8.safetensors",
        Recipe(convrot_groupsize=0),
        guard=False,
    )
    clip = load(FLAN_T5, load_file(path))
    stock = clip.encode_from_tokens(as_tokens(ids))
    assert relative_error(accelerate(clip).encode_from_tokens(as_tokens(ids)), stock) < 0.03
