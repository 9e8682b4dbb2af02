"""Norms, activations and RoPE outside a linear layer. tests/comfyui/test_kitchen.py checks the formulas."""

import pytest
import torch
from helpers import FLOATS
from hypothesis import given
from hypothesis import strategies as st


@given(
    leading=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    half=st.integers(1, 70),
    act=st.sampled_from([None, "rms_norm", "layer_norm", "swiglu", "gelu_tanh"]),
    dtype=st.sampled_from(FLOATS),
    pairs_halves=st.booleans(),
    random=st.randoms(use_true_random=True),
)
def test_the_kernels_agree_with_the_definition(
    native, fallback, leading, half, act, dtype, pairs_halves, random
):
    torch.manual_seed(random.getrandbits(32))
    width = 2 * half
    x = torch.randn(*leading, 3 * width).to(dtype)[..., : width * (1 + (act == "swiglu"))]

    def factor():
        shape = [random.choice([1, size]) for size in leading][random.randrange(len(leading) + 1) :]
        return random.choice([None, torch.randn(*shape, width).to(random.choice(FLOATS))])

    weight = torch.randn(width) if act == "rms_norm" else None
    arguments = (x, act, weight, 0.01, factor(), factor(), factor(), pairs_halves)
    torch.testing.assert_close(native._modulate(*arguments), fallback._modulate(*arguments))


@pytest.mark.parametrize(
    ("x", "options", "name"),
    [
        (torch.zeros(8), {}, "x"),
        (torch.zeros(2, 7), {"partner_gain": torch.zeros(7)}, "x"),
        (torch.zeros(2, 8), {"gain": torch.zeros(3, 8)}, "gain"),
        (torch.zeros(2, 8), {"shift": torch.zeros(2, 1)}, "shift"),
        (torch.zeros(2, 8), {"input_act": "rms_norm"}, "norm_weight"),
    ],
)
def test_shapes_that_would_be_read_past_their_end_are_refused(native, x, options, name):
    with pytest.raises(RuntimeError, match=f"{name} must"):
        native._modulate(x, **options)
