"""Generating with transformers' own Llama-like models, whose steps we fuse."""

import copy
import pickle

import pytest
import torch
import transformers
from helpers import assert_same, relative_error

from comfy_int8 import quantize_model

KINDS = {
    "Llama": {"attention_bias": True, "mlp_bias": True},
    "Mistral": {"sliding_window": 4},
    "Qwen2": {},
    "Qwen3": {"head_dim": 64},
}
IDS = torch.tensor([[0, 0, 5, 9, 2, 7, 1, 8, 3, 4], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]])
STEPS = 6


def make(kind="Llama", **options):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=10,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        **KINDS[kind],
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in model.named_parameters():  # large enough for positions and masks to matter
        tensor.data = torch.randn_like(tensor) / 8 + ("norm" in name)
    return quantize_model(model, **options)


def steps(model):
    """The logits of a padded batch, a token at a time, and how many layers' steps were fused."""
    cache, logits = transformers.DynamicCache(config=model.config), []
    with torch.no_grad(), torch.profiler.profile() as profile:
        for end in range(4, 5 + STEPS):
            new, seen = IDS[:, end - 1 if logits else 0 : end], IDS[:, :end] > 0
            logits.append(model(new, seen, None, cache).logits[:, -1])
    return torch.stack(logits), sum(event.name == "int8::attention" for event in profile.events())


def unfused(model):
    other = copy.deepcopy(model)
    for layer in other.model.layers:
        layer.__class__ = layer.stock_class
    return other


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_fused_steps_compute_what_transformers_does(kind, bits):
    model = make(kind, bits=bits)
    steps(model)
    (actual, fused), (expected, none) = steps(model), steps(unfused(model))
    assert (fused, none) == (2 * STEPS, 0)
    assert relative_error(actual, expected) < 0.01
    assert_same(steps(pickle.loads(pickle.dumps(model)))[0], actual)


def double_output(module):
    module.register_forward_hook(lambda _, __, y: 2 * y)


CHANGES = {
    "hook": lambda layer: double_output(layer.mlp.up_proj),
    "norm's hook": lambda layer: double_output(layer.input_layernorm),
    "wrapper": lambda layer: setattr(layer.mlp, "up_proj", torch.nn.Sequential(layer.mlp.up_proj)),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "training": lambda layer: layer.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_someone_has_changed_runs_as_they_made_it(change):
    model = make()
    steps(model)
    for layer in model.model.layers:
        CHANGES[change](layer)
    assert_same(steps(model)[0], steps(unfused(model))[0])


def test_layers_of_unlike_widths_and_gradients_are_left_to_transformers():
    assert steps(make(bits={"k_proj": 4}))[1] == 0
    model = make()
    model(IDS[:, :1], use_cache=True).logits.sum().backward()
    assert model.model.layers[0].input_layernorm.weight.grad.any()


def test_it_still_compiles_and_gives_hidden_states():
    model = make()
    with torch.no_grad():
        expected = model(IDS, output_hidden_states=True)
        assert len(expected.hidden_states) == 3
        compiled = torch.compile(make().eval(), backend="eager", fullgraph=True)
        compiled._orig_mod.load_state_dict(model.state_dict())
        assert_same(compiled(IDS).logits, expected.logits)
