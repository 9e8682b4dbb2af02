"""The convolution operator in plain PyTorch."""

import torch
from torch import Tensor


def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, dilation: int = 1
) -> Tensor:
    """`F.conv1d` of [channels, time], in true float32: cuDNN would round the inputs to TF32."""
    options = {
        "benchmark": False,
        "deterministic": True,
        "cudnn_enabled": True,
        "allow_tf32": False,
    }
    return torch._convolution(
        x[None], weight, bias, [stride], [0], [dilation], False, [0], 1, **options
    )[0]


def causal_conv(
    x: Tensor,
    history: Tensor,
    weight: Tensor,
    bias: Tensor,
    snake: Tensor | None,
    residual: Tensor | None,
    dilation: int,
    upsample: int,
) -> Tensor:
    """Convolves [channels, time], continuing from `history`. `core/problems.h` gives the shapes."""
    joined = torch.cat((history, x), dim=1)
    if snake is not None:
        joined = joined.addcmul_((joined * snake[0, :, None]).sin_().square_(), snake[1, :, None])
    y = conv1d(joined, weight, bias.repeat_interleave(upsample), dilation=dilation)
    y = y.unflatten(0, (-1, upsample)).transpose(1, 2).flatten(1)
    return y if residual is None else y.add_(residual)
