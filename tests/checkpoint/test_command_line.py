import json
import os
from pathlib import Path

import pytest
import torch
from helpers import assert_same, relative_error, run_python
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from comfy_int8.checkpoint import Recipe, convert, open_checkpoint
from comfy_int8.cli import main


@pytest.fixture
def tensors():
    return {
        "layers.0.mlp.up.weight": torch.randn(33, 512).bfloat16(),
        "layers.0.mlp.up.bias": torch.randn(33).half(),
        "layers.0.attn.q.weight": torch.randn(64, 192).to(torch.float8_e4m3fn),
        "layers.0.norm.weight": torch.randn(7, dtype=torch.float64),
        "embed_tokens.weight": torch.randn(9, 256),
        "steps": torch.tensor(3),
        "mask": torch.ones(3, dtype=torch.bool),
        "nothing": torch.zeros(0, 4),
    }


@pytest.fixture
def source(tmp_path, tensors):
    save_file(tensors, tmp_path / "model.safetensors", {"author": "模型"})
    return tmp_path / "model.safetensors"


@pytest.fixture
def shards(tmp_path, tensors):
    folder = tmp_path / "sharded 模型"
    folder.mkdir()
    places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def run(*words):
    return main([str(word) for word in words])


def test_quantize_writes_comfyuis_format(tmp_path, source, tensors, capsys):
    out, report = tmp_path / "new/out.safetensors", tmp_path / "report.json"
    assert run("quantize", source, out, "--report", report) == 0
    assert "100%" in capsys.readouterr().err
    written, metadata = load_file(out), safe_open(out, "pt").metadata()
    assert metadata["author"] == "模型"
    header = json.loads(metadata["_quantization_metadata"])["layers"]
    rows = {row["tensor"]: row for row in json.loads(report.read_text())["per_tensor"]}
    for layer, rotation in (("layers.0.mlp.up", 256), ("layers.0.attn.q", 64)):
        w = tensors.pop(f"{layer}.weight").float()
        stored = (written.pop(f"{layer}.weight"), written.pop(f"{layer}.weight_scale"))
        assert_same(stored, torch.ops.int8.quantize(w, rotation))
        fields = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": rotation}
        assert (
            json.loads(bytes(written.pop(f"{layer}.comfy_quant").tolist()))
            == fields
            == header[layer]
        )
        back, row = torch.ops.int8.dequantize(*stored, rotation), rows[f"{layer}.weight"]
        assert row["rel_l2"] == pytest.approx(relative_error(back, w), rel=1e-4)
        assert row["mean_abs_err"] == pytest.approx((back - w).abs().mean().item(), rel=1e-4)
        cosine = torch.cosine_similarity(back.double().flatten(), w.double().flatten(), 0)
        assert row["cosine"] == pytest.approx(cosine.item(), abs=1e-7)
    assert_same(written, tensors)


def test_the_report_has_the_published_keys(tmp_path, source, shared):
    run("quantize", source, tmp_path / "out.safetensors", "--report", tmp_path / "report.json")
    ours = json.loads((tmp_path / "report.json").read_bytes())
    theirs = json.loads((shared / "data/breeze_quantization_report_int8_convrot.json").read_bytes())
    assert (list(ours), list(ours["per_tensor"][0])) == (
        list(theirs),
        list(theirs["per_tensor"][0]),
    )


@pytest.mark.parametrize(
    "name", ["", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_shards_give_the_same_tensors(tmp_path, source, shards, name):
    assert run("quantize", source, tmp_path / "a.safetensors") == 0
    assert run("quantize", shards / name, tmp_path / "b.safetensors") == 0
    assert_same(load_file(tmp_path / "b.safetensors"), load_file(tmp_path / "a.safetensors"))


def test_a_missing_or_escaping_shard_is_named(shards, capsys):
    (shards / "model-00002-of-00002.safetensors").unlink()
    assert run("inspect", shards) == 1
    assert "00002-of-00002.safetensors: there is no such file" in capsys.readouterr().err
    (shards / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../x.safetensors"}}'
    )
    assert run("inspect", shards) == 1
    assert "no file of this folder" in capsys.readouterr().err


def test_never_over_the_source(tmp_path, source, shards, capsys):
    # On Windows, making a symbolic link needs a privilege.
    (os.link if os.name == "nt" else os.symlink)(source, tmp_path / "soft.safetensors")
    os.link(source, tmp_path / "hard.safetensors")
    out = tmp_path / "out.safetensors"
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    for words in [
        (source, source),
        (source, tmp_path / "soft.safetensors"),
        (source, tmp_path / "hard.safetensors"),
        (shards, shards / "model-00001-of-00002.safetensors"),
        (source, out, "--report", source),
        (source, out, "--report", out),
    ]:
        assert run("quantize", *words) == 1
        assert "would overwrite" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path, source):
    out = tmp_path / "out.safetensors"
    out.write_text("old")

    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(open_checkpoint(source), out, Recipe(), progress=interrupt)
    assert out.read_text() == "old"
    assert set(tmp_path.iterdir()) == {source, out}


def test_quantising_nothing_is_an_error(tmp_path, source, capsys):
    once, twice = tmp_path / "once.safetensors", tmp_path / "twice.safetensors"
    assert run("quantize", source, once, "--exclude", "layers") == 1
    assert run("quantize", source, once) == 0
    assert run("quantize", once, twice) == 1
    assert capsys.readouterr().err.count("nothing to quantise") == 2
    assert not twice.exists()


def test_a_weight_that_is_not_finite_is_named(tmp_path, tensors, capsys):
    tensors["layers.0.mlp.up.weight"][3, 3] = torch.inf
    save_file(tensors, tmp_path / "bad.safetensors")
    assert run("quantize", tmp_path / "bad.safetensors", tmp_path / "out.safetensors") == 1
    assert "bad.safetensors: layers.0.mlp.up.weight: it holds NaN" in capsys.readouterr().err


def test_inspect(tmp_path, source, capsys):
    out = tmp_path / "out.safetensors"
    run("quantize", source, out, "--include", "mlp", "--scale-groupsize", 128)
    capsys.readouterr()
    assert run("inspect", out) == 0
    assert "8 tensors, 1 INT8 layers" in capsys.readouterr().out
    assert run("inspect", out, "--json") == 0
    assert json.loads(capsys.readouterr().out)["layers.0.mlp.up.weight"] == {
        "kind": "INT8, ConvRot 256, a scale per 128 inputs",
        "shape": [33, 512],
        "bytes": 33 * (512 + 16),
    }


def test_the_demo_runs_a_real_model(tmp_path, capsys):
    assert run("demo", "--output", tmp_path) == 0
    answers = [line for line in capsys.readouterr().out.splitlines() if "tokens/s" in line]
    assert ["Paris" in answer for answer in answers] == [True, True]
    assert len(open_checkpoint(tmp_path / "model-int8-convrot.safetensors").int8_layers()) == 211


@pytest.mark.parametrize("taken", ["out.safetensors", "report.json"])
def test_a_file_is_replaced_only_when_asked(tmp_path, source, capsys, taken):
    (tmp_path / taken).write_text("the user's own")
    words = ("quantize", source, tmp_path / "out.safetensors", "--report", tmp_path / "report.json")
    assert run(*words) == 1
    assert f"{taken} exists; give --overwrite" in capsys.readouterr().err
    assert (tmp_path / taken).read_text() == "the user's own"
    assert run(*words, "--overwrite") == 0
    assert (tmp_path / taken).stat().st_size > 100


def test_a_pipe_whose_encoding_lacks_the_letters_of_a_path(tmp_path, source):
    words = ["quantize", str(source), str(tmp_path / "模型.safetensors")]
    program = f"import sys, comfy_int8.cli as c; sys.exit(c.main({words!a}))"
    assert "\\u6a21\\u578b.safetensors" in run_python(program, PYTHONIOENCODING="cp1252").stdout


def test_converting_onto_a_mapped_file_works_or_is_refused_before_any_work(tmp_path, source):
    out, steps = tmp_path / "out.safetensors", []
    save_file({"old": torch.ones(1 << 20)}, out)
    mapped = open_checkpoint(out).entries["old"].load()
    try:
        convert(open_checkpoint(source), out, Recipe(), progress=lambda *_: steps.append(1))
    except PermissionError as error:  # on Windows
        refusal = str(error)
        assert ("is in use" in refusal, steps) == (True, [])
    else:
        assert open_checkpoint(out).int8_layers()
    assert mapped.sum() == 1 << 20


@pytest.mark.parametrize("can_be_renamed", [True, False])
def test_a_finished_file_survives_a_destination_that_cannot_be_replaced(
    tmp_path, source, monkeypatch, can_be_renamed
):
    out, replace = tmp_path / "out.safetensors", Path.replace
    out.write_text("old")

    def as_on_windows(self, target):
        if self != target and (
            (target == out and out.exists()) or (self == out and not can_be_renamed)
        ):
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    assert run("quantize", source, out, "--overwrite") == (not can_be_renamed)
    result = out if can_be_renamed else tmp_path / "out-new-1.safetensors"
    assert open_checkpoint(result).int8_layers()
    assert set(tmp_path.iterdir()) == {source, out, result}
