import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st

ALL = 2**31


def rope_table(capacity, head_dim):
    angles = torch.arange(capacity)[:, None] * torch.rand(head_dim // 2)
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def defined(qkv, kv_heads, rope, norms, look_back, look_ahead):
    """One whole sequence, with complex numbers for the rotation and a dense mask."""
    length, size = len(qkv), rope.shape[1]
    heads = qkv.double().view(length, -1, size).transpose(0, 1)
    q, k, v = heads.tensor_split((-2 * kv_heads, -kv_heads))

    def turn(x, norm):
        x = x if norm is None else F.rms_norm(x, (size,), norm.double(), 1e-5)
        z = torch.complex(*x.chunk(2, -1)) * torch.complex(*rope[:length].double().chunk(2, -1))
        return torch.cat((z.real, z.imag), -1)

    k, v = (t.repeat_interleave(len(q) // kv_heads, 0) for t in (turn(k, norms[1]), v))
    seen = torch.ones(length, length, dtype=torch.bool).triu(-look_back).tril(look_ahead)
    scores = (turn(q, norms[0]) @ k.mT * 0.3).masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)


@given(
    length=st.integers(1, 40),
    head_dim=st.sampled_from([2, 16, 24, 64, 128, 200]),
    kv_heads=st.integers(1, 2),
    sharing=st.integers(1, 3),
    normed=st.booleans(),
    window=st.sampled_from([(ALL, 0), (ALL, ALL), (3, 4), (5, 0), (0, 0)]),
)
def test_follows_the_definition(ops, length, head_dim, kv_heads, sharing, normed, window):
    qkv = torch.randn(2, length, (sharing + 2) * kv_heads * head_dim)
    rope = rope_table(length + 3, head_dim)
    norms = [torch.rand(head_dim).bfloat16() if normed else None for _ in range(2)]
    cache = torch.full((2, 2, kv_heads, length + 3, head_dim), torch.nan)
    y = ops._attention(qkv, cache, torch.tensor([0, 0]), rope, *norms, 1e-5, 0.3, *window)
    expected = torch.stack([defined(one, kv_heads, rope, norms, *window) for one in qkv])
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=2e-5)


def test_steps_in_a_ragged_batch_equal_one_pass_alone(native):
    qkv, rope = torch.randn(2, 30, 8 * 32), rope_table(30, 32)

    def run(rows, cache, starts):
        return native._attention(
            rows, cache, torch.tensor(starts), rope, None, None, 0, 0.2, ALL, 0
        )

    whole = run(qkv, torch.empty(2, 2, 2, 30, 32), [0, 0])
    cache = torch.full((2, 2, 2, 30, 32), torch.nan)
    run(qkv[:1, :3], cache[:1], [0])
    run(qkv[1:, :20], cache[1:], [0])
    for step in range(10):
        positions = [3 + step, 20 + step]
        y = run(qkv[[0, 1], positions][:, None], cache, positions)
        assert_same(y[:, 0], whole[[0, 1], positions])


@pytest.mark.parametrize("start", [-1, 7])
def test_positions_outside_the_cache_are_refused(native, start):
    arguments = (torch.zeros(1, 2, 48), torch.zeros(1, 2, 1, 8, 16), torch.tensor([start]))
    with pytest.raises(RuntimeError, match=f"starts must leave 2 .* got {start}"):
        native._attention(*arguments, rope_table(8, 16), None, None, 0, 1, ALL, 0)
