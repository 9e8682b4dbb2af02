"""The codec's encoder, the first half of Mimi: a clip in, frames of codes out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import Config
from ...ops.convolution import conv1d
from ..projection import frozen
from ..transformer import Attention, Layer, Sizes, Transformer, rope_frequencies
from ..weights import Weights
from .codec_decoder import codebook


class StridedConv(nn.Module):
    """A causal convolution over [channels, time], whose result has ceil(time / stride) columns."""

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: int,
        taps: int,
        stride: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.weight = frozen(weights.float32("conv.weight", outputs, inputs, taps))
        self.bias = frozen(weights.float32("conv.bias", outputs)) if bias else None
        self.stride = stride

    def forward(self, x: Tensor, padding: str = "constant") -> Tensor:
        x = F.pad(x, (self.weight.shape[2] - self.stride, -x.shape[1] % self.stride), padding)
        return conv1d(x, self.weight, self.bias, self.stride)


class Stage(nn.Module):
    def __init__(self, layers: Weights, index: int, channels: int, stride: int) -> None:
        super().__init__()
        self.narrow = StridedConv(layers / f"{index}.block.1", channels, channels // 2, 3)
        self.widen = StridedConv(layers / f"{index}.block.3", channels // 2, channels, 1)
        self.down = StridedConv(layers / str(index + 2), channels, 2 * channels, 2 * stride, stride)

    def forward(self, x: Tensor) -> Tensor:
        x += self.widen(F.elu_(self.narrow(F.elu(x))))
        return self.down(F.elu_(x))


class MimiLayer(Layer):
    def __init__(self, weights: Weights, attention: Attention) -> None:
        super().__init__()
        hidden, inner = attention.sizes.hidden, attention.sizes.intermediate
        self.attention = attention
        self.up = weights.linear("mlp.fc1", inner, hidden)
        self.down = weights.linear("mlp.fc2", hidden, inner)
        self.norms = nn.ParameterList(
            frozen(weights.float32(f"{norm}_layernorm.{part}", hidden))
            for norm in ("input", "post_attention")
            for part in ("weight", "bias")
        )
        self.attention_scale = frozen(weights.float32("self_attn_layer_scale.scale", hidden))
        self.mlp_scale = frozen(weights.float32("mlp_layer_scale.scale", hidden))

    def forward(self, x: Tensor, cache: Tensor, rope: Tensor, starts: Tensor) -> Tensor:
        attention, norms, eps = self.attention, self.norms, self.attention.sizes.eps
        qkv = attention.qkv(F.layer_norm(x, x.shape[-1:], norms[0], norms[1], eps))
        x = attention.out(
            attention(qkv, cache, rope, starts), residual=x, residual_scale=self.attention_scale
        )
        y = self.up(F.layer_norm(x, x.shape[-1:], norms[2], norms[3], eps))
        return self.down(y, input_act="gelu", residual=x, residual_scale=self.mlp_scale)


class ResidualQuantizer(nn.Module):
    def __init__(self, weights: Weights, hidden: int, books: int, size: int, width: int) -> None:
        super().__init__()
        self.projection = frozen(weights.float32("input_proj.weight", width, hidden, 1)[..., 0])
        tables = [
            codebook(weights / f"layers.{i}.codebook", "embed_sum", size, width)
            for i in range(books)
        ]
        self.codebooks = frozen(torch.stack(tables))

    def forward(self, latent: Tensor) -> Tensor:
        # In float64, since a codebook's nearest entries can be closer than float32 resolves.
        rest, codes = (self.projection @ latent).T.cpu().double(), []
        for table in self.codebooks.cpu().double():
            codes.append(torch.cdist(rest, table).argmin(1))
            rest -= table[codes[-1]]
        return torch.stack(codes, dim=1)


class CodecEncoder(nn.Module):
    """Its attention sees the whole past, as in the official code, whatever `sliding_window` says."""

    def __init__(self, weights: Weights, config: Config, books: int, size: int) -> None:
        super().__init__()
        sizes, layers = Sizes.read(config, "norm_eps"), weights / "encoder.layers"
        filters, strides = config.integer("num_filters"), config.integers("upsampling_ratios")[::-1]
        self.convolutions = nn.Sequential(
            StridedConv(layers / "0", 1, filters, 7),
            *(Stage(layers, 3 * i + 1, filters << i, stride) for i, stride in enumerate(strides)),
            nn.ELU(),
            StridedConv(
                layers / str(3 * len(strides) + 2), filters << len(strides), sizes.hidden, 3
            ),
        )
        frequencies = rope_frequencies(config, sizes.head_dim)
        sources = (weights / f"encoder_transformer.layers.{i}" for i in range(sizes.layers))
        self.transformer = Transformer(
            [MimiLayer(own, Attention(own / "self_attn", sizes, frequencies)) for own in sources]
        )
        self.downsample = StridedConv(
            weights / "downsample", sizes.hidden, sizes.hidden, 4, 2, False
        )
        width = config.integer("codebook_dim")
        self.quantizers = nn.ModuleList(
            ResidualQuantizer(
                weights / f"quantizer.{name}_residual_vector_quantizer",
                sizes.hidden,
                count,
                size,
                width,
            )
            for name, count in (("semantic", 1), ("acoustic", books - 1))
        )

    def latent(self, clip: Tensor) -> Tensor:
        """[samples] to [hidden, frames]."""
        x = self.transformer(self.convolutions(clip[None]).T[None])[0]
        return self.downsample(x.T, "replicate")

    def forward(self, clip: Tensor) -> Tensor:
        latent = self.latent(clip)
        return torch.cat([quantizer(latent) for quantizer in self.quantizers], dim=1)
