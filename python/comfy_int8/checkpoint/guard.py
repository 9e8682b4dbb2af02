"""Keeps other loaders from reading our files as noise.

Most loaders cast a tensor to float whatever its dtype, and ignore tensors that they do not expect. Given
INT8 codes they drop the scales, and raise nothing. What they all refuse is a weight of another shape. So
a layer that such a loader would get is guarded: it is stored as [N, K, 1], under a format of our own.

The rules below come from ComfyUI's loaders, and tests/comfyui/loader_sweep.py checks them against those.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from ..errors import CheckpointError
from .entries import Checkpoint, StoredWeight
from .families import family_of
from .recipes import ADAPTER


def _any_of(*patterns: str) -> re.Pattern[str]:
    """Each pattern matches from the start of any part of a tensor's name."""
    return re.compile(rf"(^|\.)({'|'.join(patterns)})")


# Layers that ComfyUI misreads in a file whose other layers it reads right.
_MISREAD_PARTS = _any_of(
    # CLIP's two towers.
    r"(?<!vision_tower\.)(text|vision)_model\.encoder\.",
    r"transformer\.resblocks\.",
    r"token_embedding\.",
    # All that an all-in-one file holds beside its diffusion model.
    r"(cond_stage_model|conditioner|text_encoders|first_stage_model)\.",
    r"(vae|audio_vae|pretransform|vocoder|duration_head|text_embedding_projection)\.",
    # Layers that a model builds from bare parameters, or that its loader splits.
    r"(ff_i|moe)\.gate\.weight$",
    r"motion_encoder\.(enc|dec)\.",
    r"decoder\.(x_embedder|proj_out)\.",
    r"pixel_blocks\.\d+\.adaLN_modulation\.",
)
# ComfyUI works out a model's sizes from the K of these, which fewer bits would hide.
_MEASURED = _any_of(
    r"(transformer_blocks\.0\.attn2\.to_k|blocks\.0\.norm1\.linear|label_emb\.0\.0)\.weight$",
    r"transformer\.layers\.0\.self_attn\.to_qkv\.weight$",
    r"down_blocks\.1\.0\.channelwise\.0\.weight$",
    r"cam_dec\.fc_t\.weight$",
)
# The text encoder's loader takes these from the first LTX-2's file, whose connectors have two blocks.
_CONNECTOR = _any_of(r"(video|audio)_embeddings_connector\.")
_LONG_CONNECTOR = "audio_embeddings_connector.transformer_1d_blocks.2.attn1.to_q.bias"
# Files that go to a loader that reads INT8, whatever else they look like.
_READ_RIGHT = _any_of(
    r"(language_model|model)\.layers\.0\.(self_attn|linear_attn)\.",  # Llama-like text encoders
    r"encoder\.block\.23\.layer\.1\.DenseReluDense\.wi\.",  # the first T5-XXL
    r"clf\.1\.weight$",  # Stable Cascade
    r"head\.modulation$",  # Wan
    r"encoder\.lyric_encoder\.",  # ACE-Step 1.5
    r"encoder\.pan_blocks\.",  # RT-DETR
    r"detector\.backbone\.",  # SAM 3
    r"backbone\.embeddings\.patch_embeddings\.",  # Depth Anything 3
    r"decoder\.transformer_blocks\.0\.scale1$",  # MiniMax H3's VAE
)
# Two text encoders that only a shape tells from their kin.
_T5_XXL = ("encoder.block.23.layer.1.DenseReluDense.wi_1.weight", (10240, 4096))
_ACE_STEP_QWEN = ("model.embed_tokens.weight", (151669, 1024))
# What the other files are, by any one name in them.
_MISREAD_FILES = {
    "a ControlNet or a model patch": _any_of(
        r"controlnet_\w+\.",
        r"control_(model|blocks|layers)\.",
        r"(zero_convs|after_proj_list|fuser)\.",
    ),
    "a model with diffusers' names": _any_of(
        r"(single_transformer_blocks|joint_transformer_blocks|down_blocks)\.",
        r"pos_embed\.proj\.",
        r"noise_refiner\.0\.attention\.norm_k\.",
    ),
    "an autoencoder, or an encoder of text, images or sound": re.compile(
        r"^(\w+\.)?((dconv_)?encoder|(geo_)?decoder|octree|vision_model)\."
    ),
}
_TIMESTEP = _any_of(
    r"\w*(time|timestep)_?(\w*_)?(embed|in\b|proj|mlp)",
    r"\w*t_embedder",
    r"(adaln_single|distilled_guidance_layer|t_block|emb_in)\.",
)


def misread_parts(names: Collection[str]) -> set[str]:
    """The tensors of a file that stay float by default, so that ComfyUI can load the rest."""
    found = set(filter(_MISREAD_PARTS.search, names))
    if not any(name.endswith(_LONG_CONNECTOR) for name in names):
        found.update(filter(_CONNECTOR.search, names))
    return found


def measured_layers(checkpoint: Checkpoint) -> set[str]:
    """Those that keep 8 bits by default, so that ComfyUI recognises the model."""
    return set() if misread_kind(checkpoint) else set(filter(_MEASURED.search, checkpoint.entries))


def misread_kind(checkpoint: Checkpoint) -> str | None:
    """What a file is, if ComfyUI has a loader for it that does not read INT8."""
    parts = misread_parts(checkpoint.entries)
    shapes = {
        name: entry.shape
        for name, entry in checkpoint.entries.items()
        if not (name in parts or checkpoint.is_extra(name))
    }
    if _ACE_STEP_QWEN in shapes.items():
        return "ACE-Step's smaller text encoder"
    is_known = (family := family_of(shapes)) and family.is_read_right
    if is_known or _T5_XXL in shapes.items() or any(map(_READ_RIGHT.search, shapes)):
        return None
    for kind, pattern in _MISREAD_FILES.items():
        if any(map(pattern.search, shapes)):
            return kind
    if any(map(_TIMESTEP.search, shapes)):  # a diffusion model under ComfyUI's own names
        return None
    convolves = (
        len(s) > 2 and n.endswith("weight") and "experts" not in n for n, s in shapes.items()
    )
    return "a model of images or sound" if any(convolves) else None


def refuse_adapters(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Their loaders log a failure and go on, so not even a guarded one would be refused."""
    if name := next(filter(ADAPTER.search, names), None):
        cause = (
            "it belongs to a LoRA or another adapter, which no loader reads as INT8. "
            "Keep it float: it works on an INT8 model as it is"
        )
        raise CheckpointError(checkpoint.path, cause, name)


def with_guards(checkpoint: Checkpoint, wanted: bool = True) -> Checkpoint:
    """The same checkpoint, with each INT8 layer that another loader would misread marked as guarded."""
    layers = checkpoint.int8_layers()
    if wanted:
        refuse_adapters(checkpoint, layers)
    # A vision tower at the top is a whole file, or else is part of a language model that is read right.
    parts = {n for n in misread_parts(checkpoint.entries) if not n.startswith("vision_model.")}
    misread = () if not wanted else layers if misread_kind(checkpoint) else parts

    def marked(name: str, layer: StoredWeight) -> StoredWeight:
        guarded = name in misread
        return replace(
            layer, guarded=guarded, converted=layer.converted or guarded != layer.guarded
        )

    changed = {name: marked(name, layer) for name, layer in layers.items()}
    return replace(checkpoint, entries={**checkpoint.entries, **changed})
