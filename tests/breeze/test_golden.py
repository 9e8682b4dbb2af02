"""Breeze against the upstream outputs of a tiny checkpoint, at the tolerances published with them."""

import json

import pytest
import torch
from helpers import relative_error
from random_breeze import codec_shapes, configs, model_shapes
from safetensors.torch import load_file

from comfy_int8 import BreezeTTS
from comfy_int8.checkpoint import Recipe
from comfy_int8.checkpoint.recipes import linear_weights
from comfy_int8.models.breeze.batch import Batch, Request
from comfy_int8.models.breeze.sampling import Sampling

MODES = {
    "float": ("model.safetensors", "stored"),
    "dequant": ("model-int8-convrot.safetensors", "float"),
    "int8": ("model-int8-convrot.safetensors", "stored"),
}
CASES = [
    "plain",
    "design",
    "design_cfg",
    "clone",
    "clone_default_instruction",
    "direction_cfg",
    "eos",
    "penalty",
]


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "golden/breeze-tiny"


@pytest.fixture(scope="module")
def vectors(golden):
    return load_file(golden / "vectors.safetensors")


@pytest.fixture(scope="module")
def settings(golden):
    return json.loads((golden / "cases.json").read_bytes())


@pytest.fixture(scope="module")
def models(golden):
    return {
        mode: BreezeTTS.load(golden / "checkpoint" / file, "cpu", precision)
        for mode, (file, precision) in MODES.items()
    }


def request_for(tts, case, vectors):
    segment = lambda *words: tts.prompter.segment(case["speaker"], *words)  # noqa: E731
    reference = ()
    if case["ref_text"]:
        reference = (segment(case["ref_text"]), vectors["codec.encode.causal.codes"].long())
    prompts = (segment(case["text"], case["instruction"]), segment(case["text"]))
    rows = 1 if case["cfg_scale"] == 1 else 2
    return Request(reference, prompts[:rows], case["cfg_scale"], 0, case["max_frames"])


def assert_matches(actual, expected, mode):
    if mode == "int8":
        assert relative_error(actual, expected) < 0.06
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", MODES)
@torch.inference_mode()
def test_logits_with_the_stored_codes_fed_back(models, vectors, settings, mode, name):
    tts = models[mode]
    network, request = tts.network, request_for(tts, settings["cases"][name], vectors)
    rows = len(request.prompts)
    batch = Batch(network, Sampling(), rows, request.positions)
    batch.admit(request)
    states, depth = [batch.state], []
    for t, frame in enumerate(vectors[f"{name}.{mode}.codes"].long()):
        frames = frame.expand(rows, -1)

        def pick(logits, book, frames=frames):
            depth.append(logits)
            return frames[:, book]

        network.complete_frame(states[-1], frames[:, 0], batch.depth_cache, pick)
        x = network.embed_frames(frames)[:, None]
        states.append(network.advance(x, batch.cache, batch.starts + t))
    for array, actual in (
        ("backbone_hidden", torch.stack(states)),
        ("backbone_logits", network.head(torch.stack(states))),
        ("depth_logits", torch.stack(depth).unflatten(0, (-1, 15))),
    ):
        assert_matches(actual, vectors[f"{name}.{mode}.{array}"], mode)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", ["float", "dequant"])
def test_greedy_speech(models, vectors, settings, mode, name):
    case = settings["cases"][name]
    keys = ("text", "instruction", "speaker", "cfg_scale", "repetition_penalty", "max_frames")
    voice = case["ref_text"] and models[mode].clone(
        vectors["codec.encode.waveform"], 24000, case["ref_text"]
    )
    speech = models[mode].speak(**{key: case[key] for key in keys}, voice=voice, temperature=0)
    assert speech.codes.tolist() == vectors[f"{name}.{mode}.codes"].tolist()
    if f"{name}.{mode}.waveform" in vectors:
        expected = vectors[f"{name}.{mode}.waveform"]
        torch.testing.assert_close(speech.waveform, expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("mode", MODES)
def test_text_encoder(models, vectors, mode):
    states = models[mode].network.text_encoder.states(vectors["text.ids"].tolist())
    assert_matches(states, vectors[f"text.{mode}.states"], mode)


def test_codec_decoder(models, vectors):
    decoder = models["float"].decoder
    for codes, waveform in (
        ("decode.codes", "decode.waveform"),
        ("long.codes", "long.oneshot_tail"),
    ):
        actual = decoder(vectors[f"codec.{codes}"].long())[-7680:]
        torch.testing.assert_close(actual, vectors[f"codec.{waveform}"], rtol=0, atol=5e-5)


def test_codec_encoder(models, vectors):
    encoder, clip = models["float"].encoder(), vectors["codec.encode.waveform"]
    torch.testing.assert_close(
        encoder.latent(clip), vectors["codec.encode.causal.latent"], rtol=0, atol=5e-5
    )
    assert encoder(clip).tolist() == vectors["codec.encode.causal.codes"].tolist()


def test_sampling_probabilities(vectors, settings):
    seen = torch.zeros(68, dtype=torch.bool).index_fill(0, vectors["sampling.history"].long(), True)
    for options, expected in zip(settings["sampling"], vectors["sampling.probs"], strict=True):
        sampling = Sampling(**options)
        logits = sampling.penalize(vectors["sampling.logits"], seen)
        logits[64:67] = -torch.inf
        torch.testing.assert_close(sampling.probabilities(logits), expected, rtol=1e-5, atol=0)


def test_quantising_while_loading_gives_upstreams_codes(golden, models):
    ours = BreezeTTS.load(golden / "checkpoint/model.safetensors", "cpu", "int8").state_dict()
    for name, theirs in models["int8"].state_dict().items():
        if theirs.dtype == torch.int8:  # a value on a rounding tie may fall either way
            steps = (ours[name].int() - theirs).abs()
            assert steps.max() <= 1
            assert steps.float().mean() < 2e-3
        else:
            torch.testing.assert_close(ours[name], theirs, rtol=1e-5, atol=0)


@pytest.fixture(scope="module")
def real_shapes(shared):
    lines = (shared / "golden/breeze-real-config/tensors.tsv").read_text().splitlines()[1:]
    rows = [line.split("\t") for line in lines]
    return {name: tuple(map(int, filter(None, shape.split("x")))) for _, name, shape, *_ in rows}


def test_the_full_size_random_model_has_the_real_shapes(real_shapes):
    model, codec = configs(full=True)
    shapes = dict([*model_shapes(model), *codec_shapes(codec, 2048)])
    assert shapes.items() <= real_shapes.items()
    unused = ("codec_model.", "encoder.quantizer.", "decoder.quantizer.")
    assert all(name.startswith(unused) for name in real_shapes.keys() - shapes.keys())


def test_the_recipe_picks_the_published_layers(shared, real_shapes):
    report = json.loads((shared / "data/breeze_quantization_report_int8_convrot.json").read_bytes())
    chosen = Recipe().choose(real_shapes, linear_weights(real_shapes))
    assert {name: layout.convrot_groupsize for name, layout in chosen.items()} == {
        layer["tensor"]: layer["group_size"] for layer in report["per_tensor"]
    }
