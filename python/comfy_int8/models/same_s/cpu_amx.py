"""Reads Stable Audio 3's cpu-amx pair: a blob of arrays, and the manifest that lists them."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from ...checkpoint.entries import Checkpoint, Entry, StoredTensor, StoredWeight, finite_scale
from ...checkpoint.families import FileFormat
from ...checkpoint.raw_files import check_size, map_tensor
from ...errors import CheckpointError
from ...files import read_small, unreadable
from ...quantized import QuantizedWeight, TensorWiseINT8Layout
from .files import IS_SAME_L, TAPS, as_matrix

_SUFFIX = "_manifest.txt"
_LINE = re.compile(r"(\S+)\s+(i8|f32)((?:\s+[0-9]{1,15}){3,4})")
_DTYPES = {"i8": torch.int8, "f32": torch.float32}
_LAYERS = {
    "pre": "pre_norm",
    "qkv": "attn.to_qkv",
    "qn": "attn.q_norm",
    "kn": "attn.k_norm",
    "out": "attn.to_out",
    "ff": "ff_norm",
    "glu": "ff.glu_proj",
    "proj": "ff.proj_out",
    "conv": "mapping",
    "q": "weight",
    "b": "bias",
}


def _arrays(manifest: Path, blob: Path) -> dict[str, StoredTensor]:
    arrays, end = {}, 0
    lines = read_small(manifest).decode("utf-8-sig", "replace").splitlines()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        match = _LINE.fullmatch(line.strip())
        if match is None:
            form = "a name, i8 or f32, an offset, a count and one or two sizes"
            raise unreadable(manifest, f"line {number} is not {form}: {line[:80]!r}")
        name, dtype = match[1], _DTYPES[match[2]]
        offset, count, *shape = map(int, match[3].split())
        if name in arrays or offset != end or count != math.prod(shape):
            cause = f"line {number} must be a new array of {math.prod(shape)} values at byte {end}"
            raise CheckpointError(manifest, cause, name)
        load = partial(map_tensor, blob, offset, dtype, shape)
        arrays[name] = StoredTensor(dtype, tuple(shape), load)
        end += arrays[name].nbytes
    if "map.q" in arrays:
        raise CheckpointError(manifest, IS_SAME_L)
    check_size(blob, end, manifest)
    return arrays


def _layer(
    manifest: Path, blob: Path, name: str, arrays: Mapping[str, StoredTensor]
) -> StoredWeight:
    codes = arrays[name]
    if (
        not name.endswith(".q")
        or len(codes.shape) != 2
        or (name == "conv.q" and codes.shape[0] % TAPS)
    ):
        raise CheckpointError(manifest, "this is no matrix of SAME-S", name)
    k, n = codes.shape
    scale = Checkpoint(manifest, arrays).require(name.removesuffix("q") + "scale", n)

    outline = QuantizedWeight.zeros(TensorWiseINT8Layout(), n, k, "meta")

    def load() -> QuantizedWeight:
        w = codes.load().t()
        if name == "conv.q":
            w = as_matrix(w.unflatten(1, (-1, TAPS)))
        return QuantizedWeight(
            outline.layout, w.contiguous(), finite_scale(scale, blob, name).view(n, 1)
        )

    return StoredWeight(outline, load, converted=True)


def _manifest_of(path: Path) -> Path:
    """Takes either file of a pair."""
    return path if path.name.endswith(_SUFFIX) else path.with_name(path.stem + _SUFFIX)


def _read(path: Path) -> Checkpoint | None:
    """The decoder under the names of `files.py`. Its codes are only transposed."""
    manifest = _manifest_of(path)
    if path.suffix.lower() not in (".bin", ".txt") or not manifest.is_file():
        return None
    blob = manifest.with_name(manifest.name.removesuffix(_SUFFIX) + ".bin")
    arrays = _arrays(manifest, blob)
    entries: dict[str, Entry] = {}
    for name, array in arrays.items():
        parts = re.sub(r"^b(?=\d)", "blocks.", name).split(".")
        ours = ".".join(_LAYERS.get(part, part) for part in parts)
        if array.dtype == torch.int8:
            entries[ours] = _layer(manifest, blob, name, arrays)
        elif parts[-1] != "scale":
            entries[ours] = array
    return Checkpoint(blob, entries, {}, (blob, manifest))


CPU_AMX = FileFormat(
    f"*{_SUFFIX}", _read, lambda path: f"A cpu-amx blob needs {_manifest_of(path).name} beside it"
)
