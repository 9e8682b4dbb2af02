"""Reads the decoders' inputs from any file of tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..files import PathLike
from .entries import StoredTensor
from .reading import read_tensors

MAX_VALUES = 1 << 25  # over three hours of audio, which take 4.3 GB decoded
AUDIO_FORMS = [(name,) for name in ("latent_tensor", "latent", "latents", "samples")]


def read_latent(path: PathLike, forms: Sequence[Sequence[str]]) -> list[Tensor]:
    """Copies of the tensors of the first form, a list of names, that the file has in full.

    Where one tensor is wanted, a file's only one may have any name.
    """
    file = read_tensors(path)
    stored = {name: e for name, e in file.entries.items() if isinstance(e, StoredTensor)}
    lone = [list(stored)] if len(forms[0]) == len(stored) == 1 else []
    names = next((form for form in (*forms, *lone) if all(n in stored for n in form)), None)
    if names is None:
        found = ", ".join(repr(name) for name in list(stored)[:8]) or "no tensor"
        raise CheckpointError(
            file.path, f"this latent needs {' and '.join(forms[0])}, and the file has {found}"
        )
    for name in names:
        if math.prod(stored[name].shape) > MAX_VALUES:
            cause = f"its shape is {list(stored[name].shape)}, and a latent has at most {MAX_VALUES} values"
            raise CheckpointError(file.path, cause, name)
    return [stored[name].load().clone(memory_format=torch.contiguous_format) for name in names]
