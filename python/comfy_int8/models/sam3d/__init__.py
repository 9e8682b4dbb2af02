"""The Gaussian decoder of SAM 3D Objects."""

import re

from ...checkpoint.families import FAMILIES, Family
from .decoder import SIGNATURE, Sam3dGaussianDecoder
from .latents import StructuredLatent
from .pose import Pose
from .splats import Splats

__all__ = ["Pose", "Sam3dGaussianDecoder", "Splats", "StructuredLatent"]

_QUANTIZED = re.compile(r"blocks\.\d+\.(attn\.to_(qkv|out)|mlp\.mlp\.[02])\.weight$")
FAMILIES.append(Family(SIGNATURE, lambda name, _: bool(_QUANTIZED.match(name))))
