"""The types of the links between the pack's own nodes."""

from typing import Any

from comfy_api.latest import io

Model = io.Custom("INT8_BREEZE_MODEL")
Voice = io.Custom("INT8_BREEZE_VOICE")
Speakers = io.Custom("INT8_BREEZE_SPEAKERS")


def model_input() -> Any:
    return Model.Input("model", tooltip="From Load Breeze TTS (INT8).")
