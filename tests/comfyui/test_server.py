"""Workflows in a real ComfyUI, over HTTP."""

import json
import re
import subprocess

import pytest
import soundfile
import torch
from helpers import ROOT, assert_same, relative_error
from hub import stand_in_hub
from safetensors.torch import load_file, save_file
from workflows import INT8, SAMPLING, failure, node, speaking, working_nodes

from comfy_int8 import Speaker, Voice
from comfy_int8.checkpoint import open_checkpoint
from comfy_int8.models.breeze.download import FOLDER, WEIGHTS
from comfy_int8.speech.clips import read_clip


def saved_audio(server, workflow):
    (file,) = server.run(workflow)["save"]["audio"]
    samples, rate = soundfile.read(server.base / "output" / file["filename"], dtype="float32")
    assert rate == 24000
    return torch.from_numpy(samples)


@pytest.mark.parametrize("folder", ["tiny", "extra"])
def test_the_saved_audio_is_what_python_gives(server, tts, folder):
    expected = tts.speak(
        "Hello there.", instruction="A calm voice.", max_frames=6, **SAMPLING
    ).waveform
    assert expected.abs().max() > 0.01
    actual = saved_audio(server, speaking(f"{folder}/{INT8}"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2**-14)  # the file has 16 bits
    assert "back end serves all INT8 models" in server.log()


def test_only_weights_are_listed(server):
    inputs = server.call("/object_info/Int8BreezeLoader")["Int8BreezeLoader"]["input"]["required"]
    names = {
        f"{folder}/{file}" for folder in ("tiny", "extra") for file in (INT8, "model.safetensors")
    }
    assert set(inputs["weights"][1]["options"]) == names | {f"{FOLDER}/{name}" for name in WEIGHTS}


def test_an_interruption_and_an_unloading_change_nothing(server):
    before = saved_audio(server, speaking(seed=8))
    # Greedy speech from these weights never ends by itself.
    job = server.submit(speaking(temperature=0, repetition_penalty=0.5, max_frames=1900))
    server.wait_for(lambda: server.call("/queue")["queue_running"])
    result = server.wait_for(
        lambda: server.call("/interrupt", {}) or server.call(f"/history/{job}").get(job)
    )
    assert result["status"]["messages"][-1][0] == "execution_interrupted"
    server.call("/free", {"unload_models": True, "free_memory": True})
    assert_same(saved_audio(server, speaking(seed=8)), before)


def test_an_error_reaches_the_user(server):
    assert "text is empty" in failure(server, speaking(text=" "))


def test_the_quantize_node(server, tiny_breeze):
    def quantizing(overwrite):
        options = {"include": "", "exclude": "", "overwrite": overwrite}
        return {
            "q": node(
                "Int8QuantizeCheckpoint", checkpoint="breezetts2/tiny/model.safetensors", **options
            )
        }

    written = server.base / "models/breezetts2/tiny" / INT8
    written.unlink()
    written.write_text("the user's own")
    assert "turn on `overwrite`" in failure(server, quantizing(False))
    assert written.read_text() == "the user's own"
    assert "35 INT8 layers" in server.run(quantizing(True))["q"]["text"][0]
    assert_same(load_file(written), load_file(tiny_breeze / INT8))


def test_a_float8_text_encoder_is_quantised_by_the_node(server):
    folder = server.base / "models/text_encoders"
    folder.mkdir(exist_ok=True)
    layer, w = "model.layers.0.self_attn.q_proj", torch.randn(64, 64).to(torch.float8_e4m3fn)
    marks = {"scaled_fp8": w[0, :0].clone(), f"{layer}.scale_weight": torch.tensor(0.5)}
    save_file({f"{layer}.weight": w, **marks}, folder / "llm.safetensors")
    options = {"include": "", "exclude": "", "overwrite": False}
    server.run(
        {"q": node("Int8QuantizeCheckpoint", checkpoint="text_encoders/llm.safetensors", **options)}
    )
    (written,) = open_checkpoint(folder / "llm-int8-convrot.safetensors").entries.values()
    assert not written.guarded
    assert relative_error(written.load_as(torch.float32), w.float() / 2) < 0.01


def test_the_node_gives_an_int8_breeze_fewer_bits_and_it_speaks(server):
    options = {"include": "", "exclude": "", "overwrite": True, "embeddings": True}
    options |= {"bits": "4", "part_bits": "depth_decoder = 8, text_encoder=6"}
    quantize = node("Int8QuantizeCheckpoint", checkpoint=f"breezetts2/tiny/{INT8}", **options)
    (summary,) = server.run({"q": quantize})["q"]["text"]
    name = "model-w4a8-mixed-convrot.safetensors"
    assert re.search(rf"{name} with \d+ 4-bit and \d+ 6-bit and \d+ INT8 layers", summary)
    assert len(saved_audio(server, speaking(f"tiny/{name}"))) > 0
    (server.base / "models/breezetts2/tiny" / name).unlink()


def test_without_the_native_library(start_server):
    with start_server(native=False) as server:
        assert len(saved_audio(server, speaking())) > 0
        assert server.log().count("any name.v2/install.py") == 1
        assert "the torch back end serves its own nodes only" in server.log()


def test_downloading_and_the_setting_that_leaves_comfy_kitchen_alone(start_server, tiny_breeze):
    with (
        stand_in_hub(tiny_breeze) as hub,
        start_server(COMFY_INT8_KITCHEN="0", HF_ENDPOINT=hub.url) as server,
    ):
        assert "back end serves its own nodes only" in server.log()
        weights = f"{FOLDER}/{WEIGHTS[0]}"
        assert "Non-Commercial" in failure(server, speaking(weights))
        assert not hub.fetched
        assert_same(
            saved_audio(server, speaking(weights, download=True)), saved_audio(server, speaking())
        )
        assert len(hub.fetched) == len(hub.files)


def test_clone_save_load_and_dialogue(server, tts):
    clip = server.base / "input/clip.wav"
    soundfile.write(clip, torch.linspace(0, 2000, 44100).sin().expand(2, -1).T.numpy() / 2, 44100)
    voice = tts.clone(*read_clip(clip), "Hi.")

    def cloning(name):
        return {
            "load": speaking()["load"],
            "clip": node("LoadAudio", audio="clip.wav"),
            "clone": node(
                "Int8BreezeClone", model=["load", 0], audio=["clip", 0], transcript="Hi."
            ),
            "keep": node("Int8BreezeSaveVoice", voice=["clone", 0], name=name),
        }

    assert "plain file name" in failure(server, cloning("../outside"))
    saved = [server.run(cloning(name))["keep"]["text"][0] for name in ("安", "安.safetensors")]
    assert saved == ["安.safetensors", "安 (2).safetensors"]
    assert_same(Voice.load(server.base / "models/breeze_voices" / saved[0]).codes, voice.codes)

    script, options = "ann: Hello.\nBob: Yes.", {"pause": 0.2, "max_frames": 3, **SAMPLING}
    workflow = speaking() | {
        "voice": node("Int8BreezeLoadVoice", name=saved[0]),
        "ann": node(
            "Int8BreezeSpeaker", name="Ann", instruction="", cfg_scale=0, voice=["voice", 0]
        ),
        "bob": node(
            "Int8BreezeSpeaker", name="Bob", instruction="Low.", cfg_scale=2, speakers=["ann", 0]
        ),
        "speak": node(
            "Int8BreezeDialogue",
            model=["load", 0],
            speakers=["bob", 0],
            script=script,
            cfg_scale=0,
            **options,
        ),
        "srt": node("PreviewAny", source=["speak", 1]),
    }
    expected = tts.speak(
        script, speakers={"Ann": Speaker(voice), "Bob": Speaker(None, "Low.", 2)}, **options
    )
    torch.testing.assert_close(
        saved_audio(server, workflow), expected.waveform, rtol=0, atol=2**-14
    )
    assert server.run(workflow)["srt"]["text"] == [expected.srt()]


def test_every_node_has_aliases_tooltips_and_a_help_page(server):
    ours = {
        name: info for name, info in server.call("/object_info").items() if name.startswith("Int8")
    }
    assert set(ours) == {page.stem for page in (ROOT / "web/docs").iterdir()}
    assert "text to speech" in ours["Int8BreezeSpeak"]["search_aliases"]
    for name, info in ours.items():
        assert info["search_aliases"], name
        page = (ROOT / f"web/docs/{name}.md").read_text()
        for field, (_, details) in (
            item
            for group in info["input"].values()
            for item in group.items()
            if isinstance(item[1], list) and len(item[1]) == 2
        ):
            assert details["tooltip"]
            assert f"`{field}`" in page, name


@pytest.mark.parametrize(
    "file", sorted((ROOT / "example_workflows").glob("*.json")), ids=lambda f: f.stem
)
def test_the_examples_fit_the_nodes(server, file):
    for saved in working_nodes(json.loads(file.read_bytes())):
        (info,) = server.call(f"/object_info/{saved['type']}").values()
        if saved["type"].startswith("Int8"):
            widgets = []
            for kind, details in (
                info["input"][group][name]
                for group in ("required", "optional")
                for name in info["input_order"].get(group, ())
            ):
                types = {
                    "INT": int,
                    "FLOAT": int | float,
                    "BOOLEAN": bool,
                    "STRING": str,
                    "COMBO": str,
                }
                widgets += [types[kind]] if kind in types else []
                widgets += [str] if details.get("control_after_generate") else []
            assert all(
                isinstance(*pair)
                for pair in zip(saved.get("widgets_values", []), widgets, strict=True)
            )


def test_on_a_mac_our_models_stay_on_the_cpu(comfyui):
    script = """
import runpy, sys, torch
from comfy.cli_args import args
args.cpu = True
import comfy.model_management as memory
memory.get_torch_device = memory.unet_offload_device = lambda: torch.device("mps")
patcher = runpy.run_path(sys.argv[1])["Managed"](torch.nn.Linear(1, 1)).patcher
print(patcher.load_device, patcher.offload_device)
"""
    command = [comfyui[1], "-c", script, ROOT / "nodes/host.py"]
    assert subprocess.check_output(command, cwd=comfyui[0], text=True).split()[-2:] == ["cpu"] * 2
