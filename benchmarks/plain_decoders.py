"""Both decoders in straightforward PyTorch, in their weights' dtype: peers, and the tests' oracle."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from random_decoders import RESAMPLER, folded_mapping
from torch import Tensor


def _linear(weights: Mapping[str, Tensor], name: str, x: Tensor) -> Tensor:
    return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def sam3d(weights: Mapping[str, Tensor], coords: Tensor, feats: Tensor) -> Tensor:
    """The raw output. Attention goes window by window, without a mask."""
    h = _linear(weights, "input_layer", feats.to(weights["input_layer.weight"]))
    width = h.shape[1]
    angles = coords[:, 1:, None] * 10000 ** -(torch.arange(width // 6).double() / (width // 6))
    h += F.pad(torch.cat((angles.sin(), angles.cos()), 2).flatten(1), (0, width % 6)).to(h)
    partitions = []
    for shift in (0, 4):
        keys = torch.cat((coords[:, :1], (coords[:, 1:] + shift) // 8), 1)
        _, window, counts = keys.unique(dim=0, return_inverse=True, return_counts=True)
        partitions.append(window.argsort().split(counts.tolist()))
    for i in range(sum(name.endswith("to_qkv.weight") for name in weights)):
        qkv = _linear(weights, f"blocks.{i}.attn.to_qkv", F.layer_norm(h, (width,), eps=1e-6))
        mixed = torch.empty_like(h)
        for rows in partitions[i % 2]:
            q, k, v = qkv[rows].view(1, len(rows), 3, -1, 64).permute(2, 0, 3, 1, 4)
            mixed[rows] = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
        h += _linear(weights, f"blocks.{i}.attn.to_out", mixed)
        hidden = _linear(weights, f"blocks.{i}.mlp.mlp.0", F.layer_norm(h, (width,), eps=1e-6))
        h += _linear(weights, f"blocks.{i}.mlp.mlp.2", F.gelu(hidden, approximate="tanh"))
    return _linear(weights, "out_layer", F.layer_norm(h, (width,)))


def _same_s_block(weights: Mapping[str, Tensor], block: str, x: Tensor) -> Tensor:
    def norm(name: str, x: Tensor) -> Tensor:
        alpha, gamma, beta = (weights[f"{block}{name}.{key}"] for key in ("alpha", "gamma", "beta"))
        return gamma * (alpha * x).tanh() + beta

    angles = torch.arange(34)[:, None] * 10000 ** -(torch.arange(16).double() / 16)
    cos, sin = angles.cos().to(x), angles.sin().to(x)

    def prepare(name: str, head: Tensor) -> Tensor:
        a, b, rest = norm(f"self_attn.{name}_norm", head).split((16, 16, 32), -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), -1)

    parts = _linear(weights, block + "self_attn.to_qkv", norm("pre_norm", x))
    q, k, v, q2, k2 = parts.view(len(x), 34, 5, -1, 64).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(prepare("q", q), prepare("k", k), v)
    mixed -= F.scaled_dot_product_attention(prepare("q", q2), prepare("k", k2), v)
    x = x + _linear(weights, block + "self_attn.to_out", mixed.transpose(1, 2).flatten(2))
    value, gate = _linear(weights, block + "ff.ff.0.proj", norm("ff_norm", x)).chunk(2, -1)
    return x + _linear(weights, block + "ff.ff.2", value * F.silu(gate))


def same_s(weights: Mapping[str, Tensor], latent: Tensor) -> Tensor:
    """The audio of a whole batch at once."""
    batch, _, frames = latent.shape
    new_tokens, scale = weights[RESAMPLER + "new_tokens"], weights["bottleneck.running_std"]
    x = _linear(weights, "decoder.layers.1", latent.mT.to(scale) * scale)
    x = F.pad(x, (0, 0, 0, frames % 2))[:, :, None]
    x = torch.cat((x, new_tokens.expand(*x.shape[:2], 16, -1)), 2)
    blocks = sum(name.endswith("pre_norm.alpha") for name in weights)
    for i in range(blocks):
        if i == blocks // 2:
            x = torch.cat((x[:, :1], x, x[:, -1:]), 1)
        groups = x.view(-1, 34, x.shape[-1])
        x = _same_s_block(weights, f"{RESAMPLER}transformers.{i}.", groups).view(x.shape)
    y = x[:, 1:-1, 1:].flatten(1, 2).mT
    patches = F.conv1d(y, folded_mapping(weights), weights[RESAMPLER + "mapping.bias"], padding=1)
    return patches.view(batch, 2, 256, -1).mT.flatten(2)[..., : 4096 * frames]
