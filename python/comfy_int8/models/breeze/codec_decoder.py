"""The codec's decoder: frames of codes in, samples out.

The network is causal, so a stream that carries each layer's recent input equals one pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import Config
from ..modes import inference
from ..projection import Projection, frozen
from ..transformer import gated_transformer
from ..weights import Weights

History = dict[nn.Module, Tensor]  # the last input columns of each convolution

_CHUNK_FRAMES = 24  # decoded at once, which bounds the memory


def codebook(weights: Weights, sums: str, size: int, width: int) -> Tensor:
    usage = weights.float32("cluster_usage", size).clamp_min(1e-5)
    return weights.stored(sums, size, width, briefly=True) / usage[:, None]


def _recall(history: History, layer: nn.Module, x: Tensor, columns: int) -> Tensor:
    """The columns that came before x, which its own last ones now replace."""
    before = history[layer] if layer in history else x.new_zeros(len(x), columns)
    if columns:
        history[layer] = torch.cat((before, x[:, -columns:]), dim=1)[:, -columns:]
    return before


class Conv(nn.Module):
    """An optional snake activation, then a causal convolution over [channels, time]."""

    def __init__(
        self,
        weights: Weights,
        shape: tuple[int, int, int],
        snake: Weights | None = None,
        dilation: int = 1,
        upsample: int = 1,
    ) -> None:
        """`shape` is the inputs, the outputs and the taps."""
        super().__init__()
        inputs, outputs, taps = shape
        if upsample == 1:
            weight = weights.float32("conv.weight", outputs, inputs, taps)
        else:  # a transposed convolution is a plain one for each of its output phases
            phases = (
                weights.stored("conv.weight", *shape, briefly=True)
                .float()
                .unflatten(2, (-1, upsample))
            )
            weight = phases.permute(1, 3, 0, 2).flip(3).flatten(0, 1).contiguous()
        self.weight = frozen(weight)
        self.bias = frozen(weights.float32("conv.bias", outputs))
        self.snake = None
        if snake:
            alpha, beta = (snake.float32(name, inputs).exp() for name in ("alpha", "beta"))
            self.snake = frozen(torch.stack((alpha, 1 / (beta + 1e-9))))
        self.dilation, self.upsample = dilation, upsample
        self.reach = (taps // upsample - 1) * dilation

    def forward(self, x: Tensor, history: History, residual: Tensor | None = None) -> Tensor:
        before = _recall(history, self, x, self.reach)
        return torch.ops.int8._causal_conv.default(
            x, before, self.weight, self.bias, self.snake, residual, self.dilation, self.upsample
        )


class ResidualUnit(nn.Module):
    def __init__(self, weights: Weights, channels: int, dilation: int) -> None:
        super().__init__()
        self.wide = Conv(weights / "conv1", (channels, channels, 7), weights / "act1", dilation)
        self.narrow = Conv(weights / "conv2", (channels, channels, 1), weights / "act2")

    def forward(self, x: Tensor, history: History) -> Tensor:
        return self.narrow(self.wide(x, history), history, x)


class ConvNeXt(nn.Module):
    def __init__(self, weights: Weights, channels: int) -> None:
        super().__init__()
        self.taps = frozen(weights.float32("dwconv.conv.weight", channels, 1, 7))
        self.tap_bias, self.norm_weight, self.norm_bias, self.gain = (
            frozen(weights.float32(name, channels))
            for name in ("dwconv.conv.bias", "norm.weight", "norm.bias", "gamma")
        )
        self.up = weights.linear("pwconv1", 4 * channels, channels, bias=True)
        self.down = weights.linear("pwconv2", channels, 4 * channels, bias=True)

    def forward(self, x: Tensor, history: History) -> Tensor:
        joined = torch.cat((_recall(history, self, x, 6), x), dim=1)
        y = F.conv1d(joined, self.taps, self.tap_bias, groups=len(x)).t()
        y = self.up(F.layer_norm(y, (len(x),), self.norm_weight, self.norm_bias, 1e-6))
        return self.down(y, input_act="gelu", residual=x.t(), residual_scale=self.gain).t()


def _upsampler(weights: Weights, config: Config) -> list[nn.Module]:
    latent, channels = config.integer("latent_dim"), config.integer("decoder_dim")
    layers: list[nn.Module] = []
    for i, rate in enumerate(config.integers("upsampling_ratios")):
        layers.append(Conv(weights / f"upsample.{i}.0", (latent, latent, rate), upsample=rate))
        layers.append(ConvNeXt(weights / f"upsample.{i}.1", latent))
    layers.append(Conv(weights / "decoder.0", (latent, channels, 7)))
    rates = config.integers("upsample_rates")
    for i, rate in enumerate(rates, 1):
        block, shape = weights / f"decoder.{i}.block", (channels, channels // 2, 2 * rate)
        layers.append(Conv(block / "1", shape, block / "0", upsample=rate))
        channels //= 2
        layers += [ResidualUnit(block / str(2 + j), channels, 3**j) for j in range(3)]
    snake, last = (weights / f"decoder.{len(rates) + i}" for i in (1, 2))
    return [*layers, Conv(last, (channels, 1, 7), snake)]


class CodecDecoder(nn.Module):
    def __init__(self, weights: Weights, config: Config, books: int, size: int) -> None:
        super().__init__()
        latent, hidden, width = map(config.integer, ("latent_dim", "hidden_size", "codebook_dim"))
        first, rest = weights / "quantizer.rvq_first", weights / "quantizer.rvq_rest"
        places = [(first, 0), *((rest, i) for i in range(books - 1))]
        tables = [
            codebook(group / f"vq.layers.{i}._codebook", "embedding_sum", size, width // 2)
            for group, i in places
        ]
        self.codebooks = frozen(torch.stack(tables))
        mixers = [
            g.float32("output_proj.weight", width, width // 2, 1)[..., 0] for g in (first, rest)
        ]
        self.mixer = Projection([torch.cat(mixers, dim=1)])
        self.pre_conv = Conv(weights / "pre_conv", (width, latent, 3))
        inner = weights / "pre_transformer"
        window = (config.integer("sliding_window") - 1, 0)
        self.narrow = inner.linear("input_proj", hidden, latent, bias=True)
        self.transformer = gated_transformer(inner, config, window, layer_scales=True)
        self.norm = frozen(inner.float32("norm.weight", hidden))
        self.widen = inner.linear("output_proj", latent, hidden, bias=True)
        self.upsampler = nn.ModuleList(_upsampler(weights, config))

    def forward(self, codes: Tensor) -> Tensor:
        """[frames, books] to [samples], on the CPU."""
        return CodecStream(self, max(len(codes), 1)).decode(codes)


class CodecStream:
    """Decodes one recording of up to `max_frames`, a few frames at a time."""

    def __init__(self, decoder: CodecDecoder, max_frames: int) -> None:
        self.decoder = decoder
        self.cache = decoder.transformer.new_cache(1, max_frames)
        self.history: History = {}
        self.frames = 0

    def decode(self, codes: Tensor) -> Tensor:
        chunks = codes.tensor_split(-(-len(codes) // _CHUNK_FRAMES)) if len(codes) else ()
        samples = [self._decode_chunk(chunk).cpu() for chunk in chunks]
        return torch.cat(samples) if samples else torch.zeros(0, dtype=torch.float32)

    @inference()
    def _decode_chunk(self, codes: Tensor) -> Tensor:
        net, device = self.decoder, self.decoder.norm.device
        entries = net.codebooks[torch.arange(codes.shape[1], device=device), codes.to(device)]
        x = net.mixer(torch.cat((entries[:, 0], entries[:, 1:].sum(1)), dim=1))
        x = net.narrow(net.pre_conv(x.t(), self.history).t())
        x = net.transformer(x[None], self.cache, self.frames)[0]
        self.frames += len(codes)
        eps = net.transformer.sizes.eps
        x = net.widen(x, input_act="rms_norm", norm_weight=net.norm, norm_eps=eps).t()
        for layer in net.upsampler:
            x = layer(x, self.history)
        return x[0].clamp(-1, 1)
