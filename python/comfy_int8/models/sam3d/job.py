"""From a saved structured latent to PLY files."""

from collections.abc import Iterator

from ...checkpoint import Checkpoint
from ...errors import CheckpointError
from ..jobs import DecodeJob
from .decoder import SIGNATURE, Sam3dGaussianDecoder
from .latents import StructuredLatent
from .pose import Pose

NAME = "SAM 3D's Gaussian decoder"


def is_in(checkpoint: Checkpoint) -> bool:
    return SIGNATURE in checkpoint.entries


def run(job: DecodeJob) -> Iterator[str]:
    """Yields a line about each file that it has written."""
    if job.output.suffix.lower() != ".ply":
        raise ValueError(f"{job.output} must end in .ply")
    latent = StructuredLatent.load(job.latent)
    pose = Pose.load(job.latent) if job.placing == "pose" else None
    if job.placing == "pose" and pose is None:
        raise CheckpointError(job.latent, "--pose needs a rotation, translation and scale in it")
    outputs = job.outputs(len(latent.coords[:, 0].unique()))
    decoder = Sam3dGaussianDecoder.load(job.checkpoint, job.device, job.precision)
    with job.progress_bar(unit_scale=True) as progress:
        splats = decoder.decode(*latent, progress=progress)
    if pose is not None:
        splats = splats.posed(pose)
    elif job.placing == "upright":
        splats = splats.upright()
    for output, item in zip(outputs, splats.unbatch(), strict=True):
        item.save_ply(output)
        yield f"{output}: {len(item.positions):,} Gaussians"
