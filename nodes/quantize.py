"""The node that converts a checkpoint to INT8."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io, ui

from ..python.comfy_int8.checkpoint import Recipe, convert, open_checkpoint
from ..python.comfy_int8.checkpoint.families import prepared
from ..python.comfy_int8.checkpoint.guard import misread_kind
from ..python.comfy_int8.checkpoint.recipes import parse_bits
from ..python.comfy_int8.checkpoint.report import caveats, layer_counts
from ..python.comfy_int8.ops.checks import BITS
from . import host

_KINDS = (host.BREEZE_FOLDER, host.SAM3D_FOLDER, "diffusion_models", "text_encoders", "checkpoints")


def _paths(checkpoint: str, recipe: Recipe) -> tuple[Path, Path]:
    """The source, and the file to write beside it."""
    source = host.find_among(_KINDS, checkpoint)
    stem = Path(source.name.removesuffix(".index.json")).stem
    width, *others = recipe.widths.values()
    label = "int8" if width == 8 else f"w{width}a8"
    label += "-mixed" * any(other != width for other in others)
    stem = stem if label == "int8" else stem.removesuffix("-int8-convrot")
    return source, source.with_name(f"{stem}-{label}-convrot.safetensors")


class Int8QuantizeCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = host.list_among(_KINDS) + host.list_among([host.SAM3D_FOLDER], ".ckpt")
        return io.Schema(
            node_id="Int8QuantizeCheckpoint",
            display_name="Quantize Checkpoint (INT8)",
            category=host.CATEGORY,
            search_aliases=[
                "quantise",
                "convert",
                "compress model",
                "w8a8",
                "w4a8",
                "4-bit",
                "convrot",
            ],
            description="Writes a copy of a checkpoint beside it, in INT8 or with fewer bits.",
            inputs=[
                io.Combo.Input(
                    "checkpoint",
                    list(dict.fromkeys(files)),
                    tooltip="Float, float8, or INT8 to be given fewer bits. It is not changed.",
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
                io.Combo.Input(
                    "bits",
                    [str(bits) for bits in reversed(BITS)],
                    default="8",
                    optional=True,
                    tooltip="For each weight. Fewer give a smaller file and a larger error.",
                ),
                io.String.Input(
                    "part_bits",
                    default="",
                    optional=True,
                    tooltip="Other widths for the layers that match, such as: depth_decoder=8, attn=6",
                ),
                io.Boolean.Input(
                    "embeddings",
                    default=False,
                    optional=True,
                    tooltip="Also quantise token tables and output heads, to 8 bits.",
                ),
            ],
            outputs=[io.String.Output("path", tooltip="The file that was written.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, checkpoint: str | None, **_: Any) -> object:
        return host.fingerprint(host.find_among, _KINDS, checkpoint)

    @classmethod
    def execute(
        cls,
        checkpoint: str,
        include: str,
        exclude: str,
        overwrite: bool,
        bits: str = "8",
        part_bits: str = "",
        embeddings: bool = False,
    ) -> io.NodeOutput:
        widths = parse_bits([str(bits), part_bits])
        recipe = Recipe(
            host.globs(include), host.globs(exclude), bits=widths, embeddings=embeddings
        )
        source, destination = _paths(checkpoint, recipe)
        if destination.exists() and not overwrite:
            raise FileExistsError(f"{destination} exists; turn on `overwrite` to replace it")
        opened = open_checkpoint(source)
        if kind := misread_kind(prepared(opened)):
            raise ValueError(
                f"{source.name} is {kind}, and ComfyUI could not load an INT8 copy of it"
            )
        result = convert(opened, destination, recipe, progress=host.progress())
        summary = "\n".join(
            [f"Wrote {destination.name} with {layer_counts(result)}", *caveats(result)]
        )
        return io.NodeOutput(str(destination), ui=ui.PreviewText(summary))
