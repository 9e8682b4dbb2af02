"""Writes MLC tensor caches, from a model's tensors or of random values in given shapes."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor


def write_cache(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int = 32 << 20
) -> Path:
    """As MLC does, this stamps f32-to-bf16 on every tensor. It returns the index."""
    folder.mkdir(parents=True, exist_ok=True)
    shards: list[dict[str, object]] = []
    records: list[dict[str, object]] = []
    data = bytearray()

    def close() -> None:
        name = f"params_shard_{len(shards)}.bin"
        (folder / name).write_bytes(data)
        shard = {
            "dataPath": name,
            "format": "raw-shard",
            "nbytes": len(data),
            "records": records[:],
        }
        shards.append(shard | {"md5sum": hashlib.md5(data).hexdigest()})
        records.clear()
        data.clear()

    for name, tensor in tensors:
        stored = tensor.bfloat16() if tensor.dtype == torch.float32 else tensor
        if data and len(data) + stored.nbytes >= shard_bytes:
            close()
        dtype = str(tensor.dtype).removeprefix("torch.")
        record = {
            "name": name,
            "shape": list(tensor.shape),
            "dtype": dtype,
            "format": "f32-to-bf16",
        }
        records.append(record | {"nbytes": stored.nbytes, "byteOffset": len(data)})
        data += stored.flatten().view(torch.uint8).numpy().data
    close()
    index = folder / "ndarray-cache.json"
    index.write_text(json.dumps({"metadata": {}, "records": shards}, indent=1))
    return index


def llama_7b() -> Iterator[tuple[str, Tensor]]:
    """The language model of LLaVA-1.5-7B, which has all of its largest tensors: 13.5 GB."""
    shapes = {"lm_head": (32064, 4096), "model.embed_tokens": (32064, 4096)}
    layers = {"self_attn.qkv_proj": (12288, 4096), "self_attn.o_proj": (4096, 4096)}
    layers |= {"mlp.gate_up_proj": (22016, 4096), "mlp.down_proj": (4096, 11008)}
    shapes |= {
        f"model.layers.{i}.{name}": shape for i in range(32) for name, shape in layers.items()
    }
    values = torch.randn(32064 * 4096, dtype=torch.float16)
    for name, (n, k) in shapes.items():
        yield f"language_model.{name}.weight", values[: n * k].view(n, k)
