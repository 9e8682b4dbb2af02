"""From a saved latent to audio files."""

from collections.abc import Iterator

from ...checkpoint import Checkpoint
from ...files import replacing
from ...speech.audio_files import audio_writer, check_audio_name
from ..jobs import DecodeJob
from ..latents import read_latent
from .decoder import SameSDecoder
from .files import holds_same_s

NAME = "SAME-S's"
LATENT_FORMS = [(name,) for name in ("latent_tensor", "latent", "latents", "samples")]
_CEILING = 0.977  # that of upstream's limiter


def is_in(checkpoint: Checkpoint) -> bool:
    return holds_same_s(checkpoint)


def run(job: DecodeJob) -> Iterator[str]:
    """Yields a line about each file that it has written."""
    check_audio_name(job.output)
    (latent,) = read_latent(job.latent, LATENT_FORMS)
    outputs = job.outputs(len(latent) if latent.dim() == 3 else 1)
    decoder = SameSDecoder.load(job.checkpoint, job.device, job.precision)
    with job.progress_bar(unit="frame") as progress:
        audio = decoder.decode(latent, progress=progress)
    for output, clip in zip(outputs, audio, strict=True):
        # One gain for the whole clip changes its level and nothing else.
        gain = _CEILING / max(_CEILING, clip.abs().max().item())
        with (
            replacing(output) as file,
            audio_writer(file, output, decoder.sample_rate, len(clip)) as write,
        ):
            write(clip.t() * gain)
        lowered = f", scaled by {gain:.2f} so as not to clip" if gain < 1 else ""
        yield f"{output}: {clip.shape[1] / decoder.sample_rate:.1f} s{lowered}"
