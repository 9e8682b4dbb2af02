"""While one of transformers' Llama-like models generates on the CPU, each layer takes a few fused calls.

A small model's token is otherwise spent mostly in Python, on about fifty calls a layer. The modules, the
cache and every other kind of call stay transformers' own.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from ..quantized import Operands
from ..quantized.operands import kind_of
from .linear import Int8Linear

_CLASSES = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}DecoderLayer"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
_AGREEMENT = 0.05  # a code on a rounding tie may fall either way
_PRODUCTS = (
    ("self_attn", ("q_proj", "k_proj", "v_proj")),
    ("self_attn", ("o_proj",)),
    ("mlp", ("gate_proj", "up_proj")),
    ("mlp", ("down_proj",)),
)
Product = Callable[..., Tensor]


def _classes(modules: Iterable[Any]) -> list[type] | None:
    """Of these and of all within them. None if passing them by would skip a hook or another `forward`."""
    found: list[type] = []
    for module in modules:
        own = vars(module)
        inner = _classes(own["_modules"].values()) if own["_modules"] else []
        if inner is None or own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
            return None
        found += type(module), *inner
    return found


def _product(layers: list[Any]) -> Product | None:
    """Their outputs side by side, if one call can give them."""
    if any(type(layer) is not Int8Linear or layer.layout.full_precision for layer in layers):
        return None
    weights = [layer.quantized for layer in layers]
    biases = [layer._parameters["bias"] for layer in layers if "bias" in layer._parameters]
    if len(set(map(kind_of, weights))) > 1 or 0 < len(biases) < len(layers):
        return None
    return partial(Operands.of(weights).linear, bias=torch.cat(biases) if biases else None)


def _normed(norm: Any) -> dict[str, Any]:
    if norm is None:
        return {}
    weight = norm._parameters["weight"]
    return {"input_act": "rms_norm", "norm_weight": weight, "norm_eps": norm.variance_epsilon}


def _step(parts: Any, products: Sequence[Product], x: Tensor, past: Any, given: Any) -> Tensor:
    """`parts` is the layer's own dict of modules, which is faster to read than its attributes."""
    attention, (qkv, out, gate_up, down) = parts["self_attn"], products
    inner, (cos, sin) = attention._modules, given["position_embeddings"]
    size, half = cos.shape[-1], sin[..., : cos.shape[-1] // 2]
    rope = {"gain": cos, "partner_gain": torch.cat((-half, half), -1), "pairs_halves": True}
    heads = qkv(x, **_normed(parts["input_layernorm"])).view(x.shape[0], -1, size)
    q, k, v = heads.split_with_sizes([inner[n].out_features // size for n in _PRODUCTS[0][1]], 1)
    q = torch.ops.int8._modulate.default(q, **_normed(inner.get("q_norm")), **rope)
    k = torch.ops.int8._modulate.default(k, **_normed(inner.get("k_norm")), **rope)
    k, v = past.update(k.unsqueeze(2), v.unsqueeze(2), attention.layer_idx)
    mask = given.get("attention_mask")
    mask = None if mask is None else mask[..., : k.shape[2]]
    mixed = torch.ops.int8.attention.default(q.unsqueeze(2), k, v, mask, False, attention.scaling)
    x = out(mixed.view(x.shape[0], 1, -1), residual=x)
    pair = gate_up(x, **_normed(parts["post_attention_layernorm"]))
    return down(pair, input_act="swiglu", residual=x)


def _agrees(layer: Any, products: Sequence[Product], x: Tensor, key: str, given: Any) -> bool:
    """With transformers' own `forward`, on two made-up tokens that have caches of their own."""
    generator = torch.Generator().manual_seed(0)
    ours, theirs = type(given[key])(), type(given[key])()
    size = given["position_embeddings"][0].shape[-1]
    for _ in range(2):
        token = torch.randn(1, 1, x.shape[-1], generator=generator).to(x) / 64
        angles = torch.randn(1, 1, size // 2, generator=generator).to(x).repeat(1, 1, 2)
        own = {"position_embeddings": (angles.cos(), angles.sin()), "attention_mask": None}
        expected = layer.stock_class.forward(layer, token, **own, **{key: theirs})
        error = _step(layer._modules, products, token, ours, own) - expected
        if not error.float().norm() <= _AGREEMENT * (expected - token).float().norm():
            return False
    return True


def _fused(layer: Any, x: Tensor, given: dict[str, Any]) -> Tensor | None:
    """None unless this call is a plain step of generating."""
    key, parts = "cache" if "cache" in given else "past_key_values", layer._modules
    if not (
        type(given.get(key)).__name__ == "DynamicCache"
        and x.shape[1] == 1
        and x.is_cpu
        and not (layer.training or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not (_global_forward_hooks or _global_forward_pre_hooks)
        and (classes := _classes(parts.values()))
    ):
        return None
    found = (_product([parts[part]._modules.get(n) for n in names]) for part, names in _PRODUCTS)
    products = list(filter(None, found))
    if len(products) < len(_PRODUCTS) or parts["self_attn"].config._attn_implementation != "sdpa":
        return None
    if layer.tried_classes != classes:
        layer.tried_classes = classes
        try:
            layer.step_agrees = _agrees(layer, products, x, key, given)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            layer.step_agrees = False  # a release of transformers that we do not know
    return _step(parts, products, x, given[key], given) if layer.step_agrees else None


def _blank_layer(stock: Any) -> Any:
    return object.__new__(_fused_class(stock))


@cache
def _fused_class(stock: Any) -> type:
    """A subclass with the same name, since transformers finds a model's layers by that."""

    @wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        y = None if is_traced or len(args) != 1 else _fused(self, args[0], kwargs)
        return stock.forward(self, *args, **kwargs) if y is None else y

    members = {
        "__module__": __name__,
        "forward": forward,
        "stock_class": stock,
        "tried_classes": None,
        "__reduce_ex__": lambda self, _: (_blank_layer, (stock,), self.__getstate__()),
    }
    return type(stock.__name__, (stock,), members)


def fuse_steps(model: nn.Module) -> None:
    for module in model.modules():
        kind: Any = type(module)
        if f"{kind.__module__}.{kind.__name__}" in _CLASSES:
            module.__class__ = _fused_class(kind)
