"""SAME-S, the decoder of Stable Audio 3."""

from ...checkpoint.families import FAMILIES, Family
from .cpu_amx import CPU_AMX
from .decoder import SameSDecoder
from .files import SIGNATURE, with_same_s_decoder

__all__ = ["SameSDecoder"]

_OUTER_LAYERS = ("project_in.weight", "mapping.weight")  # quantised too, as upstream does

FAMILIES.append(
    Family(
        SIGNATURE,
        lambda name, usually: usually or name in _OUTER_LAYERS,
        always_float=("pretransform.",),  # ComfyUI's float copy, beside which ours stands
        prepare=with_same_s_decoder,
        file_format=CPU_AMX,
    )
)
