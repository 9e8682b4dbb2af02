import json

import pytest
import torch
from helpers import FLOATS, assert_same, random_codes, relative_error, rotated
from hypothesis import given
from hypothesis import strategies as st

FORMS = [{}, {"per_tensor": True}, {"scale_groupsize": 32}, {"scale_groupsize": 128}]


@given(
    n=st.integers(0, 300),
    runs=st.integers(1, 5),
    rotation=st.sampled_from([0, 4, 16, 64, 256, 1024]),
    form=st.sampled_from(FORMS),
    dtype=st.sampled_from(FLOATS),
)
def test_native_kernels_match_the_reference_bit_for_bit(
    kernels, fallback, n, runs, rotation, form, dtype
):
    k = runs * max(rotation, form.get("scale_groupsize", 0), 7 if rotation == 0 else 0)
    w = torch.randn(k, n).to(dtype).T
    codes, scales = kernels.quantize(w, rotation, **form)
    assert_same((codes, scales), fallback.quantize(w, rotation, **form))
    assert_same(
        kernels.dequantize(codes, scales, rotation, out_dtype=dtype),
        fallback.dequantize(codes, scales, rotation, out_dtype=dtype),
    )


@pytest.mark.parametrize(
    ("form", "shape"), list(zip(FORMS, [(6, 1), (), (6, 8), (6, 2)], strict=True))
)
def test_each_value_is_within_half_a_step(ops, form, shape):
    w = torch.randn(6, 256)
    codes, scales = ops.quantize(w, 64, **form)
    assert (codes.dtype, scales.dtype, scales.shape) == (torch.int8, torch.float32, shape)
    assert codes.int().abs().max() == 127
    steps = scales.repeat_interleave(256 // shape[1], 1) if shape else scales
    assert ((rotated(w, 64) / steps - codes).abs() <= 0.5001).all()
    expected = rotated(codes * steps, 64)
    assert relative_error(ops.dequantize(codes, scales, 64), expected) < 1e-6


def test_ties_round_to_even(ops):
    codes, _ = ops.quantize(torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5]]))
    assert codes.tolist() == [[127, 0, 2, 2, 0, -2, -126]]


def test_zero_and_faulty_rows(ops):
    w = torch.tensor([[0.0, 0], [1, float("nan")], [float("inf"), 1], [127, 1]])
    codes, scales = ops.quantize(w)
    assert codes.tolist() == [[0, 0], [0, 0], [0, 0], [127, 1]]
    assert_same(scales[:, 0], torch.tensor([1e-30, float("nan"), float("nan"), 1]))
    assert ops.quantize(w, per_tensor=True)[1].isnan()


def test_a_vector_of_scales_is_per_row_even_on_a_square_weight(ops):
    codes, scales = random_codes(64, 64), torch.rand(64)
    assert_same(ops.dequantize(codes, scales), codes * scales[:, None])


def test_published_vectors(ops, shared):
    for case in json.loads((shared / "data/symmetric_int8_vectors.json").read_text()):
        for codes, scales, per_tensor in (("q", "scale", True), ("qc", "scales", False)):
            found = ops.quantize(torch.tensor(case["x"]), per_tensor=per_tensor)
            assert found[0].tolist() == case[codes]
            expected = torch.tensor(case[scales]).reshape(found[1].shape)
            torch.testing.assert_close(found[1], expected, rtol=1e-6, atol=0)
