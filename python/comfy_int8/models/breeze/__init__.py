"""Breeze-TTS-2: text in, 24 kHz speech out."""

import re

from ...checkpoint.families import FAMILIES, Family
from .files import SIGNATURE
from .tts import BreezeTTS, Speech
from .voice import Speaker, Voice

__all__ = ["BreezeTTS", "Speaker", "Speech", "Voice"]

# The layers of the published INT8 file, which its other loaders read.
_QUANTIZED = re.compile(
    r"(text_encoder|backbone_model|depth_decoder\.model)\.layers\.\d+\..*_proj\.weight$"
)
FAMILIES.append(Family(SIGNATURE, lambda name, _: bool(_QUANTIZED.match(name)), is_read_right=True))
