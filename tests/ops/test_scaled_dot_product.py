"""`torch.ops.int8.attention`, against the formula in float64."""

import importlib
import shutil

import pytest
import torch
from helpers import FLOATS, assert_same, relative_error
from hypothesis import given
from hypothesis import strategies as st

import comfy_int8

INT8_ERROR = 0.03  # random values, which average to nearly nothing, are the worst case
FLOAT_ERROR = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}


def formula(q, k, v, mask=None, is_causal=False, scale=None):
    q, k, v = q.double(), k.double(), v.double()
    if q.dim() > 2:
        k, v = (part.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for part in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    return scores.softmax(-1).nan_to_num(0) @ v


def parts(queries=150, keys=230, size=64, heads=2):
    return [torch.randn(1, heads, tokens, size) for tokens in (queries, keys, keys)]


def stored_anyhow(shape, dtype, layout):
    """Dense; with heads inside tokens, as projections give them; or with rows that are not dense."""
    if layout == 0 or len(shape) < 3:
        return torch.randn(shape).to(dtype)
    swap = (-3, -2) if layout == 1 else (-2, -1)
    return torch.randn(shape).to(dtype).transpose(*swap).contiguous().transpose(*swap)


@given(
    batch=st.sampled_from([None, (), (2,), (2, 3)]),
    heads=st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]),
    queries=st.integers(1, 8) | st.integers(9, 140),
    keys=st.integers(1, 70) | st.integers(71, 300),
    sizes=st.tuples(*[st.sampled_from([1, 8, 40, 64, 72, 80, 128, 160])] * 2),
    dtype=st.sampled_from(FLOATS),
    mask_dtype=st.sampled_from([None, torch.bool, *FLOATS]),
    is_causal=st.booleans(),
    random=st.randoms(use_true_random=True),
)
def test_any_shape(ops, batch, heads, queries, keys, sizes, dtype, mask_dtype, is_causal, random):
    torch.manual_seed(random.getrandbits(32))
    lead, kv_lead = ((), ()) if batch is None else ((*batch, heads[0]), (*batch, heads[1]))
    if batch and random.random() < 0.3:  # one set of keys for the whole batch
        kv_lead = (1, *kv_lead[1:])
    shapes = (*lead, queries, sizes[0]), (*kv_lead, keys, sizes[0]), (*kv_lead, keys, sizes[1])
    q, k, v = (stored_anyhow(shape, dtype, random.randrange(3)) for shape in shapes)
    mask = None
    if mask_dtype:
        shape = [size if random.random() < 0.7 else 1 for size in (*lead, queries, keys)]
        mask = stored_anyhow(
            shape[random.randrange(len(shape)) :], torch.float32, random.randrange(3)
        )
        mask = (
            mask > -1
            if mask_dtype == torch.bool
            else mask.where(mask > -1, -torch.inf).to(mask_dtype)
        )
    scale = random.choice([None, 0.7 * sizes[0] ** -0.5])
    y, expected = (
        ops.attention(q, k, v, mask, is_causal, scale),
        formula(q, k, v, mask, is_causal, scale),
    )
    assert (y.dtype, y.shape) == (dtype, expected.shape)
    is_float = queries < 48 or keys <= 64
    # Against the size of a typical result too, since a few results may all be near zero.
    allowed = FLOAT_ERROR[dtype] if is_float else INT8_ERROR
    assert (y - expected).norm() <= allowed * max(expected.norm(), (y.numel() / keys) ** 0.5)


def test_long_inputs_are_multiplied_in_int8(native):
    q, k, v = parts(700, 1500, 128)
    error = relative_error(native.attention(q, k, v), formula(q, k, v))
    assert error < 1e-5 if comfy_int8.ops.cpu_backend() == "portable" else 1e-3 < error < 0.022


def test_offsets_and_outlying_channels_cost_no_accuracy(ops):
    q, k, v = parts()
    k, v = k + 40 * torch.randn(64), v + 40 * torch.randn(64)
    v[..., 5] *= 50
    expected = formula(q, k, v)
    mean = v.mean(2, keepdim=True)
    assert relative_error(ops.attention(q, k, v) - mean, expected - mean) < INT8_ERROR


def test_a_head_with_large_scores_is_left_in_float(ops):
    q, k, v = parts()
    q[:, 1] *= 30
    y, expected = ops.attention(q, k, v), formula(q, k, v)
    assert relative_error(y[:, 1], expected[:, 1]) < 1e-4


@pytest.mark.parametrize("queries", [2, 20, 150])
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_padding_has_no_say(ops, queries, hidden):
    q, k, v = parts(queries)
    seen = torch.arange(230) < 90
    mask = seen if hidden is False else torch.zeros(230).where(seen, hidden)
    expected = formula(q, k[:, :, :90], v[:, :, :90])
    k[:, :, 90:] *= 1e4
    v[:, :, 90:] *= 1e30
    assert relative_error(ops.attention(q, k, v, mask), expected) < INT8_ERROR


@pytest.mark.parametrize("queries", [2, 20, 150])
def test_a_query_that_sees_nothing_is_as_in_pytorch(ops, queries):
    """Zeros under minus infinity. Under a finite mask the scores round away, which leaves the mean."""
    q, k, v = parts(queries)
    v += 1
    mask = torch.zeros(queries, 230)
    mask[0], mask[1] = -torch.inf, torch.finfo(torch.float32).min
    y = ops.attention(q, k, v, mask)
    assert not y[:, :, 0].any()
    assert relative_error(y[:, :, 1], v.mean(2)) < 0.01
    assert not ops.attention(q, k, v, torch.tensor(False)).any()


@pytest.mark.parametrize("queries", [2, 20, 150])
@pytest.mark.parametrize("part", range(3))
def test_nan_is_never_hidden_and_stays_in_its_head(ops, queries, part):
    qkv = parts(queries)
    qkv[part][0, 0, 1, 3] = torch.nan
    y = ops.attention(*qkv)
    assert y[0, 0, 1, 3].isnan()
    assert y[0, 1].isfinite().all()
    assert y[0, 0, 0, 3].isnan() == (part > 0)


def test_empty_inputs(ops):
    for queries, keys, heads in (0, 5, 2), (5, 5, 0), (3, 0, 2), (40, 0, 2):
        q, k, v = parts(queries, keys, 16, heads)
        assert_same(ops.attention(q, k, v), torch.zeros_like(q))


def test_neither_threads_nor_other_heads_change_a_result(native):
    q, k, v = parts(heads=5)
    together, threads = native.attention(q, k, v), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        assert_same(native.attention(q[:, 3:4], k[:, 3:4], v[:, 3:4]), together[:, 3:4])
    finally:
        torch.set_num_threads(threads)


def test_gradients_are_those_of_float_attention():
    inputs = [part.requires_grad_() for part in (*parts(), torch.randn(150, 230))]
    y, grad = torch.ops.int8.attention(*inputs, True), torch.randn(1, 2, 150, 64)
    with torch.no_grad():
        assert_same(y, torch.ops.int8.attention(*inputs, True))
    expected = torch.autograd.grad(formula(*inputs, True), inputs, grad.double())
    torch.testing.assert_close(torch.autograd.grad(y, inputs, grad), expected, atol=1e-5, rtol=1e-4)


def test_compiled_with_any_length():
    def layer(x):
        q, k, v = x.unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return torch.ops.int8.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) * 2

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in 100, 7:
        x = torch.randn(2, tokens, 192)
        assert_same(compiled(x), layer(x))


@pytest.mark.parametrize("model", ["t5", "dinov2", "whisper"])
def test_it_adds_little_to_the_error_of_real_int8_models(model):
    if model == "whisper" and not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    benchmark = importlib.import_module("attention")
    alone, together, int8_share = benchmark.errors(getattr(benchmark, model))
    assert together < 1.5 * alone
    assert int8_share > 0.5 or comfy_int8.ops.cpu_backend() == "portable"
