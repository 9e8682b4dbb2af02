"""Files with more bytes than memory, or with very many tensors."""

import json
import sys
import zipfile

import numpy as np
import psutil
import pytest
import torch
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from comfy_int8.checkpoint import open_checkpoint, raw_files
from comfy_int8.checkpoint.safetensors_files import DTYPES
from comfy_int8.cli import main


@pytest.mark.skipif(sys.platform == "win32", reason="its files are not sparse by default")
def test_a_file_larger_than_memory_opens(tmp_path, capsys):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 4096 * 4096
    header = {
        "huge": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        "last": {"dtype": "U8", "shape": [1 << 20], "data_offsets": [size, size + (1 << 20)]},
    }
    text = json.dumps(header).encode()
    with (path := tmp_path / "huge.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(size, 1)
        file.write(b"\7" * (1 << 20))
    assert main(["inspect", str(path)]) == 0
    assert "2 tensors" in capsys.readouterr().out
    assert open_checkpoint(path).entries["last"].load().unique().tolist() == [7]


@given(
    st.lists(st.tuples(st.sampled_from(list(DTYPES.values())), st.integers(0, 90_000)), max_size=8)
)
def test_tensors_come_back_wherever_the_spans_fall(tmp_path_factory, monkeypatch, kinds):
    monkeypatch.setattr(raw_files, "_SPAN_BYTES", 1 << 18)
    data = [torch.randint(2, (n * dtype.itemsize,), dtype=torch.uint8) for dtype, n in kinds]
    tensors = {
        str(i): data[i].view(dtype) if n else torch.empty(0, dtype=dtype)
        for i, (dtype, n) in enumerate(kinds)
    }
    save_file(tensors, path := tmp_path_factory.mktemp("spans") / "a.safetensors")
    entries = open_checkpoint(path).entries
    for read in ("load", "peek"):
        assert_same({name: getattr(entry, read)() for name, entry in entries.items()}, tensors)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npz"])
def test_a_files_listing_is_read_as_often_for_many_tensors_as_for_few(
    tmp_path, monkeypatch, suffix
):
    reads = []

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: reads.append(name) or real(*a, **k))

    def listings(layers):
        tensors = {f"blocks.{i}.fc.weight": torch.ones(2, 64) for i in range(layers)}
        source = tmp_path / f"{layers}{suffix}"
        writers = {".pt": torch.save, ".npz": lambda t, p: np.savez(p, **t)}
        writers.get(suffix, save_file)(tensors, source)
        reads.clear()
        assert main(["quantize", str(source), str(tmp_path / f"{layers}-int8.safetensors")]) == 0
        return len(reads)

    count(json, "loads")
    count(zipfile.ZipFile, "__init__")
    count(zipfile.ZipFile, "namelist")
    assert 0 < listings(3) == listings(40)
