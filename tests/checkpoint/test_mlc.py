import json
import os
import shutil

import pytest
import torch
import transformers
from helpers import assert_same, relative_error
from llava import as_mlc, tiny_llava
from random_mlc import write_cache

import comfy_int8
from comfy_int8 import CheckpointError
from comfy_int8.checkpoint import open_checkpoint
from comfy_int8.cli import main
from comfy_int8.nn.loading import _named_as_in


def test_a_tiny_llava_generates_as_its_float_self_does(tmp_path):
    model = tiny_llava().half().float()
    write_cache(as_mlc(model), tmp_path / "cache", 100_000)
    assert main(["quantize", str(tmp_path / "cache"), str(tmp_path / "int8.safetensors")]) == 0
    inputs = {
        "input_ids": torch.tensor([[1, 99, 99, 99, 99, 5, 6]]),
        "pixel_values": torch.randn(1, 3, 28, 28),
    }
    for source, layers, tolerance in (
        ("cache", 0, 1e-3),
        ("int8.safetensors", 2 * 7 + 2 * 6, 0.03),
    ):
        with torch.device("meta"):
            empty = tiny_llava()
        loaded = comfy_int8.load_model(empty, tmp_path / source)
        assert sum(isinstance(m, comfy_int8.Int8Linear) for m in loaded.modules()) == layers
        with torch.inference_mode():
            tokens = loaded.generate(
                **inputs, min_new_tokens=5, max_new_tokens=5, do_sample=False, suppress_tokens=[99]
            )
            whole = inputs | {"input_ids": tokens}
            assert tokens.shape == (1, 12)
            assert relative_error(loaded(**whole).logits, model(**whole).logits) < tolerance


def test_the_real_index_without_its_shards(shared, tmp_path, capsys):
    index = shared / "data/llava_ndarray-cache.json"
    assert main(["inspect", str(index)]) == 0
    out, err = capsys.readouterr()
    assert "686 tensors" in out
    assert "none of its 155 shards" in err
    config = transformers.LlavaConfig()
    config.text_config.vocab_size = 32064
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    entries = _named_as_in(model, open_checkpoint(index)).entries
    assert {n: e.shape for n, e in entries.items()} == {
        n: t.shape for n, t in model.state_dict().items()
    }
    assert main(["quantize", str(index), str(tmp_path / "out.safetensors")]) == 1
    assert "params_shard_0.bin: this file is missing" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.fixture
def index(tmp_path):
    tensors = {f"layers.{i}.mlp.gate_up_proj.weight": torch.randn(8, 64).half() for i in range(3)}
    return write_cache(tensors.items(), tmp_path / "cache", 1000)


def test_only_float32_is_stored_as_bfloat16_and_nothing_need_be_aligned(tmp_path):
    tensors = {"odd": torch.ones(3, dtype=torch.uint8), "none": torch.ones(0, 2).half()}
    tensors |= {
        str(t): torch.tensor([1, 1.875, -2], dtype=t)
        for t in (torch.half, torch.float, torch.bfloat16)
    }
    write_cache(tensors.items(), tmp_path).rename(tmp_path / "tensor-cache.json")
    assert_same({name: e.load() for name, e in open_checkpoint(tmp_path).entries.items()}, tensors)


@pytest.mark.parametrize("command", ["inspect", "quantize"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "this file is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), "it has 1,023 bytes"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[::-1]), "it is corrupt"),
        (
            lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1"),
            "this is a Git LFS",
        ),
    ],
)
def test_a_bad_shard_is_named(index, tmp_path, capsys, command, damage, message):
    damage(index.with_name("params_shard_1.bin"))
    output = [str(tmp_path / "out.safetensors")] * (command == "quantize")
    assert main([command, str(index), *output]) == 1
    assert f"params_shard_1.bin: {message}" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [index.parent]


@pytest.mark.parametrize(
    "path", ["../x.bin", "a/../../x.bin", "..\\x.bin", "C:x.bin", "{}/x.bin", "a\0"]
)
def test_a_path_cannot_leave_the_folder(index, tmp_path, path):
    shutil.copy(index.with_name("params_shard_0.bin"), tmp_path / "x.bin")
    index.write_text(
        index.read_text().replace('"params_shard_0.bin"', json.dumps(path.format(tmp_path)))
    )
    with pytest.raises(CheckpointError, match="dataPath must be a path inside"):
        open_checkpoint(index)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("proj.weight", "proj.q_weight", "quantised already"),
        ("proj.weight", "proj.weight_shard-0", "split for several GPUs"),
        ("layers.1", "layers.0", "listed twice"),
        ('"byteOffset": 0', '"byteOffset": 2', "pass the end"),
        ('"float16"', '"float64"', "nbytes must be 4096"),
        ("raw-shard", "zip", "format must be raw-shard"),
        ("mlp.gate_up_proj", "self_attn.qkv_proj", "o_proj.weight: this tensor is missing"),
    ],
)
def test_indexes_that_are_refused(index, old, new, message):
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(index)


def test_a_shard_is_never_the_destination(index, capsys):
    report = index.with_name("params_shard_0.bin")
    assert (
        main(
            ["quantize", str(index), str(index.with_name("a.safetensors")), "--report", str(report)]
        )
        == 1
    )
    assert "would overwrite" in capsys.readouterr().err


def test_a_name_too_long_for_the_system(index):
    index.write_text(index.read_text().replace("params_shard_1", "9" * 5000))
    with pytest.raises(CheckpointError, match="missing" if os.name == "nt" else "cannot be read"):
        open_checkpoint(index)


def test_gemma_is_refused(index):
    index.with_name("mlc-chat-config.json").write_text('{"model_type": "gemma"}')
    with pytest.raises(CheckpointError, match="this is Gemma"):
        open_checkpoint(index)


def test_a_converted_file_does_not_hide_its_cache(index):
    assert main(["quantize", str(index.parent), str(index.with_name("model.safetensors"))]) == 0
    assert open_checkpoint(index.parent).path == index
