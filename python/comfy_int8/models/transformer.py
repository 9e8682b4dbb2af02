"""Transformer layers with rotary positions, over a cache of keys and values."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import Config
from ..ops import cpu_backend
from .projection import Projection, frozen
from .weights import Weights

UNLIMITED = 1 << 30


def rope_frequencies(config: Config, head_dim: int) -> Tensor:
    """From `rope_theta` and `rope_scaling`, or from the `rope_parameters` that later files have."""
    scaling = config
    if "rope_parameters" in config:
        config = scaling = config.section("rope_parameters")
    elif "rope_scaling" in config:
        scaling = config.section("rope_scaling")
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    frequencies = 1 / config.number("rope_theta") ** exponents
    kind = scaling.choice("rope_type", "default", "linear", "llama3")
    if kind == "linear":
        return frequencies / scaling.number("factor")
    if kind == "llama3":
        turns = scaling.number("original_max_position_embeddings") * frequencies / (2 * math.pi)
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return frequencies * (kept + (1 - kept) / scaling.number("factor"))
    return frequencies


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float

    @classmethod
    def read(cls, config: Config, eps_key: str = "rms_norm_eps") -> "Sizes":
        keys = (
            "num_hidden_layers hidden_size intermediate_size num_attention_heads "
            "num_key_value_heads head_dim"
        )
        layers, hidden, intermediate, heads, kv_heads, head_dim = map(config.integer, keys.split())
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"a divisor of the {heads} heads")
        if head_dim % 2:
            raise config.error("head_dim", "even")
        return cls(layers, hidden, intermediate, heads, kv_heads, head_dim, config.number(eps_key))


class Attention(nn.Module):
    """The projections around `torch.ops.int8._attention`, and what that needs to know.

    Position p sees p - look_back to p + look_ahead. `norm_offset` is added to the weights of the
    query and key norms; without it there are no such norms.
    """

    def __init__(
        self,
        weights: Weights,
        sizes: Sizes,
        frequencies: Tensor,
        window: tuple[int, int] = (UNLIMITED, 0),
        norm_offset: float | None = None,
        scale: float | None = None,
        qkv_bias: bool = False,
    ) -> None:
        super().__init__()
        width, kv_width = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.qkv = weights.linears(
            sizes.hidden, qkv_bias, q_proj=width, k_proj=kv_width, v_proj=kv_width
        )
        self.out = weights.linear("o_proj", sizes.hidden, width)
        self.q_norm, self.k_norm = (
            None
            if norm_offset is None
            else frozen(weights.float32(name, sizes.head_dim) + norm_offset)
            for name in ("q_norm.weight", "k_norm.weight")
        )
        self.sizes = sizes
        self.frequencies = frequencies
        self.options = (sizes.eps, scale or sizes.head_dim**-0.5, *window)

    def forward(self, qkv: Tensor, cache: Tensor, rope: Tensor, starts: Tensor) -> Tensor:
        return torch.ops.int8._attention.default(
            qkv, cache, starts, rope, self.q_norm, self.k_norm, *self.options
        )


class Cache:
    """The keys and values of some sequences, and the rotation for each position, layer by layer."""

    def __init__(self, memory: Tensor, ropes: Sequence[Tensor]) -> None:
        self.memory = memory  # [layers, sequences, 2, kv_heads, capacity, head_dim]
        self.ropes = ropes
        self.layers = memory.unbind()

    def __getitem__(self, sequences: slice) -> "Cache":
        return Cache(self.memory[:, sequences], self.ropes)

    def positions(self, sequence: int, count: int) -> Tensor:
        """A view of one sequence's first positions."""
        return self.memory[:, sequence, :, :, :count]


class Layer(nn.Module):
    """A layer of a `Transformer`: `forward(x, cache, rope, starts)`."""

    attention: Attention


class GatedLayer(Layer):
    """RMSNorm before attention and before a SwiGLU MLP: five operator calls in all."""

    def __init__(self, weights: Weights, attention: Attention, layer_scales: bool = False) -> None:
        super().__init__()
        hidden, inner = attention.sizes.hidden, attention.sizes.intermediate
        self.attention = attention
        self.gate_up = (weights / "mlp").linears(hidden, gate_proj=inner, up_proj=inner)
        self.down = weights.linear("mlp.down_proj", hidden, inner)
        self.attention_norm = frozen(weights.float32("input_layernorm.weight", hidden))
        self.mlp_norm = frozen(weights.float32("post_attention_layernorm.weight", hidden))
        self.attention_scale, self.mlp_scale = (
            frozen(weights.float32(f"{name}_layer_scale.scale", hidden)) if layer_scales else None
            for name in ("self_attn", "mlp")
        )
        self.normed = {"input_act": "rms_norm", "norm_eps": attention.sizes.eps}

    def forward(self, x: Tensor, cache: Tensor, rope: Tensor, starts: Tensor) -> Tensor:
        attention = self.attention
        qkv = attention.qkv(x, norm_weight=self.attention_norm, **self.normed)
        mixed = attention(qkv, cache, rope, starts)
        x = attention.out(mixed, residual=x, residual_scale=self.attention_scale)
        pair = self.gate_up(x, norm_weight=self.mlp_norm, **self.normed)
        return self.down(pair, input_act="swiglu", residual=x, residual_scale=self.mlp_scale)


class GemmaLayer(Layer):
    """Each branch has a norm before and after it, and every norm's weight is stored less one.

    `norms` has the names of those four, which differ between releases.
    """

    def __init__(self, weights: Weights, attention: Attention, norms: Sequence[str]) -> None:
        super().__init__()
        hidden, inner = attention.sizes.hidden, attention.sizes.intermediate
        self.attention = attention
        self.gate_up = (weights / "mlp").linears(hidden, gate_proj=inner, up_proj=inner)
        self.down = weights.linear("mlp.down_proj", hidden, inner)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            frozen(weights.float32(f"{name}_layernorm.weight", hidden) + 1) for name in norms
        )

    def forward(self, x: Tensor, cache: Tensor, rope: Tensor, starts: Tensor) -> Tensor:
        eps = self.attention.sizes.eps
        qkv = self.attention.qkv(
            x, input_act="rms_norm", norm_weight=self.before_attention, norm_eps=eps
        )
        y = self.attention.out(self.attention(qkv, cache, rope, starts))
        x = x + F.rms_norm(y, y.shape[-1:], self.after_attention, eps)
        pair = self.gate_up(x, input_act="rms_norm", norm_weight=self.before_mlp, norm_eps=eps)
        y = self.down(pair, input_act="geglu_tanh")
        return x + F.rms_norm(y, y.shape[-1:], self.after_mlp, eps)


class Transformer(nn.Module):
    """A stack of layers, without its final norm."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.sizes = layers[0].attention.sizes
        self.frequencies = [layer.attention.frequencies for layer in layers]

    def cache_bytes(self, capacity: int) -> int:
        """For one sequence."""
        return 8 * len(self.layers) * self.sizes.kv_heads * capacity * self.sizes.head_dim

    def new_cache(self, sequences: int, capacity: int) -> Cache:
        device = next(self.parameters()).device
        tables = {}
        for frequencies in set(self.frequencies):
            angles = torch.arange(capacity, dtype=torch.float32)[:, None] * frequencies
            tables[frequencies] = torch.cat((angles.cos(), angles.sin()), dim=1).to(device)
        shape = (len(self.layers), sequences, 2, self.sizes.kv_heads, capacity, self.sizes.head_dim)
        # On the CPU, positions that are never reached then cost no memory.
        allocate = torch.empty if device.type == "cpu" else torch.zeros
        memory = allocate(shape, dtype=torch.float32, device=device)
        return Cache(memory, [tables[frequencies] for frequencies in self.frequencies])

    def forward(self, x: Tensor, cache: Cache | None = None, starts: Tensor | int = 0) -> Tensor:
        """x is [sequences, tokens, hidden], and follows `starts` positions that the cache holds."""
        cache = cache or self.new_cache(*x.shape[:2])
        if isinstance(starts, int):
            starts = torch.full((len(x),), starts, device=x.device)
        return self.bound(cache)(x, starts)

    def bound(self, cache: Cache) -> Callable[[Tensor, Tensor], Tensor]:
        """`forward` over one cache, for as long as no tensor or module of the stack is replaced."""

        def run(x: Tensor, starts: Tensor) -> Tensor:
            for layer, memory, rope in zip(self.layers, cache.layers, cache.ropes, strict=True):
                x = layer(x, memory, rope, starts)
            return x

        return run


class GatedTransformer(Transformer):
    """On the native CPU kernels, layers that are all alike run as one operator call."""

    def __init__(self, layers: Sequence[GatedLayer]) -> None:
        super().__init__(layers)
        self._is_native = cpu_backend() != "torch"

    def bound(self, cache: Cache) -> Callable[[Tensor, Tensor], Tensor]:
        arguments = self._is_native and cache.memory.is_cpu and _stack_arguments(self.layers, cache)
        if not arguments:
            return super().bound(cache)
        return lambda x, starts: torch.ops.int8._gated_layers.default(
            x, cache.layers, starts, cache.ropes[0], *arguments
        )


def _stack_arguments(layers: Iterable[Any], cache: Cache) -> tuple[object, ...] | None:
    """What `_gated_layers` takes, or None if the layers have anything that it would ignore.

    It reads the modules' own dicts, which is several times as fast as reading attributes.
    """
    lists: list[list[Any]] = [[] for _ in range(5)]
    operands, products, norms, head_norms, gains = lists
    kinds = set()
    for layer, rope in zip(layers, cache.ropes, strict=True):
        modules, own = layer._modules, layer._parameters
        attention = modules["attention"]
        inner = attention._modules
        for product in (inner["qkv"], inner["out"], modules["gate_up"], modules["down"]):
            if type(product) is not Projection or product.bias is not None:
                return None
            (rotation, bits, *tensors), *more = product.operands()
            if more:
                return None
            operands += chain(*tensors)
            products += rotation, bits, *map(len, tensors)
        norms += own["attention_norm"], own["mlp_norm"]
        head_norms += attention._parameters.values()
        gains += [own[name] for name in ("attention_scale", "mlp_scale") if name in own]
        kinds.add((attention.options, layer.normed["norm_eps"], id(rope), type(layer)))
    (options, eps, _, kind), *others = kinds
    if others or eps != options[0] or kind is not GatedLayer:
        return None
    if {len(head_norms), len(gains)} - {0, len(norms)}:
        return None
    return *lists, *options


def gated_transformer(
    weights: Weights,
    config: Config,
    window: tuple[int, int] = (UNLIMITED, 0),
    head_norms: bool = False,
    layer_scales: bool = False,
) -> Transformer:
    """A stack in the style of Llama, from the tensors `layers.<i>.*`."""
    sizes = Sizes.read(config)
    config.choice("hidden_act", "silu")
    frequencies = rope_frequencies(config, sizes.head_dim)

    def layer(source: Weights) -> GatedLayer:
        offset = 0 if head_norms else None
        attention = Attention(source / "self_attn", sizes, frequencies, window, offset)
        return GatedLayer(source, attention, layer_scales)

    return GatedTransformer([layer(weights / f"layers.{i}") for i in range(sizes.layers)])
