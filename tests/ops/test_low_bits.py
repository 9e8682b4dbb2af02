"""Weights of 3 to 6 bits. The newest comfy-kitchen's eager code is the format's definition."""

import pytest
import torch
from comfy_kitchen.backends.eager import w4a8_int8 as kitchen
from helpers import FLOATS, assert_same, random_codes, relative_error, scrambled
from hypothesis import given
from hypothesis import strategies as st

from comfy_int8 import QuantizedWeight, TensorWiseINT8Layout
from comfy_int8.quantized import Operands
from comfy_int8.quantized.weight import default_codebook

WIDTHS = (3, 4, 5, 6)
each_width = pytest.mark.parametrize("bits", WIDTHS)


def quantized(w, bits, rotation=64, **options):
    return QuantizedWeight.quantize(w, TensorWiseINT8Layout(rotation, bits=bits), **options)


def as_int8(weight):
    group_scale = weight.group_scale.view(torch.float8_e4m3fn)
    size = weight.layout.scale_groupsize
    return kitchen._dequant_int4_grouped_to_int8(weight.codes, group_scale, weight.codebook, size)


@st.composite
def weights(draw):
    """Any bytes, and not only those that a quantiser writes."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    bits, size = draw(st.sampled_from(WIDTHS)), draw(st.sampled_from([16, 16, 32, 64, 256]))
    k = max(size, 64) * draw(st.integers(1, 9) | st.just(65 if size < 256 else 17))
    n = draw(st.integers(1, 70 if k < 4096 else 5))
    least = draw(st.integers(0, 120))
    scales = torch.randint(
        least, draw(st.integers(least + 1, 127)), (n, k // size), dtype=torch.uint8
    )
    if draw(st.booleans()):
        scales += 128 * torch.randint_like(scales, 2)
    codebook = torch.randn(2**bits) if bits < 5 and draw(st.booleans()) else None
    layout = TensorWiseINT8Layout(draw(st.sampled_from([4, 64])), size, bits=bits)
    return QuantizedWeight(layout, random_codes(n, k * bits // 8), torch.rand(n), scales, codebook)


@given(
    weight=weights(),
    m=st.sampled_from([0, 1, 2, 3, 4, 6, 8, 9, 17, 50, 131]),
    dtype=st.sampled_from(FLOATS),
    style=st.sampled_from(["dense", "transposed", "sliced", "stepped", "misaligned"]),
)
def test_the_result_is_that_of_the_decoded_int8_codes(cpu_ops, weight, m, dtype, style):
    (n, k), rotation = weight.shape, weight.layout.convrot_groupsize
    x, bias = torch.randn(m, k).to(dtype), torch.randn(n)
    codes, scale, *tables = weight.map(lambda t: scrambled(t, style)).tensors().values()
    own = dict(zip(("group_scale", "codebook"), tables, strict=False), bits=weight.layout.bits)
    int8 = as_int8(weight), weight.scale
    assert_same(
        cpu_ops.linear(x, codes, scale, bias, rotation, **own),
        cpu_ops.linear(x, *int8, bias, rotation),
    )
    assert_same(
        cpu_ops.dequantize(codes, scale, rotation, **own), cpu_ops.dequantize(*int8, rotation)
    )


@pytest.mark.parametrize("m", [1, 40])
def test_weights_in_one_call_have_their_own_codebooks_which_may_change(native, m):
    parts, x = [quantized(torch.randn(n, 256), 4) for n in (300, 7, 64)], torch.randn(m, 256)
    for _ in range(2):
        for part in parts:
            part.codebook.mul_(torch.rand(16))
        expected = native.multi_linear(
            x, [*map(as_int8, parts)], [p.scale for p in parts], None, 64
        )
        assert_same(Operands.of(parts).linear(x), expected)


@given(
    bits=st.sampled_from(WIDTHS),
    n=st.integers(0, 40),
    runs=st.integers(1, 4),
    size=st.sampled_from([16, 32, 256]),
    dtype=st.sampled_from(FLOATS),
    has_codebook=st.booleans(),
)
def test_every_quantiser_gives_the_same_bits(
    native, fallback, bits, n, runs, size, dtype, has_codebook
):
    w = (torch.randn(n, 256 * runs) * torch.randn(n, 1).mul(3).exp()).to(dtype)
    w[1::7], w[2::7, :64], w[3::7, 5], w[4::7, 9] = 0, 0, 1000, torch.nan
    call = w, bits, 64, size, default_codebook(bits, w.device) if has_codebook else None
    assert_same(native._quantize_low_bits(*call), fallback._quantize_low_bits(*call))


WEIGHTS = {
    "Gaussian": lambda w: w,
    "uniform": torch.rand_like,
    "heavy tails": lambda w: w**5,
    "outlying columns": lambda w: w * (1 + 40 * (torch.rand(w.shape[1]) < 0.01)),
    "unequal blocks": lambda w: w * torch.logspace(0, -2, w.shape[1]),
    "sparse": lambda w: w * (torch.rand_like(w) < 0.005),
    "low rank": lambda w: w[:, :4] @ w[:4],
}


@each_width
@pytest.mark.parametrize("rotation", [64, 256])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_error_is_no_larger_than_comfy_kitchens(bits, rotation, kind):
    w = WEIGHTS[kind](torch.randn(64, 1024))
    *theirs, _, codebook = kitchen.quantize_w4a8_int8_weight(w, 16, rotation, bits=bits)
    restored = kitchen.dequantize_w4a8_int8_weight(*theirs, codebook, None, 16, rotation, w.dtype)
    assert relative_error(quantized(w, bits, rotation).dequantize(), w) <= relative_error(
        restored, w
    )


@each_width
def test_a_change_of_less_than_a_step_survives_dithering(bits):
    before = quantized(torch.randn(512, 1024), bits).dequantize()
    change = torch.randn_like(before) * 0.2 / 2**bits
    after = quantized(before + change, bits, dither=True).dequantize()
    assert ((after - before) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15)


@each_width
def test_it_compiles_and_has_the_derivatives_of_the_dequantised_layer(bits):
    weight, x = quantized(torch.randn(24, 128), bits), torch.randn(3, 128, requires_grad=True)
    expected = weight.dequantize().sum(0).expand(3, -1)
    compiled = torch.compile(weight.linear, backend="aot_eager", fullgraph=True)
    for layer in (weight.linear, Operands.of([weight]).linear, compiled):
        y = layer(x)
        assert_same(y, weight.linear(x.detach()))
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)
    torch.testing.assert_close(torch.func.jacfwd(weight.linear)(x[0]), weight.dequantize())
