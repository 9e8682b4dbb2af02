"""The nodes that make, save and load voices."""

import itertools
import re
from typing import Any

from comfy_api.latest import io, ui

from ..python.comfy_int8 import BreezeTTS, Voice, transcribe
from . import host, sockets

_ENCODER_BYTES = 2 << 30  # for the longest clip


def _clip_input() -> Any:
    return io.Audio.Input("audio", tooltip="One person speaking clearly, for up to 60 seconds.")


class Int8BreezeClone(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeClone",
            display_name="Breeze Clone Voice",
            category=host.CATEGORY,
            search_aliases=["text to speech", "tts", "voice cloning", "reference audio"],
            description="Makes a voice from a clip. Clone a voice only with its owner's consent.",
            inputs=[
                sockets.model_input(),
                _clip_input(),
                io.String.Input(
                    "transcript",
                    multiline=True,
                    default="",
                    tooltip="The clip's exact words. Transcribe (Whisper) can supply them.",
                ),
            ],
            outputs=[sockets.Voice.Output("voice", tooltip="For Breeze Speak or Breeze Speaker.")],
        )

    @classmethod
    def execute(
        cls, model: host.Managed[BreezeTTS], audio: dict[str, Any], transcript: str
    ) -> io.NodeOutput:
        tts = model.ready(_ENCODER_BYTES)
        return io.NodeOutput(tts.clone(audio["waveform"], audio["sample_rate"], transcript))


class Int8Transcribe(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8Transcribe",
            display_name="Transcribe (Whisper)",
            category=host.CATEGORY,
            search_aliases=["speech to text", "asr", "speech recognition", "audio to text"],
            description="Writes down a clip's words. The model is fetched from Hugging Face on first use.",
            inputs=[
                _clip_input(),
                io.Combo.Input(
                    "whisper",
                    [
                        f"openai/whisper-{size}"
                        for size in ("small", "base", "tiny", "large-v3-turbo")
                    ],
                    tooltip="Larger models hear better, and take longer.",
                ),
            ],
            outputs=[io.String.Output("transcript", tooltip="For Breeze Clone Voice.")],
        )

    @classmethod
    def execute(cls, audio: dict[str, Any], whisper: str) -> io.NodeOutput:
        text = transcribe(audio["waveform"], audio["sample_rate"], whisper)
        return io.NodeOutput(text, ui=ui.PreviewText(text))


class Int8BreezeSaveVoice(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeSaveVoice",
            display_name="Save Breeze Voice",
            category=host.CATEGORY,
            search_aliases=["tts", "export voice"],
            description=f"Saves a voice in models/{host.VOICE_FOLDER}.",
            inputs=[
                sockets.Voice.Input("voice", tooltip="From Breeze Clone Voice."),
                io.String.Input(
                    "name",
                    default="voice",
                    tooltip="The file's name. If another voice has it, a number is added.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, voice: Voice, name: str) -> io.NodeOutput:
        name = name.strip().removesuffix(".safetensors")
        if not re.fullmatch(r'[^.<>:"/\\|?*\x00-\x1f][^<>:"/\\|?*\x00-\x1f]{0,59}', name):
            raise ValueError(f"name must be a plain file name of up to 60 characters, got {name!r}")
        folder = host.first_folder(host.VOICE_FOLDER)
        names = itertools.chain([name], (f"{name} ({i})" for i in itertools.count(2)))
        path = next(path for one in names if not (path := folder / f"{one}.safetensors").exists())
        voice.save(path)
        return io.NodeOutput(ui=ui.PreviewText(path.name))


class Int8BreezeLoadVoice(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeLoadVoice",
            display_name="Load Breeze Voice",
            category=host.CATEGORY,
            search_aliases=["tts", "import voice"],
            description=f"Loads a voice from models/{host.VOICE_FOLDER}.",
            inputs=[
                io.Combo.Input(
                    "name",
                    host.list_checkpoints(host.VOICE_FOLDER),
                    tooltip="A saved voice. Press R to refresh the list.",
                )
            ],
            outputs=[sockets.Voice.Output("voice", tooltip="For Breeze Speak or Breeze Speaker.")],
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None) -> object:
        return host.fingerprint(host.find_model, host.VOICE_FOLDER, name)

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(Voice.load(host.find_model(host.VOICE_FOLDER, name)))


NODES = [Int8BreezeClone, Int8Transcribe, Int8BreezeSaveVoice, Int8BreezeLoadVoice]
