"""What `load_model` and our own models keep of a file, and what they then depend on."""

import shutil
import sys

import pytest
import torch
import transformers
from helpers import assert_same
from random_decoders import surface
from safetensors.torch import save_file
from torch import nn

from comfy_int8 import (
    BreezeTTS,
    CheckpointError,
    Int8Linear,
    Sam3dGaussianDecoder,
    SameSDecoder,
    load_model,
    quantize_model,
    save_model,
)

SPEECH = {"top_k": 5, "repetition_penalty": 1, "max_frames": 3}


def language_model(tied):
    parts = {"table": nn.Embedding(512, 256), "body": nn.Linear(256, 256)}
    model = nn.ModuleDict(parts | {"head": nn.Linear(256, 512, bias=False)})
    if tied:
        model.head.weight = model.table.weight
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("layers", ["body", "*"])
def test_a_tie_of_the_model_gives_way_to_the_file(tmp_path, device, layers):
    saved = quantize_model(language_model(tied=False), include=layers)
    save_model(saved, tmp_path / "a.safetensors")
    with torch.device(device):
        model = language_model(tied=True)
    load_model(model, tmp_path / "a.safetensors")
    assert_same(model.state_dict(), saved.state_dict())
    assert isinstance(model.head, Int8Linear) == (layers == "*")


def test_a_tie_holds_where_the_file_has_the_same_values_twice(tmp_path):
    torch.save(language_model(tied=True).state_dict(), tmp_path / "a.pt")
    model = load_model(language_model(tied=True), tmp_path / "a.pt")
    assert model.head.weight is model.table.weight


def test_two_values_for_one_shared_module_are_refused(tmp_path):
    save_model(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match=r"1\.weight: it differs from 0\.weight"):
        load_model(nn.Sequential(*[nn.Linear(2, 2)] * 2), tmp_path / "a.safetensors")


def test_a_buffer_that_only_the_file_saves_is_loaded(tmp_path):
    model = nn.Module()
    model.register_buffer("gain", torch.zeros(3), persistent=False)
    save_file({"gain": torch.ones(3)}, tmp_path / "a.safetensors")
    assert_same(load_model(model, tmp_path / "a.safetensors").gain, torch.ones(3))


def test_flan_t5_keeps_its_own_head(tmp_path):
    name, kind = "google/flan-t5-small", transformers.AutoModelForSeq2SeqLM
    save_model(quantize_model(kind.from_pretrained(name)), tmp_path / "a.safetensors")
    with torch.device("meta"):
        model = kind.from_config(transformers.AutoConfig.from_pretrained(name))
    load_model(model, tmp_path / "a.safetensors").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("translate English to German: The house is old.", return_tensors="pt")
    assert "Haus ist" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0])


def zero(path):
    """In place, which a map of the file would see."""
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_loaded_model_owns_its_memory(tmp_path, device):
    saved, path = (
        quantize_model(language_model(tied=False), include="head"),
        tmp_path / "a.safetensors",
    )
    save_model(saved, path)
    with torch.device(device):
        owner, borrower = language_model(tied=False), language_model(tied=False)
    load_model(owner, path)
    assert_same(load_model(borrower, path, mmap=True).state_dict(), saved.state_dict())
    del borrower
    zero(path)
    torch.save(owner.state_dict(), path)
    assert_same(torch.load(path.rename(tmp_path / "a.pt")), saved.state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep the old pages")
def test_mmap_copies_nothing(tmp_path):
    save_model(quantize_model(language_model(tied=False), include="head"), path := tmp_path / "a")
    model = load_model(language_model(tied=False), path, mmap=True)
    zero(path)
    assert not model.head.codes.any()


def test_breeze_owns_its_memory(tiny_breeze, tmp_path):
    def run(tts):
        voice = tts.clone(torch.linspace(0, 900, 9000).sin(), 24000, "Hi.")
        return tts.speak("Hello.", voice, **SPEECH).waveform

    folder = shutil.copytree(tiny_breeze, tmp_path / "copy")
    tts = BreezeTTS.load(folder, "cpu")
    for file in folder.rglob("*.safetensors"):
        zero(file)
    shutil.rmtree(folder)
    assert_same(run(tts), run(BreezeTTS.load(tiny_breeze, "cpu", mmap=True)))


@pytest.fixture(params=["breeze", "sam3d", "same_s"])
def ours(request):
    """How to load one of our models at a precision, and how to run it."""
    path = request.getfixturevalue(f"tiny_{request.param}")
    voxels, latent = surface(40), torch.randn(1, 256, 2)
    kind, run = {
        "breeze": (BreezeTTS, lambda m: m.speak("Hello.", **SPEECH).waveform),
        "sam3d": (Sam3dGaussianDecoder, lambda m: m.decode(*voxels).sh),
        "same_s": (SameSDecoder, lambda m: m.decode(latent)),
    }[request.param]
    return lambda precision="int8": kind.load(path, "cpu", precision), run


def test_save_model_refuses_what_load_could_not_read(ours, tmp_path):
    with pytest.raises(ValueError, match="comfy-int8 quantize"):
        save_model(ours[0](), tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_replaces_every_weight(ours, assign):
    load, run = ours
    model, other = load(), load()
    before = run(model)
    for tensor in other.state_dict().values():
        if tensor.is_floating_point():
            tensor *= 1 + torch.rand_like(tensor) / 4
    for module in other.modules():
        if hasattr(module, "rotations"):
            module.rotations = [min(rotation, 16) for rotation in module.rotations]
    model.load_state_dict(other.state_dict(), assign=assign)
    assert not torch.equal(run(other), before)
    assert_same(run(model), run(other))


def test_codes_are_never_cast(ours):
    load, run = ours
    assert_same(run(load().half()), run(load()))
    with pytest.raises(RuntimeError, match=r"is torch\.int8"):
        load("float").load_state_dict(load().state_dict(), strict=False)
