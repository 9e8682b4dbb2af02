"""Reads the decoders' inputs from any file of tensors."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..checkpoint import Checkpoint, StoredTensor
from ..checkpoint.reading import read_tensors
from ..errors import CheckpointError
from ..files import PathLike

MAX_VALUES = 1 << 25  # over three hours of audio, which take 4.3 GB decoded


def _stored(file: Checkpoint) -> dict[str, StoredTensor]:
    return {name: e for name, e in file.entries.items() if isinstance(e, StoredTensor)}


def _first_form(file: Checkpoint, forms: Iterable[Sequence[str]]) -> list[Tensor] | None:
    stored = _stored(file)
    names = next((form for form in forms if all(name in stored for name in form)), None)
    if names is None:
        return None
    for name in names:
        if math.prod(stored[name].shape) > MAX_VALUES:
            cause = f"its shape is {list(stored[name].shape)}, and a latent has at most {MAX_VALUES} values"
            raise CheckpointError(file.path, cause, name)
    return [stored[name].load().clone(memory_format=torch.contiguous_format) for name in names]


def read_optional(path: PathLike, forms: Sequence[Sequence[str]]) -> list[Tensor] | None:
    """Copies of the tensors of the first form, a list of names, that the file has in full."""
    return _first_form(read_tensors(path), forms)


def read_latent(path: PathLike, forms: Sequence[Sequence[str]]) -> list[Tensor]:
    """As `read_optional`, but the file must have a form. A file's only tensor may have any name."""
    file = read_tensors(path)
    names = list(_stored(file))
    lone = [names] if len(forms[0]) == len(names) == 1 else []
    tensors = _first_form(file, (*forms, *lone))
    if tensors is None:
        found = ", ".join(repr(name) for name in names[:8]) or "no tensor"
        raise CheckpointError(
            file.path, f"this latent needs {' and '.join(forms[0])}, and the file has {found}"
        )
    return tensors
