"""The Gaussian decoder of SAM 3D Objects."""

from .decoder import Sam3dGaussianDecoder
from .latents import StructuredLatent
from .pose import Pose
from .splats import Splats

__all__ = ["Pose", "Sam3dGaussianDecoder", "Splats", "StructuredLatent"]
