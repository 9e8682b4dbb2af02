import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st


@given(
    inputs=st.integers(1, 20),
    outputs=st.integers(1, 30),
    length=st.integers(1, 200),
    taps=st.sampled_from([1, 2, 3, 7]),
    dilation=st.sampled_from([1, 3, 9]),
    upsample=st.sampled_from([1, 1, 2, 5]),
    fused=st.booleans(),
)
def test_follows_the_definition(ops, inputs, outputs, length, taps, dilation, upsample, fused):
    joined = torch.randn(inputs, (taps - 1) * dilation + length)
    weight, bias = torch.randn(outputs, upsample, inputs, taps) / 10, torch.randn(outputs)
    snake = torch.rand(2, inputs) * 3 if fused else None
    residual = torch.randn(length, outputs).T if fused and upsample == 1 else None
    x, history = joined[:, -length:], joined[:, :-length]
    y = ops._causal_conv(
        x, history, weight.flatten(0, 1), bias, snake, residual, dilation, upsample
    )

    wide = joined.double()
    if fused:
        wide = wide + torch.sin(wide * snake[0, :, None]) ** 2 * snake[1, :, None]
    for phase in range(upsample):
        expected = F.conv1d(wide, weight[:, phase].double(), bias.double(), dilation=dilation)
        expected += 0 if residual is None else residual
        torch.testing.assert_close(y[:, phase::upsample].double(), expected, rtol=0, atol=1e-5)


def test_the_sine_is_accurate_over_many_periods(native):
    x = torch.cat((torch.linspace(-8, 8, 9999), torch.linspace(-1e4, 1e4, 9999)))[None] * 2**-40
    snake = torch.tensor([[2.0**40], [1]])
    y = native._causal_conv(x, x[:, :0], torch.ones(1, 1, 1), torch.zeros(1), snake, None, 1, 1)
    torch.testing.assert_close(y.double(), x + (x.double() * 2**40).sin() ** 2, rtol=0, atol=5e-7)


def test_a_history_of_the_wrong_length_is_refused(native):
    x, weight = torch.zeros(2, 9), torch.zeros(4, 2, 3)
    with pytest.raises(RuntimeError, match=r"history must have shape \[2, 6\], got \[2, 2\]"):
        native._causal_conv(x, x[:, :2], weight, torch.zeros(4), None, None, 3, 1)
