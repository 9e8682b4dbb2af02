"""Reads an MLC tensor cache, under the names of the Hugging Face checkpoint that it was made from."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from pathlib import Path, PureWindowsPath

import torch
from torch import Tensor

from ..config import Config
from ..errors import CheckpointError
from .entries import Checkpoint, StoredTensor
from .raw_files import check_size, map_tensor
from .safetensors_files import DTYPES

INDEX_NAMES = ("tensor-cache.json", "ndarray-cache.json")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_IS_GEMMA = (
    "this is Gemma, whose norms MLC stores plus 1; convert its Hugging Face checkpoint instead"
)
_UNREAD = {
    r"\.pre_feedforward_layernorm\.": _IS_GEMMA,
    r"\.q_(weight|scale)$": "this model is quantised already; use its unquantised cache, such as q0f16",
    r"_shard-\d+$": "this model is split for several GPUs; use a cache that is not pre-sharded",
}
_FUSED = re.compile(r"(.*)(self_attn\.qkv_proj|mlp\.gate_up_proj)\.(weight|bias)")


@dataclass(frozen=True)
class _Shard:
    index: Path
    path: Path
    size: int
    md5: str | None

    @classmethod
    def of(cls, record: Config) -> "_Shard":
        name = record.text("dataPath")
        # Windows' rules cover the others', so an index means the same on every system.
        relative = PureWindowsPath(name)
        if relative.anchor or ".." in relative.parts or not name.isprintable():
            raise record.error("dataPath", "a path inside the index's folder")
        record.choice("format", "raw-shard")
        md5 = record.text("md5sum").lower() if "md5sum" in record else None
        path = record.path.parent.joinpath(*relative.parts)
        return cls(record.path, path, record.integer("nbytes", 0), md5)

    def verify(self) -> None:
        check_size(self.path, self.size, self.index)
        if self.md5 is not None:
            data = map_tensor(self.path, 0, torch.uint8, (self.size,)).numpy()
            if hashlib.md5(data.data, usedforsecurity=False).hexdigest() != self.md5:
                cause = (
                    f"it is corrupt: its MD5 is not the one in {self.index.name}; download it again"
                )
                raise CheckpointError(self.path, cause)


def _tensors(shard: _Shard, records: list[Config]) -> Iterator[tuple[str, StoredTensor]]:
    verify = cache(shard.verify)

    def load(
        offset: int, stored: torch.dtype, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        verify()
        return map_tensor(shard.path, offset, stored, shape).to(dtype)

    end = 0
    for record in sorted(
        records, key=lambda r: (r.integer("byteOffset", 0), r.integer("nbytes", 0))
    ):
        name, shape = record.text("name"), tuple(record.integers("shape", 0))
        for pattern, cause in _UNREAD.items():
            if re.search(pattern, name):
                raise CheckpointError(shard.index, cause, name)
        if record.text("dtype") not in _DTYPES:
            raise record.error("dtype", f"one of {', '.join(_DTYPES)}")
        stored = dtype = _DTYPES[record.text("dtype")]
        # The writer stamps this format on every tensor, but it changes only float32.
        if record.choice("format", "raw", "f32-to-bf16") != "raw" and dtype == torch.float32:
            stored = torch.bfloat16
        offset, size = record.integer("byteOffset", 0), math.prod(shape) * stored.itemsize
        if record.integer("nbytes", 0) != size:
            raise record.error("nbytes", f"{size} for {name}, whose shape is {list(shape)}")
        if not end <= offset <= shard.size - size:
            cause = f"its bytes overlap another tensor's, or pass the end of {shard.path.name}"
            raise CheckpointError(shard.index, cause, name)
        end = offset + size
        yield name, StoredTensor(dtype, shape, partial(load, offset, stored, shape, dtype))


def _rows(load: Callable[[], Tensor], start: int, stop: int) -> Tensor:
    return load()[start:stop]


def _unfused(index: Path, name: str, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    tensor, match = tensors[name], _FUSED.fullmatch(name)
    if match is None:
        return {name: tensor}
    layer, fused, kind = match.groups()
    rows = tensor.shape[0] if tensor.shape else 0
    if fused == "mlp.gate_up_proj":
        parts = {"mlp.gate_proj": rows // 2, "mlp.up_proj": rows // 2}
    else:
        # With grouped-query attention the three differ: the queries are as wide as o_proj's input.
        out = Checkpoint(index, tensors).require(f"{layer}self_attn.o_proj.weight", None, None)
        keys = (rows - out.shape[1]) // 2
        parts = {
            "self_attn.q_proj": out.shape[1],
            "self_attn.k_proj": keys,
            "self_attn.v_proj": keys,
        }
    if sum(parts.values()) != rows or min(parts.values()) < 1:
        raise CheckpointError(index, f"its {rows} rows do not split into {', '.join(parts)}", name)
    return {
        f"{layer}{part}.{kind}": StoredTensor(
            tensor.dtype,
            (stop - start, *tensor.shape[1:]),
            partial(_rows, tensor.load, start, stop),
        )
        for part, (start, stop) in zip(
            parts, pairwise(accumulate(parts.values(), initial=0)), strict=True
        )
    }


def _by_name(index: Path, items: Iterator[tuple[str, StoredTensor]]) -> dict[str, StoredTensor]:
    named: dict[str, StoredTensor] = {}
    for name, tensor in items:
        if named.setdefault(name, tensor) is not tensor:
            raise CheckpointError(index, "it is listed twice", name)
    return named


def read_mlc_cache(index: Path) -> Checkpoint:
    """An index without any shard can be listed. A shard's checksum is verified at its first use."""
    listing, chat = Config.read(index), index.with_name("mlc-chat-config.json")
    if "records" not in listing:
        raise CheckpointError(index, "it is no index of an MLC cache or of safetensors shards")
    if chat.is_file() and "gemma" in str(Config.read(chat).values.get("model_type")):
        raise CheckpointError(index, _IS_GEMMA)
    shards = [
        (_Shard.of(record), record.sections("records")) for record in listing.sections("records")
    ]
    stored = _by_name(index, (item for shard in shards for item in _tensors(*shard)))
    split = (item for name in stored for item in _unfused(index, name, stored).items())
    files = [shard.path for shard, _ in shards]
    if any(file.exists() for file in files):
        for shard, _ in shards:
            check_size(shard.path, shard.size, index)
    return Checkpoint(index, _by_name(index, split), {}, (index, *files))
