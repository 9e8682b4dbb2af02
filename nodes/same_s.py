"""The nodes that decode Stable Audio 3's latents."""

from typing import Any

from comfy_api.latest import io

from ..python.comfy_int8 import SameSDecoder
from ..python.comfy_int8.models.weights import Precision
from . import host, sockets

_KINDS = ("vae", "checkpoints")
_WORKING_BYTES = 3 << 29


class Int8SameSLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8SameSLoader",
            display_name="Load SAME-S Decoder (INT8)",
            category=host.CATEGORY,
            search_aliases=["stable audio", "text to music", "audio vae"],
            description="Loads Stable Audio 3's decoder from models/vae or models/checkpoints.",
            inputs=[
                io.Combo.Input(
                    "weights",
                    host.list_among(_KINDS, ".bin", ".ckpt"),
                    tooltip="A Stable Audio 3 Small checkpoint, SAME-S alone, or the cpu-amx .bin file.",
                ),
                sockets.precision_input(),
            ],
            outputs=[sockets.SameS.Output("decoder", tooltip="For SAME-S Decode Audio.")],
        )

    @classmethod
    def fingerprint_inputs(cls, weights: str | None, **_: Any) -> object:
        return host.fingerprint(host.find_among, _KINDS, weights)

    @classmethod
    def execute(cls, weights: str, precision: Precision) -> io.NodeOutput:
        path = host.find_among(_KINDS, weights)
        return io.NodeOutput(host.Managed(SameSDecoder.load(path, "cpu", precision)))


class Int8SameSDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8SameSDecode",
            display_name="SAME-S Decode Audio",
            category=host.CATEGORY,
            search_aliases=["stable audio", "text to music", "vae decode audio", "latent to audio"],
            description="Takes the place of VAE Decode Audio in a Stable Audio 3 workflow.",
            inputs=[
                io.Latent.Input("samples", tooltip="From the sampler."),
                sockets.SameS.Input("decoder", tooltip="From Load SAME-S Decoder (INT8)."),
            ],
            outputs=[io.Audio.Output("audio", tooltip="Stereo, at 44.1 kHz.")],
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], decoder: host.Managed[SameSDecoder]) -> io.NodeOutput:
        latent = samples["samples"]
        latent = latent.unbind()[-1] if latent.is_nested else latent
        audio = decoder.ready(_WORKING_BYTES).decode(latent, progress=host.progress())
        audio /= (5 * audio.std((1, 2), keepdim=True)).clamp(min=1)  # VAE Decode Audio's loudness
        rate = samples.get("sample_rate", SameSDecoder.sample_rate)
        return io.NodeOutput({"waveform": host.as_result(audio), "sample_rate": rate})


NODES = [Int8SameSLoader, Int8SameSDecode]
