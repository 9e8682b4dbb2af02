"""The Breeze-TTS-2 nodes."""

from typing import Any

from comfy.model_management import intermediate_device
from comfy_api.latest import io

from ..python.comfy_int8 import BreezeTTS, Speech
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


def _generation_inputs() -> list[Any]:
    """The settings of every node that speaks, named as the arguments of `BreezeTTS.speak`."""
    return [
        io.Int.Input(
            "seed",
            default=42,
            min=0,
            max=2**64 - 1,
            control_after_generate=True,
            tooltip="The same seed and settings give the same speech.",
        ),
        io.Float.Input(
            "cfg_scale",
            default=0,
            min=0,
            max=20,
            step=0.1,
            tooltip="How strongly to follow an instruction. 1 turns guidance off, and 0 chooses: "
            "4 with an instruction, else 1.",
        ),
        io.Float.Input(
            "temperature",
            default=0.9,
            min=0,
            max=2,
            step=0.05,
            advanced=True,
            tooltip="Higher is more varied. 0 always takes the likeliest code.",
        ),
        io.Int.Input(
            "top_k",
            default=50,
            min=0,
            max=4096,
            advanced=True,
            tooltip="Sample among this many codes. 0 allows all.",
        ),
        io.Float.Input(
            "top_p",
            default=1,
            min=0,
            max=1,
            step=0.01,
            advanced=True,
            tooltip="Sample among the likeliest codes whose probabilities add up to this.",
        ),
        io.Float.Input(
            "repetition_penalty",
            default=1.1,
            min=0.5,
            max=3,
            step=0.01,
            advanced=True,
            tooltip="Above 1, sounds that have occurred become less likely.",
        ),
        io.Int.Input(
            "max_frames",
            default=0,
            min=0,
            max=2047,
            advanced=True,
            tooltip="Cut the speech off after this many frames of 80 ms. 0 cuts nothing off.",
        ),
    ]


def _generation_options(cfg_scale: float, max_frames: int, **others: Any) -> dict[str, Any]:
    """A widget cannot be empty, so 0 stands for None."""
    return {
        "cfg_scale": cfg_scale or None,
        "max_frames": max_frames or None,
        "progress": host.progress(),
        **others,
    }


def _audio(speech: Speech) -> dict[str, Any]:
    waveform = speech.waveform[None, None].to(intermediate_device())
    return {"waveform": waveform, "sample_rate": speech.sample_rate}


class Int8BreezeSpeak(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeSpeak",
            display_name="Breeze Speak",
            category=host.CATEGORY,
            description="Turns English or Chinese text into speech.",
            inputs=[
                Model.Input("model", tooltip="From Load Breeze TTS (INT8)."),
                io.String.Input(
                    "text",
                    multiline=True,
                    default="",
                    tooltip="What to say. It may hold events: (laugh), (sigh), [笑], [叹气].",
                ),
                io.String.Input(
                    "instruction",
                    multiline=True,
                    default="",
                    tooltip="A description of the voice or of its manner. May be empty.",
                ),
                *_generation_inputs(),
            ],
            outputs=[io.Audio.Output("audio")],
        )

    @classmethod
    def execute(cls, model: host.Managed[BreezeTTS], text: str, **options: Any) -> io.NodeOutput:
        tts = model.ready(model.model.working_bytes())
        return io.NodeOutput(_audio(tts.speak(text, **_generation_options(**options))))


NODES = [Int8BreezeLoader, Int8BreezeSpeak]
