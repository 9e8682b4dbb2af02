"""Finds SAME-S's decoder in any file that holds it, and gives it one set of names.

They are those of upstream's MLX export. Under the names of the PyTorch checkpoint, ComfyUI would take
an INT8 file for a VAE and cast the codes without their scales.
"""

import re
from dataclasses import replace

import torch
from torch import Tensor

from ...checkpoint import Checkpoint, Entry, StoredTensor
from ...errors import CheckpointError

SIGNATURE = "blocks.0.ff.glu_proj.weight"
TAPS = 3
IS_SAME_L = "this is SAME-L, and only SAME-S is read; it decodes the same latents"

_PREFIX = r"(pretransform\.(model\.)?)?"
_AUTOENCODER = re.compile(_PREFIX + r"(encoder|decoder|bottleneck)\.")
_RESAMPLER = _PREFIX + r"decoder\.layers\.3\."
_OUTER_NAMES = {
    _PREFIX + r"bottleneck\.(?=running_std$)": "",
    _PREFIX + r"decoder\.layers\.1\.": "project_in.",
    _RESAMPLER + r"(?=new_tokens$|mapping\.)": "",
    _RESAMPLER + r"transformers\.(?!\d+\.rope\.)": "blocks.",
}
_INNER_NAMES = {"self_attn.": "attn.", "ff.ff.0.proj.": "ff.glu_proj.", "ff.ff.2.": "ff.proj_out."}
_OURS = re.compile(r"running_std$|new_tokens$|(project_in|mapping|blocks\.\d+)\.")


def as_matrix(convolution: Tensor) -> Tensor:
    """[outputs, channels, taps] as a matrix that multiplies consecutive rows of channels."""
    return convolution.transpose(1, 2).flatten(1)


def _our_name(name: str) -> str | None:
    for pattern, ours in _OUTER_NAMES.items():
        if match := re.match(pattern, name):
            name = ours + name[match.end() :]
            for theirs, inner in _INNER_NAMES.items():
                name = name.replace(theirs, inner)
            return name
    return None


def _decoder_entries(checkpoint: Checkpoint) -> dict[str, Entry]:
    if SIGNATURE in checkpoint.entries:
        return {name: entry for name, entry in checkpoint.entries.items() if _OURS.match(name)}
    return {ours: entry for name, entry in checkpoint.entries.items() if (ours := _our_name(name))}


def _mapping(decoder: Checkpoint) -> Entry:
    """The last convolution as a matrix, with its weight norm folded in."""
    stored = decoder.entries.get("mapping.weight")
    if stored and len(stored.shape) == 2:
        return stored
    direction = decoder.require(
        "mapping.weight" if stored else "mapping.weight_v", None, None, None
    )
    n, channels, taps = direction.shape
    if taps != TAPS:
        cause = IS_SAME_L if taps == 1 else f"it has {taps} taps, and the model needs {TAPS}"
        raise CheckpointError(decoder.path, cause, "mapping.weight")
    gain = None if stored else decoder.require("mapping.weight_g", n, 1, 1)

    def load() -> Tensor:
        w = direction.load_as(torch.float32)
        if gain:
            w = w * (gain.load_as(torch.float32) / w.norm(dim=(1, 2), keepdim=True))
        return as_matrix(w)

    return StoredTensor(torch.float32, (n, channels * taps), load)


def holds_same_s(checkpoint: Checkpoint) -> bool:
    return SIGNATURE in _decoder_entries(checkpoint)


def same_s_decoder(checkpoint: Checkpoint) -> Checkpoint:
    """The decoder's tensors alone."""
    entries = _decoder_entries(checkpoint)
    if SIGNATURE not in entries:
        raise CheckpointError(checkpoint.path, "it holds no SAME-S decoder")
    entries["mapping.weight"] = _mapping(replace(checkpoint, entries=entries))
    kept = {name: e for name, e in entries.items() if not name.startswith("mapping.weight_")}
    return replace(checkpoint, entries=kept)


def with_same_s_decoder(checkpoint: Checkpoint) -> Checkpoint:
    """What to quantise: the decoder of an autoencoder, or all of a larger model and then its decoder."""
    if not holds_same_s(checkpoint):
        return checkpoint
    alone = all(_AUTOENCODER.match(n) or checkpoint.is_extra(n) for n in checkpoint.entries)
    try:
        decoder = same_s_decoder(checkpoint)
    except CheckpointError as error:
        if alone or error.cause != IS_SAME_L:
            raise
        return checkpoint
    return (
        decoder if alone else replace(checkpoint, entries={**checkpoint.entries, **decoder.entries})
    )
