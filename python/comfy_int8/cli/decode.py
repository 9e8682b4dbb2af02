"""Decode a latent: SAM 3D's to a PLY of Gaussian splats, or Stable Audio 3's to an audio file."""

import argparse
from functools import partial

from ..checkpoint import open_checkpoint
from ..errors import CheckpointError
from ..models.jobs import DecodeJob
from ..models.sam3d import job as sam3d
from ..models.same_s import job as same_s
from .common import add_model_options, path, progress_bar

_DECODERS = (sam3d, same_s)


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
        dest="placing",
        action="store_const",
        const="pose",
        help="place splats in front of the camera, by the pose that is saved with the latent",
    )
    placing.add_argument(
        "--upright",
        dest="placing",
        action="store_const",
        const="upright",
        help="turn splats from the model's Z-up frame to the Y-down frame of ComfyUI and most viewers",
    )


def run(options: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(options.model)
    decoder = next((decoder for decoder in _DECODERS if decoder.is_in(checkpoint)), None)
    if decoder is None:
        names = " nor ".join(decoder.NAME for decoder in _DECODERS)
        raise CheckpointError(checkpoint.path, f"it holds neither {names}")
    job = DecodeJob(
        checkpoint,
        options.latent,
        options.output,
        options.device,
        options.precision,
        options.placing,
        partial(progress_bar, desc="Decoding"),
    )
    for line in decoder.run(job):
        print(f"Wrote {line}")
