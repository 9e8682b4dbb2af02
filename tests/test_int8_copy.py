"""The INT8 copy that the accelerate nodes keep of a float weight."""

import weakref

import pytest
import torch
from helpers import assert_same, relative_error
from hypothesis import given
from hypothesis import strategies as st

from comfy_int8 import TensorWiseINT8Layout
from comfy_int8.nn.int8_copy import Int8Copy

LAYOUT = TensorWiseINT8Layout(64)


@given(
    n=st.integers(7, 3000),
    k=st.sampled_from([64, 192, 1024]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e4m3fn]),
    part=st.integers(0, 6),
    is_transposed=st.booleans(),
)
@torch.inference_mode()
def test_a_lora_on_a_seventh_of_the_rows_is_noticed_in_place(n, k, dtype, part, is_transposed):
    w, copy = (
        (torch.randn(k, n).T if is_transposed else torch.randn(n, k)).to(dtype),
        Int8Copy(LAYOUT),
    )
    first = copy.of(w, lambda: w)
    assert copy.of(torch.nn.Parameter(w, requires_grad=False), lambda: w) is first
    rows = slice(part * n // 7, (part + 1) * n // 7)
    w.data[rows] = (w[rows].float() + 1).to(dtype)
    again = copy.of(w, lambda: w)
    assert_same((again.codes, again.scale), torch.ops.int8.quantize(w.float(), 64))


def test_another_tensor_or_other_changes_make_another_copy_and_none_is_kept_alive():
    w, copy = torch.randn(2000, 64), Int8Copy(LAYOUT)
    first, storage = copy.of(w, w.detach), weakref.ref(w.untyped_storage())
    w = w.clone()
    assert storage() is None
    w[1, 1] = 99  # which the sample does not see
    second = copy.of(w, w.detach)
    assert not torch.equal(first.codes, second.codes)
    assert_same(copy.of(w, w.neg, ["negated"]).codes, -second.codes)


def test_a_change_to_int8_codes_that_is_less_than_a_step_survives():
    codes, scale = torch.ops.int8.quantize(torch.randn(512, 512), 64)
    w, change = torch.ops.int8.dequantize(codes, scale, 64), torch.randn(512, 512) * 0.002
    found = Int8Copy(LAYOUT).of(codes, lambda: w + change, ["LoRA"]).dequantize()
    assert relative_error(found, w) < 0.01
    assert ((found - w) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.05)
