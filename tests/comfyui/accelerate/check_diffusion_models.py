"""Int8AccelerateModel, on small image, 3D and audio models, through ComfyUI's loader and sampler."""

import comfy.hooks
import comfy.ops
import comfy.sd
import pytest
import random_comfyui
import torch
from comfy.ldm.audio import dit, embedders
from comfy.ldm.lumina import model as lumina
from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher
from comfyui_jobs import run_node
from harness import FORMS, accelerate, operator_calls, pack_module, random_lora, write_file
from helpers import assert_same, relative_error


def stable_audio():
    parts = {
        "model.model.": lambda: dit.AudioDiffusionTransformer(
            depth=1, operations=comfy.ops.manual_cast
        )
    }
    for name in "start", "total":
        parts[f"conditioner.conditioners.seconds_{name}."] = lambda: embedders.NumberConditioner(
            768
        )
    return {
        prefix + name: shape
        for prefix, make in parts.items()
        for name, shape in random_comfyui.shapes_of(make).items()
    }


# The tensors, and the shapes of a latent and of its conditioning.
KINDS = {
    "flux": (random_comfyui.flux(False, 1, 1, 256, 64), (1, 16, 20, 20), (1, 9, 64)),
    "klein": (random_comfyui.flux(True, 1, 1, 256, 64), (2, 128, 10, 10), (1, 9, 64)),
    "hunyuan3d": (random_comfyui.hunyuan_3d(1, 1, 256), (1, 64, 100), (1, 30, 1536)),
    "stable audio": (stable_audio(), (1, 64, 100), (1, 9, 768)),
}


def load(folder, kind, form="int8"):
    path = str(write_file(folder, KINDS[kind][0], form))
    if kind == "stable audio":
        return comfy.sd.load_checkpoint_guess_config(path, output_vae=False, output_clip=False)[0]
    return comfy.sd.load_diffusion_model(path)


def sample(model, kind="flux", steps=2, **extras):
    """What the model did to the noise."""
    torch.manual_seed(1)
    _, latent, text = KINDS[kind]
    positive, negative = (
        [[torch.randn(text), {"pooled_output": torch.randn(1, 768), **more}]]
        for more in (extras, {})
    )
    options = {
        "seed": 0,
        "steps": steps,
        "cfg": 1.5,
        "sampler_name": "euler",
        "scheduler": "simple",
    }
    start = {"samples": torch.zeros(latent)}
    return run_node(
        "KSampler", model=model, positive=positive, negative=negative, latent_image=start, **options
    )["samples"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_sampling(tmp_path, kind, form):
    model = load(tmp_path, kind, form)
    stock, fast = sample(model, kind), accelerate(model)
    sample(fast, kind)
    with operator_calls() as calls:
        result = sample(fast, kind)
    assert relative_error(result, stock) < 0.02
    assert min(calls["int8::linear"], calls["int8::_modulate"] + (kind == "stable audio")) > 0
    assert calls["int8::quantize"] == calls["aten::baddbmm"] == 0
    # The audio model asks for attention in full precision.
    assert (calls["int8::attention"] == 0) == (kind == "stable audio")
    assert_same(sample(model, kind), stock)


def test_z_images_mlp_is_fused():
    mlp = lumina.FeedForward(64, 256, 64, None, {"operations": comfy.ops.manual_cast})
    blocks = torch.nn.Sequential(torch.nn.Sequential(mlp))
    blocks.load_state_dict({n: torch.randn_like(w) / 8 for n, w in blocks.state_dict().items()})
    x, cpu = torch.randn(2, 9, 64), torch.device("cpu")
    stock, fast = blocks(x), accelerate(ModelPatcher(blocks, cpu, cpu))
    with operator_calls() as calls:
        assert relative_error(fast.patch_model(cpu)(x), stock) < 0.03
    assert calls["int8::multi_linear"] > 0


def test_attention_can_be_left_alone(tmp_path):
    model = load(tmp_path, "flux")
    theirs = model.clone()
    theirs.set_model_optimized_attention(attention.attention_pytorch)
    for patched in accelerate(accelerate(model), attention=False), accelerate(theirs):
        with operator_calls() as calls:
            sample(patched)
        assert calls["int8::attention"] == 0 < calls["int8::linear"]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 70, 64), (2, 90, 64)], {}),
        (
            [(2, 70, 64), (2, 90, 32)],
            {"enable_gqa": True, "scale": 0.1, "skip_output_reshape": True},
        ),
        ([(2, 4, 70, 16), (2, 4, 90, 16)], {"skip_reshape": True, "mask": torch.randn(70, 90)}),
        (
            [(2, 70, 64), (2, 90, 64)],
            {"mask": torch.randn(2, 1, 90), "low_precision_attention": False},
        ),
        ([(4, 70, 64), (4, 90, 64)], {"mask": torch.randn(4, 70, 90)}),
        ([(2, 70, 64), (2, 90, 64)], {"mask": torch.rand(2, 90) > 0.5}),
        ([(2, 70, 64), (2, 90, 64)], {"a_later_keyword": 1}),
    ],
)
def test_each_way_to_call_attention(tmp_path, shapes, options):
    accelerate(load(tmp_path, "flux"))
    override = {"optimized_attention_override": pack_module("patches.attention").attention}
    q, k, v = (torch.randn(shapes[i]) for i in (0, 1, 1))
    stock = attention.attention_basic(q, k, v, 4, **options)
    result = attention.attention_basic(q, k, v, 4, **options, transformer_options=override)
    assert result.shape == stock.shape
    is_declined = "a_later_keyword" in options or options.get("mask", q).dtype == torch.bool
    assert (
        (0 if is_declined else 1e-9)
        <= relative_error(result, stock)
        <= (0 if is_declined else 0.03)
    )


LORA = random_lora(KINDS["flux"][0], "diffusion_model.", 1 / 4)


def merged(model, strength=1.0):
    return comfy.sd.load_lora_for_models(model, None, LORA, strength, 0)[0]


def bypassed(model, strength=1.0):
    return comfy.sd.load_bypass_lora_for_models(model, None, LORA, strength, 0)[0]


def in_place(model, strength=1.0):
    model = merged(model, strength)
    model.weight_inplace_update = True
    return model


@pytest.mark.parametrize(
    ("form", "with_lora"),
    [*((form, way) for form in FORMS[:4] for way in (merged, bypassed)), ("float", in_place)],
)
def test_loras_before_and_after(tmp_path, form, with_lora):
    model = load(tmp_path, "flux", form)
    fast = accelerate(model)
    plain, stock = sample(fast), sample(with_lora(model))
    assert relative_error(plain, stock) > 0.1
    assert relative_error(sample(accelerate(with_lora(model))), stock) < 0.02
    assert relative_error(sample(with_lora(fast)), stock) < 0.02
    assert relative_error(sample(with_lora(fast, -1.0)), sample(with_lora(model, -1.0))) < 0.02
    assert_same(sample(fast), plain)


def test_a_lora_that_is_hooked_to_one_prompt(tmp_path):
    """ComfyUI then changes the weights in place, twice in every step."""
    model, hooks = load(tmp_path, "flux", "float"), comfy.hooks.create_hook_lora(LORA, 1, 0)
    stock = sample(model, hooks=hooks)
    assert relative_error(sample(model), stock) > 0.1
    assert relative_error(sample(accelerate(model), hooks=hooks), stock) < 0.02


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_change_in_place_to_a_single_value(tmp_path, is_hooked):
    layer = "single_blocks.0.linear2"
    change = torch.zeros(KINDS["flux"][0][f"{layer}.weight"])
    change[1, 2] = 300
    diff, model = {f"diffusion_model.{layer}.diff": change}, load(tmp_path, "flux", "float")

    def changed(model):
        if is_hooked:
            return sample(model, hooks=comfy.hooks.create_hook_lora(diff, 1, 0))
        model = comfy.sd.load_lora_for_models(model, None, diff, 1, 0)[0]
        model.weight_inplace_update = True
        return sample(model)

    fast, stock = accelerate(model), changed(model)
    plain = sample(fast)
    assert relative_error(plain, stock) > 0.1
    assert relative_error(changed(fast), stock) < 0.02
    assert_same(sample(fast), plain)


@pytest.mark.parametrize("form", FORMS[:4])
@pytest.mark.parametrize("strength", [1.0, 0.005])
def test_loras_on_an_offloaded_model(tmp_path, form, strength):
    """The weaker one moves each weight by much less than a step of its code."""
    inputs = (
        torch.randn(4, 16, 20, 20),
        torch.full((4,), 0.5),
        torch.randn(4, 9, 64),
        torch.randn(4, 768),
    )

    def run(model):
        model.patch_model(torch.device("cpu"), lowvram_model_memory=1)
        assert model.model.model_lowvram
        try:
            return model.model.diffusion_model(*inputs)
        finally:
            model.unpatch_model()

    model = load(tmp_path, "flux", form)
    fast, plain, stock = accelerate(model), run(merged(model, 0)), run(merged(model, strength))
    with operator_calls() as calls:
        result = run(merged(fast, strength))
    assert calls["int8::linear"] >= 13
    assert relative_error(result, stock) < 0.03
    effect, found = stock - plain, result - run(fast)
    assert 0.8 < (found * effect).sum() / effect.square().sum() < 1.2


def test_a_clone_with_modules_of_its_own_gets_patches_of_its_own(tmp_path):
    fast = accelerate(load(tmp_path, "flux", "float"))
    reloaded = fast.clone(force_deepcopy=True)
    assert reloaded.model is not fast.model
    assert_same(sample(merged(reloaded)), sample(merged(fast)))
