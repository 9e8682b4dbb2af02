"""The node that converts a checkpoint to INT8."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io, ui

from ..python.comfy_int8.checkpoint import Recipe, convert, open_checkpoint
from ..python.comfy_int8.checkpoint.families import prepared
from ..python.comfy_int8.checkpoint.guard import misread_kind
from . import host

_KINDS = (host.BREEZE_FOLDER, host.SAM3D_FOLDER, "diffusion_models", "text_encoders", "checkpoints")
_SUFFIX = "-int8-convrot.safetensors"


def _paths(checkpoint: str) -> tuple[Path, Path]:
    """The source, and the file to write beside it."""
    source = host.find_among(_KINDS, checkpoint)
    stem = Path(source.name.removesuffix(".index.json")).stem
    return source, source.with_name(stem + _SUFFIX)


class Int8QuantizeCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = host.list_among(_KINDS) + host.list_among([host.SAM3D_FOLDER], ".ckpt")
        return io.Schema(
            node_id="Int8QuantizeCheckpoint",
            display_name="Quantize Checkpoint (INT8)",
            category=host.CATEGORY,
            search_aliases=["quantise", "convert", "compress model", "w8a8", "convrot"],
            description=f"Writes an INT8 copy of a checkpoint beside it, as NAME{_SUFFIX}.",
            inputs=[
                io.Combo.Input(
                    "checkpoint",
                    list(dict.fromkeys(files)),
                    tooltip="The float or float8 checkpoint. It is not changed.",
                ),
                io.String.Input(
                    "include",
                    default="",
                    tooltip="Quantise only the layers that match these globs, such as: mlp, blocks.1?",
                ),
                io.String.Input(
                    "exclude", default="", tooltip="Keep the layers that match these globs float."
                ),
                io.Boolean.Input(
                    "overwrite", default=False, tooltip="Replace the INT8 copy if there is one."
                ),
            ],
            outputs=[io.String.Output("path", tooltip="The file that was written.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, checkpoint: str | None, **_: Any) -> object:
        return host.fingerprint(host.find_among, _KINDS, checkpoint)

    @classmethod
    def execute(cls, checkpoint: str, include: str, exclude: str, overwrite: bool) -> io.NodeOutput:
        source, destination = _paths(checkpoint)
        if destination.exists() and not overwrite:
            raise FileExistsError(f"{destination} exists; turn on `overwrite` to replace it")
        recipe = Recipe(host.globs(include), host.globs(exclude))
        opened = open_checkpoint(source)
        if kind := misread_kind(prepared(opened)):
            raise ValueError(
                f"{source.name} is {kind}, and ComfyUI could not load an INT8 copy of it"
            )
        result = convert(opened, destination, recipe, progress=host.progress())
        summary = f"Wrote {destination.name} with {len(result.int8_layers())} INT8 layers"
        return io.NodeOutput(str(destination), ui=ui.PreviewText(summary))
