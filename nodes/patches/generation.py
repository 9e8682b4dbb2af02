"""Each generated token of a Llama, Qwen or Gemma goes through our own transformer layers.

ComfyUI's layers make about fifty small calls each. Ours take the same weights and the same cache,
so the prompt, and any call that we do not know, can still go through ComfyUI's.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...python.comfy_int8.checkpoint import (
    Checkpoint,
    Entry,
    StoredTensor,
    StoredWeight,
)
from ...python.comfy_int8.models.transformer import (
    UNLIMITED,
    Attention,
    Cache,
    GatedLayer,
    GatedTransformer,
    GemmaLayer,
    Sizes,
    Transformer,
)
from ...python.comfy_int8.models.weights import Weights
from ...python.comfy_int8.quantized import Weight
from .base import INT8_AGREEMENT, Patch, class_name, is_close, is_plain, is_untouched
from .linear import is_linear, operands

_GEMMA_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
_ATTRIBUTE = "int8_generation"  # of the first layer's keys, which are all that ComfyUI hands back
_KNOWN_ARGUMENTS = {"embeds", "past_key_values", "position_ids", "input_ids"}


def is_llama(module: nn.Module) -> bool:
    return class_name(module) == "comfy.text_encoders.llama.Llama2_"


def _entry(weight: Weight) -> Entry:
    return StoredTensor.of(weight) if isinstance(weight, Tensor) else StoredWeight.of(weight)


def _entries(layer: nn.Module) -> dict[str, Entry]:
    """A layer's tensors as they are now, with LoRAs applied. Raises if another node has a hand in it."""
    entries: dict[str, Entry] = {}
    for name, module in layer.named_modules():
        if found := operands(module):
            entries[f"{name}.weight"] = _entry(found[0])
            others = {"bias": found[1]}
        elif is_untouched(module) and not is_linear(module):
            others = dict(module.named_parameters(recurse=False))
            if getattr(module, "add", False):  # ComfyUI adds Gemma's 1 in the weight's own dtype
                others["weight"] = (module.weight + 1).float() - 1
        else:
            raise ValueError(f"{name} must run as it is")
        entries |= {
            f"{name}.{key}": StoredTensor.of(t) for key, t in others.items() if t is not None
        }
    return entries


def _our_layer(layer: Any, config: Any) -> GatedLayer | GemmaLayer:
    entries = _entries(layer)
    weights = Weights(Checkpoint(Path(type(layer).__name__), entries))
    is_gemma = config.transformer_type in ("gemma2", "gemma3")
    has_norms = layer.self_attn.q_norm is not None
    expected = 7 + (4 if is_gemma else 2) + 2 * has_norms + 3 * config.qkv_bias
    style = ("gelu_pytorch_tanh", True) if is_gemma else ("silu", False)
    if len(entries) != expected or (config.mlp_activation, config.rms_norm_add) != style:
        raise ValueError("the layer is of another kind")
    sizes = Sizes(
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        config.rms_norm_eps,
    )
    attention = Attention(
        weights / "self_attn",
        sizes,
        torch.empty(0),  # ComfyUI gives the angles
        ((_window(layer) or UNLIMITED) - 1, 0),
        norm_offset=float(is_gemma) if has_norms else None,
        qkv_bias=config.qkv_bias,
    )
    return (
        GemmaLayer(weights, attention, _GEMMA_NORMS) if is_gemma else GatedLayer(weights, attention)
    )


def _window(layer: Any) -> int:
    """How many positions a layer sees, or 0 for all. Layers with a window have a RoPE of their own."""
    return layer.sliding_attention if getattr(layer, "transformer_type", None) == "gemma3" else 0


class Generation:
    """Our layers and their cache, for the making of one text."""

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        layers: list[Any] = [_our_layer(layer, model.config) for layer in model.layers]
        stack = (
            GatedTransformer(layers) if isinstance(layers[0], GatedLayer) else Transformer(layers)
        )
        sizes = stack.sizes
        self.ropes = [torch.empty(capacity, sizes.head_dim) for _ in range(2)]
        self.cache = Cache(
            torch.empty(sizes.layers, batch, 2, sizes.kv_heads, capacity, sizes.head_dim),
            [self.ropes[bool(_window(layer))] for layer in model.layers],
        )
        self._layers, self._run = layers, stack.bound(self.cache)

    def _start(self, model: Any, x: Tensor, index: int, position: Tensor | None) -> Tensor:
        """Stores the token's angles, and returns its place in each sequence."""
        position = torch.tensor([[index]]) if position is None else position
        angles = model.compute_freqs_cis(position, x.device)
        for rope, (cos, sin, _) in zip(
            self.ropes, angles if isinstance(angles, list) else [angles], strict=False
        ):
            torch.cat((cos.flatten()[: sin.numel()], sin.flatten()), out=rope[index])
        return torch.full((len(x),), index)

    def step(self, model: Any, x: Tensor, index: int, position: Tensor | None) -> Tensor:
        return _final_norm(model, self._run(x, self._start(model, x, index, position)))

    def agrees(
        self, model: Any, x: Tensor, index: int, position: Tensor | None, states: Tensor
    ) -> bool:
        """`states` has ComfyUI's input to each layer, and then its result.

        Each layer starts from ComfyUI's input, since a deep model magnifies harmless roundings.
        """
        starts = self._start(model, x, index, position)
        *inputs, result = states.unbind(1)
        parts = zip(self._layers, inputs, self.cache.layers, self.cache.ropes, strict=True)
        *outputs, last = (layer(own, memory, rope, starts) for layer, own, memory, rope in parts)
        steps = zip(inputs, outputs, inputs[1:], strict=False)
        return (
            torch.equal(x, inputs[0])
            and all(is_close(ours - own, stock - own, INT8_AGREEMENT) for own, ours, stock in steps)
            and is_close(_final_norm(model, last), result, INT8_AGREEMENT)
        )


def _final_norm(model: Any, x: Tensor) -> Tensor:
    return x if model.norm is None else model.norm(x)


class CachePatch(Patch):
    """Lays the cache out as our attention wants it, and hands ComfyUI views of that."""

    method = "init_kv_cache"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caches = self.stock(*args, **kwargs)
        try:
            keys, _, _ = caches[0]
            if not is_plain(keys) or keys.dtype != torch.float32:
                return caches
            generation = Generation(self.module, keys.shape[0], keys.shape[2])
        except (AttributeError, TypeError, ValueError):  # the linear layers are still ours
            return caches
        views = [(layer[:, 0], layer[:, 1], 0) for layer in generation.cache.layers]
        if views[0][0].shape != keys.shape:
            return caches
        setattr(views[0][0], _ATTRIBUTE, generation)
        return views


def _generation_for(
    embeds: Tensor | None = None,
    past_key_values: Any = None,
    position_ids: Tensor | None = None,
    **_: Any,
) -> Generation | None:
    """The owner of the cache, if that is ours and the call adds one more token to it."""
    is_one_token = is_plain(embeds) and (embeds.dtype, embeds.shape[1]) == (torch.float32, 1)
    match past_key_values:
        case [(Tensor() as keys, _, index), *_] if is_one_token and index < keys.shape[2]:
            is_one_place = position_ids is None or position_ids.numel() == 1
            return getattr(keys, _ATTRIBUTE, None) if is_one_place else None
    return None


class TokenPatch(Patch):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None}
        generation = (
            _generation_for(**given)
            if args == (None,) and given.keys() <= _KNOWN_ARGUMENTS
            else None
        )
        if generation is None:
            return self.stock(*args, **kwargs)
        x, caches = given["embeds"], given["past_key_values"]
        index = caches[0][2]
        token = self.module, x, index, given.get("position_ids")

        def agrees() -> bool:
            every_state = {"intermediate_output": "all", "final_layer_norm_intermediate": False}
            _, states, _ = self.stock(*args, **kwargs | every_state | {"embeds": x.clone()})
            return generation.agrees(*token, states)

        if not self.is_trusted(self, agrees):
            return self.stock(*args, **kwargs)
        return generation.step(*token), None, [(k, v, index + 1) for k, v, _ in caches]
