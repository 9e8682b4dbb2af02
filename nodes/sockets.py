"""The types of the links between the pack's own nodes."""

from typing import Any

from comfy_api.latest import io

Model = io.Custom("INT8_BREEZE_MODEL")
Voice = io.Custom("INT8_BREEZE_VOICE")
Speakers = io.Custom("INT8_BREEZE_SPEAKERS")
SameS = io.Custom("INT8_SAME_S_DECODER")
Sam3d = io.Custom("INT8_SAM3D_DECODER")
Slat = io.Custom("INT8_STRUCTURED_LATENT")
Pose = io.Custom("INT8_POSE")
# Core's own type, by name, so that the pack still loads in a ComfyUI that predates it.
Splat = io.Custom("SPLAT")


def model_input() -> Any:
    return Model.Input("model", tooltip="From Load Breeze TTS (INT8).")


def precision_input() -> Any:
    return io.Combo.Input(
        "precision",
        ["stored", "int8", "float"],
        tooltip="stored: as in the file. int8: quantise float layers while loading. "
        "float: compute in float32, slowly, as a reference.",
    )
