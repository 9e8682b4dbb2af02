"""Decode a latent: SAM 3D's to a PLY of Gaussian splats, or Stable Audio 3's to an audio file."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.latents import AUDIO_FORMS, read_latent
from ..checkpoint.recipes import SAM3D_SIGNATURE
from ..checkpoint.same_s import holds_same_s
from ..errors import CheckpointError
from ..files import check_destination, replacing
from ..models.sam3d import Pose, Sam3dGaussianDecoder, StructuredLatent
from ..models.same_s import SameSDecoder
from .audio_files import audio_writer, check_audio_name
from .common import add_model_options, path, progress_bar

_CEILING = 0.977  # that of upstream's limiter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path, help="the decoder's weights, float or INT8")
    parser.add_argument("latent", type=path, help="a .latent, .safetensors, .pt, .npz or .npy file")
    parser.add_argument(
        "output",
        type=path,
        help="a .ply, .wav, .flac, .mp3 or .ogg file; a batch gives NAME-0, NAME-1 and so on",
    )
    add_model_options(parser)
    placing = parser.add_mutually_exclusive_group()
    placing.add_argument(
        "--pose",
        action="store_true",
        help="place splats in front of the camera, by the pose that is saved with the latent",
    )
    placing.add_argument(
        "--upright",
        action="store_true",
        help="turn splats from the model's Z-up frame to the Y-down frame of ComfyUI and most viewers",
    )


def _outputs(output: Path, count: int, inputs: Iterable[Path]) -> list[Path]:
    names = (
        [output.with_stem(f"{output.stem}-{i}") for i in range(count)] if count > 1 else [output]
    )
    for name in names:
        check_destination(name, inputs)
    return names


def _decode_splats(checkpoint: Checkpoint, options: argparse.Namespace) -> None:
    if options.output.suffix.lower() != ".ply":
        raise ValueError(f"{options.output} must end in .ply")
    latent = StructuredLatent.load(options.latent)
    pose = Pose.load(options.latent) if options.pose else None
    if options.pose and pose is None:
        raise CheckpointError(
            options.latent, "--pose needs a rotation, translation and scale in it"
        )
    count = len(latent.coords[:, 0].unique())
    outputs = _outputs(options.output, count, [*checkpoint.files, options.latent])
    decoder = Sam3dGaussianDecoder.load(checkpoint, options.device, options.precision)
    with progress_bar(desc="Decoding", unit_scale=True) as progress:
        splats = decoder.decode(*latent, progress=progress)
    if pose is not None:
        splats = splats.posed(pose)
    elif options.upright:
        splats = splats.upright()
    for output, item in zip(outputs, splats.unbatch(), strict=True):
        item.save_ply(output)
        print(f"Wrote {output}: {len(item.positions):,} Gaussians")


def _decode_audio(checkpoint: Checkpoint, options: argparse.Namespace) -> None:
    check_audio_name(options.output)
    (latent,) = read_latent(options.latent, AUDIO_FORMS)
    count = len(latent) if latent.dim() == 3 else 1
    outputs = _outputs(options.output, count, [*checkpoint.files, options.latent])
    decoder = SameSDecoder.load(checkpoint, options.device, options.precision)
    with progress_bar(desc="Decoding", unit="frame") as progress:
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
        print(f"Wrote {output}: {clip.shape[1] / decoder.sample_rate:.1f} s{lowered}")


def run(options: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(options.model)
    if SAM3D_SIGNATURE in checkpoint.entries:
        _decode_splats(checkpoint, options)
    elif holds_same_s(checkpoint):
        _decode_audio(checkpoint, options)
    else:
        raise CheckpointError(
            checkpoint.path, "it holds neither SAM 3D's Gaussian decoder nor SAME-S's"
        )
