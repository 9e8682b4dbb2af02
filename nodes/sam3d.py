"""The nodes that decode SAM 3D's structured latents to Gaussian splats."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from comfy_api.latest import Types, io
from torch.nn.utils.rnn import pad_sequence

from ..python.comfy_int8 import Pose, Sam3dGaussianDecoder, StructuredLatent
from ..python.comfy_int8.models.weights import Precision
from . import host, sockets

_WORKING_BYTES = 3 << 29


class Int8Sam3dLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8Sam3dLoader",
            display_name="Load SAM 3D Decoder (INT8)",
            category=host.CATEGORY,
            search_aliases=["image to 3d", "sam3d", "sam 3d objects", "gaussian splat"],
            description=f"Loads SAM 3D Objects' Gaussian decoder from models/{host.SAM3D_FOLDER}.",
            inputs=[
                io.Combo.Input(
                    "weights",
                    host.list_checkpoints(host.SAM3D_FOLDER, ".ckpt"),
                    tooltip="slat_decoder_gs gives 32 Gaussians a voxel, and slat_decoder_gs_4 gives 4.",
                ),
                sockets.precision_input(),
            ],
            outputs=[sockets.Sam3d.Output("decoder", tooltip="For SAM 3D Decode.")],
        )

    @classmethod
    def fingerprint_inputs(cls, weights: str | None, **_: Any) -> object:
        return host.fingerprint(host.find_model, host.SAM3D_FOLDER, weights)

    @classmethod
    def execute(cls, weights: str, precision: Precision) -> io.NodeOutput:
        path = host.find_model(host.SAM3D_FOLDER, weights)
        return io.NodeOutput(host.Managed(Sam3dGaussianDecoder.load(path, "cpu", precision)))


class Int8LoadStructuredLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8LoadStructuredLatent",
            display_name="Load Structured Latent",
            category=host.CATEGORY,
            search_aliases=["image to 3d", "sam3d", "slat", "load pose"],
            description="Reads the voxels and features of a SAM 3D latent. No code in the file is run.",
            inputs=[
                io.String.Input(
                    "path",
                    default="slat.pt",
                    tooltip="A .pt, .npz or .safetensors file in the input folder, or the path that "
                    "SAM3DGenerateSLAT gives.",
                ),
            ],
            outputs=[
                sockets.Slat.Output("latent", tooltip="For SAM 3D Decode."),
                sockets.Pose.Output(
                    "pose", tooltip="Where the photograph shows the object, if the file says."
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, path: str | None) -> object:
        return host.fingerprint(host.find_data, path)

    @classmethod
    def execute(cls, path: str) -> io.NodeOutput:
        file = host.find_data(path)
        # The pose is read when it is used, so that a bad one cannot stop a workflow that needs none.
        return io.NodeOutput(StructuredLatent.load(file), partial(Pose.load, file))


class Int8Sam3dDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8Sam3dDecode",
            display_name="SAM 3D Decode",
            category=host.CATEGORY,
            search_aliases=["image to 3d", "sam3d", "gaussian splat", "decode slat"],
            description="Decodes a structured latent to Gaussian splats, for ComfyUI's own splat nodes.",
            inputs=[
                sockets.Sam3d.Input("decoder", tooltip="From Load SAM 3D Decoder (INT8)."),
                sockets.Slat.Input("latent", tooltip="From Load Structured Latent."),
                sockets.Pose.Input(
                    "pose",
                    optional=True,
                    tooltip="Places the object as in the photograph. Without a pose it stands upright "
                    "at the origin.",
                ),
            ],
            outputs=[sockets.Splat.Output("splat", tooltip="For ComfyUI's own splat nodes.")],
        )

    @classmethod
    def execute(
        cls,
        decoder: host.Managed[Sam3dGaussianDecoder],
        latent: StructuredLatent,
        pose: Callable[[], Pose | None] = lambda: None,
    ) -> io.NodeOutput:
        if not hasattr(Types, "SPLAT"):
            raise RuntimeError("this ComfyUI has no splat nodes; update it to 0.23 or later")
        place = pose()
        model = decoder.ready(_WORKING_BYTES + 4096 * len(latent.coords))
        splats = model.decode(*latent, progress=host.progress())
        items = (splats.upright() if place is None else splats.posed(place)).unbatch()
        padded = [
            host.as_result(pad_sequence([getattr(item, name) for item in items], batch_first=True))
            for name in ("positions", "scales", "rotations", "opacities", "sh")
        ]
        counts = [len(item.positions) for item in items]
        uneven = host.as_result(torch.tensor(counts)) if len(set(counts)) > 1 else None
        return io.NodeOutput(Types.SPLAT(*padded, uneven))


NODES = [Int8Sam3dLoader, Int8LoadStructuredLatent, Int8Sam3dDecode]
