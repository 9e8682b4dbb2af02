from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import FLOATS, assert_same, random_codes, relative_error, rotated, scrambled
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from comfy_int8.ops.checks import ACTIVATIONS

ROW_COUNTS = (1, 2, 3, 7, 16, 17, 50, 130)  # both forms, whole and partial tiles


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    rotation = draw(st.sampled_from([0, 0, 1, 4, 16, 64, 256, 1024]))
    form = draw(st.sampled_from(["scalar", "vector", "column", 32, 96, 128]))
    unit = max(rotation, 1)
    while isinstance(form, int) and unit % form:
        unit += max(rotation, 1)
    k = unit * draw(st.integers(1, max(2, 400 // unit)))
    n = draw(st.integers(1, 70) | st.sampled_from([64, 127, 192]))
    rows = draw(
        st.sampled_from([(), (0,), (2, 3), *((m,) for m in (*ROW_COUNTS, 5, 10, 24, 33, 131, 200))])
    )
    shapes = {"scalar": (), "vector": (n,), "column": (n, 1)}
    shape = shapes[form] if form in shapes else (n, k // form)
    dtype = draw(st.sampled_from(FLOATS))
    tensors = {
        "x": (torch.randn(*rows, k) * 10 ** draw(st.integers(-6, 2))).to(dtype),
        "weight": random_codes(n, k),
        "weight_scale": (torch.rand(shape) / 100).to(draw(st.sampled_from(FLOATS))),
    }
    for name, size in (("bias", (n,)), ("residual", (*rows, n)), ("residual_scale", (n,))):
        if draw(st.booleans()) and (name != "residual_scale" or "residual" in tensors):
            tensors[name] = torch.randn(size).to(draw(st.sampled_from(FLOATS)))
    layouts = st.sampled_from(["dense", "transposed", "sliced", "stepped", "misaligned"])
    options = {"convrot_groupsize": rotation, "out_dtype": draw(st.sampled_from([None, *FLOATS]))}
    return tensors, {name: draw(layouts) for name in tensors}, options


@given(problem=problems())
def test_native_kernels_match_the_reference_bit_for_bit(kernels, fallback, problem):
    tensors, layouts, options = problem
    x, weight, scale, *_ = tensors.values()
    extras = {name: tensors[name] for name in list(tensors)[3:]}
    actual = kernels.linear(**{n: scrambled(t, layouts[n]) for n, t in tensors.items()}, **options)
    assert_same(actual, fallback.linear(x, weight, scale, **extras, **options))


@pytest.mark.parametrize("rotation", [0, 4, 16, 64, 256, 1024, 4096])
def test_follows_the_definition(ops, rotation):
    x, weight, scale = torch.randn(3, 4096), random_codes(5, 4096), torch.rand(5, 1)
    values = rotated(x, rotation)
    step = values.abs().amax(1, keepdim=True) / 127
    expected = (values / step).round() @ weight.double().T * step * scale.T
    # One code in 4096 that rounds the other way in float32 would move a row by 6e-4.
    assert relative_error(ops.linear(x, weight, scale, None, rotation), expected) < 1e-3


@pytest.mark.parametrize("m", [1, 5, 20, 70])
@pytest.mark.parametrize("fill", [-128, 127])
def test_sums_are_exact_at_the_largest_k(ops, m, fill):
    k = 131072
    x = torch.full((m, k), 127.0)
    x[1::2] *= -1
    y = ops.linear(x, torch.full((3, k), fill, dtype=torch.int8), torch.tensor(1.0))
    assert_same(y, (x[:, :1].double() * fill * k).float().expand(m, 3))


@pytest.mark.parametrize("shape", [(0, 8, 64), (3, 0, 64), (3, 8, 0), (40, 8, 0), (0, 0, 0)])
def test_empty_sizes(ops, shape):
    m, n, k = shape
    bias = torch.randn(n)
    y = ops.linear(torch.ones(m, k), random_codes(n, k), torch.ones(n, 1), bias, 64)
    assert_same(y, bias.expand(m, n))


@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("fault", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize(
    "act", [None, "gelu", "gelu_tanh", "swiglu", "geglu_tanh", "rms_norm", "layer_norm"]
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_fault_stays_in_its_row_and_shows(ops, m, fault, act, dtype):
    x = torch.randn(m, 128 if act in ("swiglu", "geglu_tanh") else 64).to(dtype)
    weight, norm = random_codes(20, 64), torch.ones(64) if act == "rms_norm" else None

    def run():
        return ops.linear(x, weight, torch.tensor(0.01), None, 16, norm, input_act=act)

    expected = run()
    x[1, 7] = fault
    expected[1] = float("nan")
    assert_same(run(), expected)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 1e-6), (torch.float32, 1e-25), (torch.float32, 1e37)]
)
def test_tiny_and_huge_rows_keep_their_accuracy(ops, dtype, size):
    x = (torch.randn(2, 1024) * size).to(dtype)
    weight, scale = random_codes(64, 1024), torch.tensor(1e-5)
    y = ops.linear(x, weight, scale, None, 256, out_dtype=torch.float32)
    assert relative_error(y, rotated(x, 256) @ weight.double().T * scale) < 0.012


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_half_precision_value_converts_both_ways(ops, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    zeros = (torch.zeros(1, 1), torch.zeros(len(values), 1, dtype=torch.int8), torch.tensor(1.0))
    assert_same(ops.linear(*zeros, values)[0], values.float())
    ties = (values.float() + values.roll(1).float()) / 2
    for wide in (ties, ties * (1 + 2**-23), ties * (1 - 2**-23), values.float() * 1.0004):
        assert_same(ops.linear(*zeros, wide, out_dtype=dtype)[0], wide.to(dtype))


@pytest.mark.parametrize("k", [1, 37, 256])
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_prologues(ops, act, k):
    x = torch.randn(9, 2 * k) * torch.logspace(-3, 2.5, 9)[:, None]
    gate, up = x.double().chunk(2, dim=1)
    norm = {"rms_norm": torch.randn(k).bfloat16(), "dynamic_tanh": torch.randn(3, k)}.get(act)
    expected = {
        "gelu": lambda: F.gelu(gate),
        "gelu_tanh": lambda: F.gelu(gate, approximate="tanh"),
        "swiglu": lambda: F.silu(gate) * up,
        "geglu_tanh": lambda: F.gelu(gate, approximate="tanh") * up,
        "layer_norm": lambda: F.layer_norm(gate, (k,), eps=1e-3),
        "dynamic_tanh": lambda: norm[1] * (norm[0] * gate).tanh() + norm[2],
        "rms_norm": lambda: F.rms_norm(gate, (k,), norm.double(), 1e-3),
    }[act]()
    given = x if "glu" in act else x[:, :k]
    # An identity weight shows the prologue's own result.
    actual = ops.multi_linear(
        given, [torch.eye(k)], [], None, 0, norm, input_act=act, norm_eps=1e-3
    )
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)
    weight = (random_codes(7, k), torch.rand(7))
    fused = ops.linear(given, *weight, None, 0, norm, input_act=act, norm_eps=1e-3)
    assert_same(fused, ops.linear(actual, *weight))


@pytest.mark.parametrize("m", [1, 35, 140])
def test_epilogue_is_in_float32_before_one_cast(ops, m):
    x, weight = torch.randn(m, 64).bfloat16(), (random_codes(21, 64), torch.rand(21) / 100)
    bias, residual, gain = torch.randn(21), torch.randn(m, 21), torch.randn(21)
    product = ops.linear(x, *weight, out_dtype=torch.float32)
    y = ops.linear(x, *weight, bias, 0, None, residual, gain)
    assert_same(y, (residual + (product + bias) * gain).bfloat16())


@pytest.mark.parametrize("m", [1, 35, 140])
def test_multi_linear_puts_the_layers_side_by_side(ops, m):
    x = torch.randn(m, 256)
    weights = [random_codes(n, 256) for n in (300, 0, 5, 79)]
    scales = [torch.rand(300, 1), torch.rand(0, 1), torch.tensor(0.5), torch.rand(79)]
    bias = torch.randn(384)
    apart = [ops.linear(x, w, s, None, 64) for w, s in zip(weights, scales, strict=True)]
    assert_same(ops.multi_linear(x, weights, scales, bias, 64), torch.cat(apart, 1) + bias)


@given(m=st.integers(1, 40), n=st.integers(1, 40), k=st.integers(1, 200))
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_weights(ops, dtype, m, n, k):
    x, weight = torch.randn(m, k), torch.randn(n, k).to(dtype)
    error = ops.multi_linear(x, [weight], []) - x.double() @ weight.double().T
    assert (error.abs() <= (k + 4) * 2**-24 * (x.abs() @ weight.float().abs().T)).all()


@pytest.mark.parametrize("kind", ["rows", "groups", "bfloat16"])
def test_a_row_depends_on_neither_other_rows_nor_threads(kernels, kind):
    x, norm = torch.randn(700, 4096), torch.rand(4096)
    weights, scales = {
        "rows": ([random_codes(150, 4096)], [torch.rand(150, 1)]),
        "groups": ([random_codes(150, 4096)], [torch.rand(150, 32)]),
        "bfloat16": ([torch.randn(150, 4096).bfloat16()], []),
    }[kind]

    def run(rows):
        return kernels.multi_linear(rows, weights, scales, None, 64, norm, input_act="rms_norm")

    whole, before = run(x), torch.get_num_threads()
    try:
        for threads in (1, 3, 7):
            torch.set_num_threads(threads)
            for m in ROW_COUNTS:
                assert_same(run(x[-m:]), whole[-m:])
    finally:
        torch.set_num_threads(before)


def test_calls_from_several_threads(native):
    weight = (random_codes(300, 512), torch.rand(300))
    inputs = [torch.randn(m, 512) for m in ROW_COUNTS * 8]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: native.linear(x, *weight), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_same(y, native.linear(x, *weight))


@pytest.mark.parametrize("m", [2, 20])
def test_offsets_past_32_bits(native, m, tmp_path):
    # A sparse file: only the pages that hold rows exist.
    memory = torch.from_file(str(tmp_path / "far"), True, 2**33, dtype=torch.int8)
    weight = memory.as_strided((3, 64), (2**31 + 64, 1)).copy_(random_codes(3, 64))
    x = memory.view(torch.float32).as_strided((m, 64), (2**30 // (m - 1) + 64, 1), 1024)
    x.copy_(torch.randn(m, 64))
    expected = native.linear(x.contiguous(), weight.contiguous(), torch.tensor(1.0))
    assert_same(native.linear(x, weight, torch.tensor(1.0)), expected)


@pytest.mark.parametrize(
    ("case", "layer"),
    [
        ("g256", "backbone_model.layers.0.mlp.down_proj"),
        ("g64", "text_encoder.layers.0.self_attn.q_proj"),
    ],
)
def test_upstream_vectors(ops, shared, case, layer):
    folder = shared / "golden/breeze-tiny"
    vectors = load_file(folder / "vectors.safetensors")
    stored = load_file(folder / "checkpoint/model-int8-convrot.safetensors")
    weight = (stored[f"{layer}.weight"], stored[f"{layer}.weight_scale"])
    y = ops.linear(vectors[f"linear.{case}.x"], *weight, None, int(case[1:]))
    assert relative_error(y, vectors[f"linear.{case}.y"]) < 1e-5
