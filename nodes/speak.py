"""The nodes that speak."""

from typing import Any

from comfy.model_management import intermediate_device
from comfy_api.latest import io

from ..python.comfy_int8 import BreezeTTS, Speaker, Voice
from . import host, sockets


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
            "max_chars",
            default=600,
            min=20,
            max=2000,
            advanced=True,
            tooltip="A long text is spoken in pieces of whole sentences, up to this long.",
        ),
        io.Int.Input(
            "max_frames",
            default=0,
            min=0,
            max=2047,
            advanced=True,
            tooltip="Cut each piece off after this many frames of 80 ms. 0 cuts nothing off.",
        ),
    ]


def _options(cfg_scale: float, max_frames: int, **others: Any) -> dict[str, Any]:
    """A widget cannot be empty, so 0 stands for None."""
    return {
        "cfg_scale": cfg_scale or None,
        "max_frames": max_frames or None,
        "progress": host.progress(),
        **others,
    }


def _outputs() -> list[Any]:
    return [
        io.Audio.Output("audio", tooltip="Mono, at 24 kHz."),
        io.String.Output("subtitles", tooltip="When each piece is spoken, as SRT."),
    ]


def _speak(model: host.Managed[BreezeTTS], text: str, **options: Any) -> io.NodeOutput:
    speech = model.ready(model.model.working_bytes()).speak(text, **_options(**options))
    waveform = speech.waveform[None, None].to(intermediate_device())
    return io.NodeOutput({"waveform": waveform, "sample_rate": speech.sample_rate}, speech.srt())


def _voice_inputs() -> list[Any]:
    return [
        io.String.Input(
            "instruction",
            multiline=True,
            default="",
            tooltip="A description of the voice or, with a cloned voice, of its manner. May be empty.",
        ),
        sockets.Voice.Input("voice", optional=True, tooltip="A cloned or saved voice to speak in."),
    ]


class Int8BreezeSpeak(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeSpeak",
            display_name="Breeze Speak",
            category=host.CATEGORY,
            search_aliases=[
                "text to speech",
                "tts",
                "speech synthesis",
                "narrate",
                "read aloud",
                "voice design",
            ],
            description="Turns English or Chinese text of any length into speech.",
            inputs=[
                sockets.model_input(),
                io.String.Input(
                    "text",
                    multiline=True,
                    default="",
                    tooltip="What to say. It may hold events: (laugh), (sigh), [笑], [叹气].",
                ),
                *_voice_inputs(),
                *_generation_inputs(),
            ],
            outputs=_outputs(),
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return _speak(**inputs)


class Int8BreezeSpeaker(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeSpeaker",
            display_name="Breeze Speaker",
            category=host.CATEGORY,
            search_aliases=["text to speech", "tts", "character", "cast"],
            description="Adds one speaker to a dialogue. Chain as many as the script has.",
            inputs=[
                io.String.Input(
                    "name", default="", tooltip="As in the script, in any letter case."
                ),
                *_voice_inputs(),
                io.Float.Input(
                    "cfg_scale",
                    default=0,
                    min=0,
                    max=20,
                    step=0.1,
                    tooltip="This speaker's guidance. 0 takes the dialogue's.",
                ),
                sockets.Speakers.Input("speakers", optional=True, tooltip="The speakers so far."),
            ],
            outputs=[sockets.Speakers.Output("speakers", tooltip="Those speakers and this one.")],
        )

    @classmethod
    def execute(
        cls,
        name: str,
        instruction: str,
        cfg_scale: float,
        voice: Voice | None = None,
        speakers: dict[str, Speaker] | None = None,
    ) -> io.NodeOutput:
        speakers, name = speakers or {}, name.strip()
        if not name or name in speakers:
            raise ValueError(f"each speaker needs a name of its own, got {name!r}")
        return io.NodeOutput({**speakers, name: Speaker(voice, instruction, cfg_scale or None)})


class Int8BreezeDialogue(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8BreezeDialogue",
            display_name="Breeze Dialogue",
            category=host.CATEGORY,
            search_aliases=["text to speech", "tts", "conversation", "podcast", "multi speaker"],
            description="Speaks a script, with each speaker in a voice of its own.",
            inputs=[
                sockets.model_input(),
                sockets.Speakers.Input("speakers", tooltip="From a chain of Breeze Speaker nodes."),
                io.String.Input(
                    "script",
                    multiline=True,
                    default="",
                    tooltip="Lines of the form 'Name: words', or a JSON list of speaker and text.",
                ),
                io.Float.Input(
                    "pause", default=0.3, min=0, max=10, step=0.05, tooltip="Seconds between turns."
                ),
                *_generation_inputs(),
            ],
            outputs=_outputs(),
        )

    @classmethod
    def execute(cls, script: str, **inputs: Any) -> io.NodeOutput:
        return _speak(text=script, **inputs)


NODES = [Int8BreezeSpeak, Int8BreezeSpeaker, Int8BreezeDialogue]
