"""The Breeze-TTS-2 nodes."""

from typing import Any

from comfy_api.latest import io

from ..python.comfy_int8 import BreezeTTS
from ..python.comfy_int8.models.weights import Precision
from . import host

Model = io.Custom("INT8_BREEZE_MODEL")


class Int8BreezeLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeLoader",
            display_name="Load Breeze TTS (INT8)",
            category=host.CATEGORY,
            description="Loads Breeze-TTS-2 from models/breezetts2. Its weights are for non-commercial use.",
            inputs=[
                io.Combo.Input(
                    "weights",
                    host.list_checkpoints(host.BREEZE_FOLDER),
                    tooltip="Any Breeze weights file. The one named int8-convrot is the fastest.",
                ),
                io.Combo.Input(
                    "precision",
                    ["stored", "int8", "float"],
                    tooltip="stored: as in the file. int8: quantise float layers while loading. "
                    "float: compute in float32, slowly, as a reference.",
                ),
            ],
            outputs=[Model.Output("model")],
        )

    @classmethod
    def fingerprint_inputs(cls, weights: str, **_: Any) -> tuple[int, int]:
        return host.fingerprint(host.find_model(host.BREEZE_FOLDER, weights))

    @classmethod
    def execute(cls, weights: str, precision: Precision) -> io.NodeOutput:
        path = host.find_model(host.BREEZE_FOLDER, weights)
        return io.NodeOutput(host.Managed(BreezeTTS.load(path, "cpu", precision)))


NODES = [Int8BreezeLoader]
