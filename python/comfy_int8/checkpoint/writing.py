"""Writes a checkpoint as safetensors, one entry at a time.

The safetensors library wants every tensor in memory at once, so the header is laid out here.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch

from ..errors import CheckpointError
from ..files import replacing
from ..quantized.layout import GUARDED, INNER_FORMAT
from .dialects import METADATA_KEY
from .entries import Checkpoint, Entry, StoredTensor, StoredWeight
from .safetensors_files import DTYPES

Progress = Callable[[int, int], None]  # how much is done, and the total

_ALIGNMENT = 64  # a cache line, so that mapped weights are read without split loads
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _marker_fields(layer: StoredWeight) -> dict[str, object]:
    experts = {"num_experts": layer.shape[0]} if len(layer.shape) == 3 else {}
    fields = layer.layout.to_fields() | experts
    inner = {INNER_FORMAT: fields["format"]} if layer.layout.bits < 8 else {}
    return fields | {"format": GUARDED} | inner if layer.guarded else fields


def _parts(name: str, entry: Entry) -> dict[str, StoredTensor]:
    """The tensors that an entry is stored as. A layer is loaded once, for the first of them."""
    if isinstance(entry, StoredTensor):
        return {name: entry}
    loaded: dict[str, torch.Tensor] = {}

    def part(key: str, outline: torch.Tensor) -> StoredTensor:
        def load() -> torch.Tensor:
            if not loaded:
                loaded.update(entry.load().stored())
            return loaded.pop(key).view(dtype)

        dtype = torch.float8_e4m3fn if outline.dtype == torch.uint8 else outline.dtype
        guard = (1,) * (entry.guarded and key == "weight")
        return StoredTensor(dtype, (*outline.shape, *guard), load)

    prefix = name.removesuffix("weight")
    marker = bytearray(json.dumps(_marker_fields(entry)).encode())
    return {
        **{prefix + key: part(key, outline) for key, outline in entry.outline.stored().items()},
        prefix + "comfy_quant": StoredTensor.of(torch.frombuffer(marker, dtype=torch.uint8)),
    }


def stored_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """What its file holds. They must be loaded in this order."""
    return {
        part: tensor
        for name, entry in checkpoint.entries.items()
        for part, tensor in _parts(name, entry).items()
    }


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    layers = {
        name.removesuffix("weight").removesuffix("."): _marker_fields(layer)
        for name, layer in checkpoint.int8_layers().items()
    }
    record = {METADATA_KEY: json.dumps({"format_version": "1.0", "layers": layers})}
    return {"format": "pt", **checkpoint.metadata, **(record if layers else {})}


def write_checkpoint(checkpoint: Checkpoint, path: Path, progress: Progress | None = None) -> None:
    """Replaces `path` only once the new file is whole. Progress is counted in bytes."""
    tensors = stored_tensors(checkpoint)
    header: dict[str, object] = {"__metadata__": _metadata(checkpoint)}
    offsets, total = {}, 0
    # The format allows no gaps, so tensors whose sizes keep the alignment go first.
    for name in sorted(
        tensors,
        key=lambda n: -min(_ALIGNMENT, tensors[n].nbytes & -tensors[n].nbytes or _ALIGNMENT),
    ):
        tensor = tensors[name]
        if tensor.dtype not in _DTYPE_NAMES:
            raise CheckpointError(path, f"safetensors cannot hold {tensor.dtype}", name)
        offsets[name], total = total, total + tensor.nbytes
        header[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (offsets[name], total),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)

    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        done = 0
        for name, tensor in tensors.items():
            file.seek(8 + len(text) + offsets[name])
            values = tensor.peek().cpu().contiguous()
            if tensor.nbytes:
                file.write(
                    values.view(-1)
                    .as_strided((values.numel(),), (1,))
                    .view(torch.uint8)
                    .numpy()
                    .data
                )
            done += tensor.nbytes
            if progress:
                progress(done, total)
