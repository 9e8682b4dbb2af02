import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st


def by_definition(window, norms, rope):
    def prepare(x, which):
        if norms is not None:
            alpha, gamma, beta = norms[which]
            x = gamma * (alpha * x).tanh() + beta
        if rope is None:
            return x
        half = rope.shape[1] // 2
        pairs = torch.complex(x[..., :half], x[..., half : 2 * half])
        pairs = pairs * torch.complex(*rope[: len(window)].chunk(2, 1))
        return torch.cat((pairs.real, pairs.imag, x[..., 2 * half :]), -1)

    def weights(q, k):
        return (prepare(q, 0) @ prepare(k, 1).mT / q.shape[-1] ** 0.5).softmax(-1)

    q, k, v, *second = window.double().permute(1, 2, 0, 3)
    return ((weights(q, k) - (weights(*second) if second else 0)) @ v).transpose(0, 1).flatten(1)


@given(
    lengths=st.lists(st.sampled_from([1, 2, 7, 16, 17, 34, 64, 65, 150]), min_size=1, max_size=4),
    parts=st.sampled_from([3, 5]),
    heads=st.integers(1, 3),
    size=st.sampled_from([16, 64, 80]),
    normed=st.booleans(),
    turned=st.sampled_from([0, 6, 16]),
)
def test_follows_the_definition(ops, lengths, parts, heads, size, normed, turned):
    qkv = torch.randn(sum(lengths), parts, heads, size)
    norms = torch.randn(2, 3, size) if normed else None
    rope = torch.rand(150, turned) if turned else None
    expected = torch.cat([by_definition(window, norms, rope) for window in qkv.split(lengths)])
    actual = ops._window_attention(qkv, lengths, norms, rope)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-5)


def test_a_fault_stays_in_its_window(ops):
    qkv = torch.randn(60, 3, 2, 64) * 30
    expected = ops._window_attention(qkv, [20, 19, 21], None, None)
    qkv[20] = float("nan")
    expected[20:39] = float("nan")
    actual = ops._window_attention(qkv, [20, 19, 21], None, None)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("lengths", [[4, 4], [11, -1], [10, 0], [2**62] * 4 + [10]])
def test_lengths_must_cover_the_tokens(native, lengths):
    with pytest.raises(RuntimeError, match="lengths must"):
        native._window_attention(torch.zeros(10, 3, 1, 16), lengths, None, None)
