"""Workflows in a real ComfyUI, over HTTP."""

import pytest
import soundfile
import torch
from helpers import assert_same
from safetensors.torch import load_file

INT8 = "model-int8-convrot.safetensors"
SAMPLING = {"seed": 7, "temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.1}


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def speaking(weights=f"tiny/{INT8}", **changes):
    options = {
        "text": "Hello there.",
        "instruction": "A calm voice.",
        "cfg_scale": 0,
        "max_frames": 6,
    }
    return {
        "load": node("Int8BreezeLoader", weights=weights, precision="stored"),
        "speak": node("Int8BreezeSpeak", model=["load", 0], **options | SAMPLING | changes),
        "save": node("SaveAudio", audio=["speak", 0], filename_prefix="speech"),
    }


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
    assert set(inputs["weights"][1]["options"]) == names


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
    result = server.result(server.submit(speaking(text=" ")))
    assert "text is empty" in result["status"]["messages"][-1][1]["exception_message"]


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
    assert server.result(server.submit(quantizing(False)))["status"]["status_str"] == "error"
    assert written.read_text() == "the user's own"
    assert "35 INT8 layers" in server.run(quantizing(True))["q"]["text"][0]
    assert_same(load_file(written), load_file(tiny_breeze / INT8))


def test_without_the_native_library(start_server):
    with start_server(native=False) as server:
        assert len(saved_audio(server, speaking())) > 0
        assert server.log().count("any name.v2/install.py") == 1
        assert "the torch back end serves its own nodes only" in server.log()


def test_the_setting_leaves_comfy_kitchen_alone(start_server):
    with start_server(COMFY_INT8_KITCHEN="0") as server:
        assert "back end serves its own nodes only" in server.log()
