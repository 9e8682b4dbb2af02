"""Chooses the patches for a model, and adds them to a ModelPatcher."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from comfy.patcher_extension import CallbacksMP
from torch import nn

from ...python.comfy_int8.checkpoint import Recipe
from ...python.comfy_int8.ops import cpu_backend
from ...python.comfy_int8.quantized import TensorWiseINT8Layout
from . import attention, generation, head, linear, t5
from .base import Patch, Trials, logger
from .elementwise import ElementwisePatch
from .mlp import MlpPatch

_KEY = "comfy_int8"


def is_worthwhile(patcher: Any) -> bool:
    """A GPU has ComfyUI's own INT8 path, and only our SIMD kernels are known to beat float32."""
    return patcher.load_device.type == "cpu" and cpu_backend() not in ("torch", "portable")


def _layouts(model: nn.Module, recipe: Recipe) -> dict[str, TensorWiseINT8Layout]:
    """The linear layers to run in INT8, each with the layout of any copy that it needs."""
    layers: dict[str, Any] = {name: m for name, m in model.named_modules() if linear.is_linear(m)}
    readable = {name: m for name, m in layers.items() if linear.is_readable(m)}
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    chosen = recipe.choose(
        shapes, [f"{name}.weight" for name in readable if f"{name}.weight" in shapes]
    )

    def layout(name: str, module: Any) -> TensorWiseINT8Layout | None:
        if linear.is_int8(module):
            return (
                None
                if recipe.excludes(f"{name}.weight")
                else recipe.layout_for(*module.weight.shape)
            )
        # In a quantised file, the layers that are float were left so on purpose.
        was_left_float = hasattr(module, "_full_precision_mm") and not linear.quant_format(module)
        return None if was_left_float else chosen.get(f"{name}.weight")

    return {name: found for name, m in readable.items() if (found := layout(name, m))}


def _patches(patcher: Any, recipe: Recipe, with_attention: bool) -> Iterator[tuple[str, Patch]]:
    layouts, trials = _layouts(patcher.model, recipe), Trials()
    for name, module in patcher.model.named_modules():
        if name in layouts:
            weight = linear.Int8Weight(patcher, name, layouts[name])
            yield name, linear.LinearPatch(module, weight, trials)
        elif ElementwisePatch.fits(module):
            yield name, ElementwisePatch(module, trials)
        elif MlpPatch.fits(module):
            yield name, MlpPatch(module, trials)
        elif with_attention and t5.is_t5_attention(module):
            yield name, t5.BiasPatch(module, trials)
            yield name, t5.MaskPatch(module, trials)
        elif with_attention and attention.AttentionPatch.fits(module):
            yield name, attention.AttentionPatch(module, trials)
        elif generation.is_llama(module):
            yield name, generation.CachePatch(module, trials)
            yield name, generation.TokenPatch(module, trials)
        elif (inner := head.head_name(module)) and not recipe.excludes(f"{name}.{inner}.weight"):
            layer: Any = module.get_submodule(inner)
            if linear.is_readable(layer) and (layout := recipe.layout_for(*layer.weight.shape)):
                weight = linear.Int8Weight(patcher, f"{name}.{inner}", layout)
                yield name, head.HeadPatch(module, inner, weight, trials)


def _is_free(patcher: Any, name: str, patch: Patch) -> bool:
    """Whether no other node has replaced the method, or a module that it lies in."""
    key = f"{name}.{patch.method}"
    parts = key.split(".")
    if any(".".join(parts[: i + 1]) in patcher.object_patches for i in range(len(parts))):
        return False
    stock = getattr(type(patch.module), patch.method, None)
    return stock is not None and getattr(patcher.get_model_object(key), "__func__", None) is stock


def _follow_reload(recipe: Recipe, with_attention: bool, old: Any, new: Any) -> None:
    """A clone for another device has modules of its own."""
    if new.model is not old.model:
        install(new, recipe, with_attention)


def install(patcher: Any, recipe: Recipe, with_attention: bool) -> None:
    """Replaces any patches of ours that the patcher has."""
    patcher.object_patches = {
        k: p for k, p in patcher.object_patches.items() if not isinstance(p, Patch)
    }
    patches = {
        f"{name}.{patch.method}": patch
        for name, patch in _patches(patcher, recipe, with_attention)
        if _is_free(patcher, name, patch)
    }
    for key, patch in patches.items():
        patcher.add_object_patch(key, patch)
    options = patcher.model_options["transformer_options"]
    if with_attention:
        options.setdefault(attention.OVERRIDE, attention.attention)
    elif options.get(attention.OVERRIDE) is attention.attention:
        del options[attention.OVERRIDE]
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLONE, _KEY)
    patcher.add_callback_with_key(
        CallbacksMP.ON_CLONE, _KEY, partial(_follow_reload, recipe, with_attention)
    )
    logger.info(
        "comfy-int8: %d of %s's %d linear layers run in INT8",
        sum(isinstance(patch, linear.LinearPatch) for patch in patches.values()),
        type(patcher.model).__name__,
        sum(map(linear.is_linear, patcher.model.modules())),
    )
