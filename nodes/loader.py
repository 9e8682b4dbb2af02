"""The node that loads Breeze-TTS-2, and downloads it when asked."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..python.comfy_int8 import BreezeTTS
from ..python.comfy_int8.models.breeze import download as hub
from ..python.comfy_int8.models.weights import Precision
from . import host, sockets

_PUBLISHED = [f"{hub.FOLDER}/{name}" for name in hub.WEIGHTS]


def _find(weights: str, download: bool) -> Path:
    try:
        path = host.find_model(host.BREEZE_FOLDER, weights)
    except FileNotFoundError:
        if weights not in _PUBLISHED:
            raise
        if not download:
            raise FileNotFoundError(
                f"{weights} is not here yet. Turn on `download` to fetch it (5 to 8 GB). {hub.LICENCE}"
            ) from None
        path = host.first_folder(host.BREEZE_FOLDER) / weights
    if download and path.name in hub.WEIGHTS:
        hub.download(path.parent, path.name, host.progress())
    return path


class Int8BreezeLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeLoader",
            display_name="Load Breeze TTS (INT8)",
            category=host.CATEGORY,
            search_aliases=["text to speech", "tts", "speech model"],
            description=f"Loads Breeze-TTS-2 from models/breezetts2. {hub.LICENCE}",
            inputs=[
                io.Combo.Input(
                    "weights",
                    list(dict.fromkeys(host.list_checkpoints(host.BREEZE_FOLDER) + _PUBLISHED)),
                    tooltip="Any Breeze weights file. Of the published ones, int8-convrot is the fastest.",
                ),
                sockets.precision_input(),
                io.Boolean.Input(
                    "download",
                    default=False,
                    label_on="yes (non-commercial licence)",
                    label_off="no",
                    tooltip=f"Fetch missing files from Hugging Face. {hub.LICENCE}",
                ),
            ],
            outputs=[sockets.Model.Output("model", tooltip="For the other Breeze nodes.")],
        )

    @classmethod
    def fingerprint_inputs(cls, weights: str | None, **_: Any) -> object:
        return host.fingerprint(host.find_model, host.BREEZE_FOLDER, weights)

    @classmethod
    def execute(cls, weights: str, precision: Precision, download: bool) -> io.NodeOutput:
        return io.NodeOutput(
            host.Managed(BreezeTTS.load(_find(weights, download), "cpu", precision, mmap=True))
        )
