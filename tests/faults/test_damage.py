import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import run_python

from comfy_int8.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
HERE = Path(__file__).parent


def test_every_reader_survives_damage(tmp_path):
    count = os.environ.get("COMFY_INT8_FUZZ_INPUTS", "350")
    done = subprocess.run(
        [sys.executable, HERE / "fuzz.py", "all", count, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert all(refused > int(count) / 10 for refused, _ in json.loads(done.stdout).values())


def test_input_past_a_limit_is_refused_without_being_read(tmp_path):
    for name in ("tensor-cache.json", "w_manifest.txt"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(1 << 33)
    huge = (1 << 27, 4)
    with zipfile.ZipFile(
        tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        for name in ("coords", "feats"):
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(
                    member, np.broadcast_to(np.uint8(0), huge if name == "coords" else (1, 8))
                )
    torch.save(
        dict.fromkeys(("coords", "feats"), torch.zeros(1).expand(huge)), tmp_path / "expanded.pt"
    )
    program = """
import pytest, torch, fuzz, comfy_int8
from comfy_int8.checkpoint import open_checkpoint
fuzz.cap_memory(200 << 20)
for read, given, limit in [
    (open_checkpoint, "tensor-cache.json", "at most 16 MB"),
    (open_checkpoint, "w_manifest.txt", "at most 16 MB"),
    (comfy_int8.StructuredLatent.load, "bomb.npz", "at most 33554432 values"),
    (comfy_int8.StructuredLatent.load, "expanded.pt", "at most 33554432 values"),
    (lambda path: open_checkpoint(path).entries["feats"].load(), "expanded.pt", "does not hold its values"),
    (lambda x: comfy_int8.StructuredLatent.checked(x, x), torch.zeros(2**20 + 1, 3), "to 1048576 voxels"),
]:
    with pytest.raises(ValueError, match=limit):
        read(given)
"""
    run_python(program, cwd=tmp_path, PYTHONPATH=str(HERE))


def test_the_wrong_model_is_named(tiny_sam3d, tiny_same_s, tiny_breeze, tmp_path, capsys):
    torch.save(torch.zeros(1, 256, 1), latent := tmp_path / "audio.pt")
    for words, message in [
        (["decode", tiny_breeze / "model.safetensors", latent, "a.wav"], "holds neither"),
        (["decode", latent, tiny_same_s, "a.wav"], "holds neither"),
        (["decode", tiny_sam3d, latent, "a.ply"], "needs coords and feats"),
        (["decode", tiny_sam3d, latent, "a.wav"], "must end in .ply"),
        (["decode", tiny_same_s, tiny_sam3d, "a.wav"], "needs latent_tensor"),
        (["speak", tiny_sam3d, "Hi.", "-o", "a.wav"], "not Breeze"),
    ]:
        assert main([*map(str, words[:-1]), str(tmp_path / words[-1])]) == 1
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [latent]
