"""The nodes that run ComfyUI's own text encoders and diffusion models on our CPU kernels."""

import logging
from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from ..python.comfy_int8.checkpoint import Recipe
from ..python.comfy_int8.ops import cpu_backend
from . import host

logger = logging.getLogger("comfy_int8")


def _options() -> list[io.Input]:
    return [
        io.Boolean.Input(
            "attention",
            default=True,
            optional=True,
            tooltip="Run attention on our kernel too, in INT8 where that is accurate enough.",
        ),
        io.String.Input(
            "exclude",
            default="",
            optional=True,
            tooltip="Leave the layers that match these globs as they are, such as: layers.0, img_mlp",
        ),
    ]


def _accelerated(
    given: Any, patcher_of: Callable[[Any], Any], attention: bool, exclude: str
) -> Any:
    """A patched clone, or `given` itself where there is nothing to gain."""
    try:
        # Only now, so that no change in ComfyUI's insides can keep the pack from loading.
        from .patches import install

        if not install.is_worthwhile(patcher_of(given)):
            logger.info(
                "comfy-int8: a model on %s, with the %s back end, is passed through unchanged",
                patcher_of(given).load_device,
                cpu_backend(),
            )
            return given
        clone = given.clone()
        install.install(patcher_of(clone), Recipe(exclude=host.globs(exclude)), attention)
    except (AttributeError, ImportError, TypeError) as error:
        logger.warning("comfy-int8 does not know this model, and passes it through: %r", error)
        return given
    return clone


class Int8AccelerateClip(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8AccelerateClip",
            display_name="Accelerate Text Encoder (INT8)",
            category=host.CATEGORY,
            search_aliases=[
                "clip",
                "faster prompt",
                "speed up",
                "cpu",
                "t5",
                "qwen",
                "gemma",
                "llm",
            ],
            description="Speeds up a text encoder that runs on the CPU, for prompts and for generated text.",
            inputs=[
                io.Clip.Input("clip", tooltip="From an INT8, float8 or float file."),
                *_options(),
            ],
            outputs=[io.Clip.Output(tooltip="Use it in place of the input, which is not changed.")],
        )

    @classmethod
    def execute(cls, clip: Any, attention: bool = True, exclude: str = "") -> io.NodeOutput:
        return io.NodeOutput(_accelerated(clip, lambda own: own.patcher, attention, exclude))


class Int8AccelerateModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8AccelerateModel",
            display_name="Accelerate Diffusion Model (INT8)",
            category=host.CATEGORY,
            search_aliases=["faster sampling", "speed up", "cpu", "attention", "unet", "dit"],
            description="Speeds up a diffusion model that runs on the CPU.",
            inputs=[
                io.Model.Input("model", tooltip="From an INT8, float8 or float file."),
                *_options(),
            ],
            outputs=[
                io.Model.Output(tooltip="Use it in place of the input, which is not changed.")
            ],
        )

    @classmethod
    def execute(cls, model: Any, attention: bool = True, exclude: str = "") -> io.NodeOutput:
        return io.NodeOutput(_accelerated(model, lambda own: own, attention, exclude))


NODES: list[type[io.ComfyNode]] = [Int8AccelerateClip, Int8AccelerateModel]
