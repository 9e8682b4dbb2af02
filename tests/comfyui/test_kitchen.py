"""Against the real comfy-kitchen. `scripts/test` also runs this file on ComfyUI 0.33's release of it."""

import inspect

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.registry import registry
from comfy_kitchen.tensor import QuantizedTensor
from helpers import FLOATS, relative_error
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from comfy_int8 import register_kitchen_backend
from comfy_int8.kitchen import backend, floats

kitchen = torch.ops.comfy_kitchen
KEYWORDS = set(inspect.signature(comfy_kitchen.int8_linear).parameters)
CODES, SCALE = torch.ops.int8.quantize(torch.randn(48, 256), 64)
X = torch.randn(2, 5, 256)


@pytest.fixture(autouse=True)
def _registered():
    assert register_kitchen_backend()
    yield
    register_kitchen_backend(False)


def served(call):
    """The result, and whether one of our operators made it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, any(event.name.startswith("int8::") for event in profile.events())


def linear(x=X, scale=SCALE, **more):
    options = {"out_dtype": torch.float32, "convrot": True, "convrot_groupsize": 64} | more
    if options.keys() - KEYWORDS:
        pytest.skip(f"this comfy-kitchen has no {options.keys() - KEYWORDS}")
    return comfy_kitchen.int8_linear(x, CODES, scale, **options)


def through_a_quantized_tensor():
    w = torch.linspace(-1, 1, 48 * 256).view(48, 256).mul(40).sin()
    layout = {"is_weight": True, "per_channel": True, "convrot": True, "convrot_groupsize": 64}
    return F.linear(X, QuantizedTensor.from_float(w, "TensorWiseINT8Layout", **layout))


CALLS = {
    "plain": lambda: linear(bias=X[0, 0, :48]),
    "no rotation": lambda: linear(convrot=False, input_act="none"),
    "scalar scale": lambda: linear(scale=SCALE[0, 0]),
    "default dtype": lambda: linear(out_dtype=None),
    "gelu": lambda: linear(input_act="gelu_tanh"),
    "swiglu": lambda: linear(torch.cat((X, X.flip(0)), -1), input_act="swiglu"),
    "norm": lambda: linear(input_act="rms_norm", input_act_weight=X[0, 0], input_act_eps=0.1),
    "residual": lambda: linear(residual=X[..., :48], residual_scale=X[0, 0, :48]),
    "quantized tensor": through_a_quantized_tensor,
    "dequantize": lambda: kitchen.dequantize_int8_simple_dtype(CODES, SCALE, 1),
    "dequantize rotated": lambda: kitchen.dequantize_int8_convrot_weight_dtype(CODES, SCALE, 64, 0),
    "embedding": lambda: kitchen.dequantize_int8_embedding(
        CODES, SCALE, torch.tensor([[3, 0, 3]]), 64, 0
    ),
    "quantize rows": lambda: torch.mul(*kitchen.quantize_int8_rowwise(X[0])),
    "quantize tensor": lambda: torch.mul(*kitchen.quantize_int8_tensorwise(X[0])),
    "quantize": lambda: torch.mul(*kitchen.quantize_int8_convrot_weight(X[0], 64)),
}


@pytest.mark.parametrize("name", CALLS)
def test_serves_with_kitchens_own_result_until_turned_off(name):
    actual, ours = served(CALLS[name])
    assert ours
    assert not register_kitchen_backend(False)
    expected, ours = served(CALLS[name])
    assert not ours
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    # Kitchen rotates by a dense product, so a code on a rounding tie may fall the other way.
    assert relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize(
    "change",
    [
        {"input_act": "situ"},
        {"a_later_keyword": 1},
        {"a_later_tensor": torch.zeros(2)},
        {"x": X.double()},
        {"x": X.to("meta")},
        {"weight": CODES.expand(2, -1, -1)},
        {"bias": torch.zeros(1, 48)},
        {"residual": torch.zeros(48), "residual_scale": torch.ones(48)},
        {"convrot": True, "convrot_groupsize": 128},
    ],
)
def test_declines_what_it_cannot_serve(change):
    def accepts(**more):
        call = {"x": X, "weight": CODES, "weight_scale": SCALE, "unset": None, **more}
        return registry.validate_backend_for_call("comfy_int8", "int8_linear", call).success

    assert accepts()
    assert not accepts(**change)


W4A8_KEYWORDS = set(inspect.signature(comfy_kitchen.quantize_w4a8_int8_weight).parameters)
W = torch.randn(48, 256)


def w4a8(w=W, **options):
    if options.keys() - W4A8_KEYWORDS:
        pytest.skip(f"this comfy-kitchen has no {options.keys() - W4A8_KEYWORDS}")
    return QuantizedTensor.from_float(w, "AsymW4A8Int8Layout", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"codebook": False},
        {"group_size": 32, "convrot_groupsize": 64},
        *({"bits": b} for b in (3, 5, 6)),
    ],
)
def test_low_bit_calls_are_served_with_kitchens_own_result(options):
    weight, ours = served(lambda: w4a8(**options))
    assert ours
    again, ours = served(lambda: weight.requantize_from_float(W, stochastic_rounding=5))
    assert ours
    calls = (lambda: F.linear(X, weight, X[0, 0, :48]), weight.dequantize, again.dequantize)
    results = [served(call) for call in calls]
    register_kitchen_backend(False)
    for (actual, ours), call in zip(results, calls, strict=True):
        assert ours
        assert relative_error(actual, call()) < 1e-3
    theirs = w4a8(**options)
    for own, other in (
        (weight, theirs),
        (again, theirs.requantize_from_float(W, stochastic_rounding=5)),
    ):
        assert {n: (t.dtype, t.shape) for n, t in own.state_dict("w").items()} == {
            n: (t.dtype, t.shape) for n, t in other.state_dict("w").items()
        }
        assert relative_error(own.dequantize(), W) <= relative_error(other.dequantize(), W)


@pytest.mark.parametrize(
    "options", [{"symmetric": False}, {"scale_dtype": torch.float32}, {"group_size": 8}]
)
def test_other_low_bit_variants_are_left_to_kitchen(options):
    weight, ours = served(lambda: w4a8(**options))
    assert not ours
    with torch.profiler.profile(record_shapes=True) as profile:
        y = F.linear(X, weight)
    ours = (event for event in profile.events() if event.name.startswith("int8::"))
    assert not any(list(weight._qdata.shape) in event.input_shapes for event in ours)
    assert relative_error(y, X @ W.T) < 0.1


def float_call(name, dtype, heads_first):
    """The arguments of a RoPE or a modulated norm, with q and k as views of one projection."""
    q, k = torch.randn(2, 7, 2, 3, 40).to(dtype).unbind(2)
    if "adaln" in name:
        return q, k[:, :1], k[:1], 0.1
    freqs = torch.randn(1, 7, 1, 20, 2, 2)
    if heads_first:
        q, k, freqs = q.transpose(1, 2), k[:, :, :1].transpose(1, 2), freqs.transpose(1, 2)
        if "half" not in name:
            freqs = torch.cat((freqs, freqs), 2)  # more positions than tokens
    rotated = (q,) if name.endswith("1") else (q, k)
    weights = torch.randn(len(rotated), 40).to(dtype) if name.startswith("rms") else ()
    return *rotated, freqs, *weights


@pytest.mark.parametrize("name", floats.CALLS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("heads_first", [False, True])
def test_rope_and_norms_give_kitchens_own_result(monkeypatch, name, dtype, heads_first):
    arguments = float_call(name, dtype, heads_first)
    monkeypatch.setattr(floats, "LEAST_VALUES", 0)
    results, ours = served(lambda: tree_leaves(getattr(comfy_kitchen, name)(*arguments)))
    assert ours
    register_kitchen_backend(False)
    wide = tree_map_only(torch.Tensor, torch.Tensor.float, arguments)
    expected = tree_leaves(getattr(comfy_kitchen, name)(*wide))
    for result, wanted, given in zip(results, expected, arguments, strict=False):
        torch.testing.assert_close(result, wanted.to(dtype))
        assert result.is_contiguous() == torch.empty_like(given).is_contiguous()
    assert len(results) == len(expected)


@pytest.mark.parametrize(
    "change",
    [
        {"rot_dim": 8},
        {"freqs_cis": torch.zeros(1, 1, 5, 8, 2, 2, dtype=torch.float64)},
        {"freqs_cis": torch.zeros(3, 1, 5, 8, 2, 2)},
        {"freqs_cis": torch.zeros(1, 1, 5, 1, 2, 2)},
        {"k_scale": torch.ones(2, 16)},
        {"k_scale": torch.ones(16, requires_grad=True)},
        {"k": torch.zeros(1, 2, 6, 16)},
        {"q": torch.zeros(1, 2, 5, 16), "k": torch.zeros(1, 2, 5, 16)},  # too small
    ],
)
def test_declines_the_ropes_that_it_cannot_serve(change):
    def accepts(**more):
        q, freqs = torch.zeros(1, 2000, 5, 16), torch.zeros(1, 1, 5, 8, 2, 2)
        call = {"q": q, "k": q, "freqs_cis": freqs, "q_scale": torch.ones(16), **more}
        return registry.validate_backend_for_call("comfy_int8", "rms_rope_split_half", call).success

    assert accepts()
    assert not accepts(**change)


def test_registering_again_keeps_the_other_back_ends_in_order():
    before = list(registry._priority)
    register_kitchen_backend()
    assert registry._priority == before
    assert (before[0], before[-1]) == ("comfy_int8", "eager")


@pytest.mark.parametrize(
    ("wins", "taken"),
    [
        ({}, False),
        ({"decode": {"eager"}}, True),
        ({"decode": {"cuda"}}, False),
        ({"mma": {"eager"}}, False),
    ],
)
def test_cuda_calls_are_taken_only_by_families_that_won_on_a_card(monkeypatch, wins, taken):
    monkeypatch.setattr(backend, "CUDA_WINS", wins)
    monkeypatch.setattr(backend.cuda, "family_for", lambda _, m: "decode" if m <= 16 else "mma")
    monkeypatch.setattr(registry, "is_available", lambda name: name in ("comfy_int8", "eager"))
    with FakeTensorMode():
        call = {
            "x": torch.empty(2, 5, 64, device="cuda"),
            "weight": torch.empty(8, 64, dtype=torch.int8, device="cuda"),
            "weight_scale": torch.empty(8, 1, device="cuda"),
        }
        assert (
            registry.validate_backend_for_call("comfy_int8", "int8_linear", call).success == taken
        )


@pytest.mark.parametrize(
    "form", [{}, {"per_channel": True}, {"per_channel": True, "convrot": True}], ids=str
)
def test_requantising_keeps_a_lora_that_is_smaller_than_a_step(form):
    layout = comfy_kitchen.tensor.TensorWiseINT8Layout
    w = layout.dequantize(*layout.quantize(torch.randn(512, 512), **form))
    lora = torch.randn(512, 1) @ torch.randn(1, 512) * 0.002

    def merged(seed):
        codes, ours = served(lambda: layout.quantize(w + lora, "recalculate", seed, **form))
        assert ours
        assert codes[0].min() >= -127
        return layout.dequantize(*codes)

    kept = ((merged(7) - w) * lora).sum() / lora.square().sum()
    assert 0.95 < kept < 1.05
    assert torch.equal(merged(7), merged(7))
    assert not torch.equal(merged(7), merged(8))
