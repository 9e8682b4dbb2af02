"""Breeze on a tiny random checkpoint. With `top_k=5` it never ends by itself."""

import json
import shutil

import pytest
import torch
from helpers import assert_same, relative_error
from plain_breeze import PlainBreeze
from safetensors.torch import load_file, save_file

from comfy_int8 import BreezeTTS, CheckpointError, Speaker, Voice
from comfy_int8.cli import main
from comfy_int8.models.breeze import pieces, scheduler
from comfy_int8.models.breeze.batch import Batch
from comfy_int8.models.breeze.codec_decoder import CodecStream
from comfy_int8.models.breeze.sampling import Sampling
from comfy_int8.models.projection import frozen
from comfy_int8.models.transformer import Transformer

TEXT = " ".join(f"Sentence {'number ' * (i % 4)}{i} is here." for i in range(9))
ENDLESS = {"top_k": 5, "repetition_penalty": 1.0}


@pytest.fixture(scope="module")
def voice(tts):
    return tts.clone(torch.linspace(0, 900, 20000).sin(), 24000, "A short clip.")


@pytest.fixture
def admitted(monkeypatch):
    """Each request, as it enters a batch."""
    requests, admit = [], Batch.admit
    monkeypatch.setattr(Batch, "admit", lambda self, one: requests.append(one) or admit(self, one))
    return requests


def test_agrees_with_a_plain_implementation(tiny_breeze):
    tts = BreezeTTS.load(tiny_breeze / "model.safetensors", "cpu")
    plain = PlainBreeze(tiny_breeze / "model.safetensors", torch.float64)
    plain.start(tts.network.embed_segment(tts.prompter.segment("S0", "Hello.")))
    speech = tts.speak("Hello.", temperature=0, repetition_penalty=1, max_frames=6)
    assert_same(speech.codes, torch.stack([plain.frame() for _ in range(6)]))
    assert (speech.waveform.shape, speech.sample_rate) == ((6 * 1920,), 24000)
    assert not speech.waveform.is_inference()


def stack_calls(stack):
    """Checks a stack against its layers one by one, and says how often `_gated_layers` ran."""
    x, starts = torch.randn(2, 9, stack.sizes.hidden), torch.tensor([0, 0])
    with torch.profiler.profile() as profile:
        y = stack(x)
    assert_same(y, Transformer.bound(stack, stack.new_cache(2, 9))(x, starts))
    return sum(event.name == "int8::_gated_layers" for event in profile.events())


@pytest.mark.parametrize("file", ["model.safetensors", "model-int8-convrot.safetensors"])
def test_a_stack_in_one_call_equals_its_layers_one_by_one(native, tiny_breeze, file):
    tts = BreezeTTS.load(tiny_breeze / file, "cpu")
    for stack in (tts.network.backbone, tts.network.depth.transformer, tts.decoder.transformer):
        assert stack_calls(stack) == 1


@pytest.mark.parametrize("change", ["bias", "window", "rope", "gain", "eps"])
def test_a_stack_with_an_unlike_layer_runs_one_by_one(tiny_breeze, change):
    stack = BreezeTTS.load(tiny_breeze, "cpu").network.backbone
    layer, ones = stack.layers[-1], frozen(torch.ones(stack.sizes.hidden) / 2)
    if change == "bias":
        layer.down.bias = ones
    elif change == "window":
        layer.attention.options = (*layer.attention.options[:2], 2, 0)
    elif change == "rope":
        stack.frequencies[-1] = stack.frequencies[-1] / 2
    elif change == "gain":
        layer.mlp_scale = ones
    else:
        layer.normed["norm_eps"] = 0.5
    assert stack_calls(stack) == 0


@pytest.mark.parametrize("exclude", ["depth_decoder", "k_proj", "layers.0", "mlp"])
def test_each_layer_is_int8_or_float_as_the_file_has_it(tiny_breeze, tmp_path, exclude):
    file = shutil.copytree(tiny_breeze, tmp_path / "copy") / "Breeze-TTS-2-int8-hybrid.safetensors"
    assert main(["quantize", str(tiny_breeze), str(file), "--exclude", exclude]) == 0
    logits = []
    for precision in ("stored", "float"):
        network = BreezeTTS.load(file, "cpu", precision).network
        state = network.advance(network.embed_segment((2, 9, 300))[None], None, 0)
        logits.append(network.depth(state.expand(1, 2, -1), None, 0))
    assert 0 < relative_error(*logits) < 0.06


def test_shards_load_and_unused_tensors_are_not_needed(tiny_breeze, tmp_path):
    folder = shutil.copytree(
        tiny_breeze, tmp_path / "copy", ignore=shutil.ignore_patterns("model-*")
    )
    tensors = load_file(tiny_breeze / "model.safetensors")
    (folder / "model.safetensors").unlink()
    del tensors["embed_text_tokens.weight"]
    places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    codes = [
        BreezeTTS.load(path, "cpu", "int8").speak("Hi.", max_frames=3, **ENDLESS).codes
        for path in (folder, tiny_breeze)
    ]
    assert_same(*codes)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        (
            "config.json",
            '"intermediate_size": 192',
            '"intermediate_size": 64',
            "gate_proj.weight: its shape",
        ),
        ("config.json", '"num_codebooks"', '"books"', "num_codebooks must be .* but is missing"),
        (
            "config.json",
            '"llama3"',
            '"yarn"',
            "depth_decoder_config.rope_scaling.rope_type .*'yarn'",
        ),
        ("config.json", "{", "<", "config.json: is not valid JSON"),
        ("tokenizer.json", "<ins_bos>", "<other>", "not Breeze's tokenizer"),
        ("audio_tokenizer/config.json", None, None, "also needs audio_tokenizer/config.json"),
    ],
)
def test_a_damaged_folder_is_explained(tiny_breeze, tmp_path, file, old, new, cause):
    path = shutil.copytree(tiny_breeze, tmp_path / "copy") / file
    path.write_bytes(
        path.read_bytes().replace(old.encode(), new.encode())
    ) if old else path.unlink()
    with pytest.raises(CheckpointError, match=cause):
        BreezeTTS.load(tmp_path / "copy")


def test_nan_in_the_weights_is_an_error_and_not_noise(tiny_breeze):
    tts = BreezeTTS.load(tiny_breeze, "cpu")
    tts.network.depth.heads[7].weight0[3, 3] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        tts.speak("Hello.", max_frames=2, **ENDLESS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text": "\ufeff \r\n"}, "text is empty"),
        ({"text": "* * * \u200b..."}, "no words"),
        ({"text": "caf\udce9"}, "not UTF-8"),
        ({"speakers": {"A": "calm"}}, "must be a Speaker"),
        ({"speaker": "Bob"}, "speaker must be one of S0"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"top_p": 2}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"cfg_scale": float("inf")}, "cfg_scale"),
        ({"max_frames": 0}, "max_frames"),
        ({"max_chars": 0}, "max_chars"),
        ({"batch_size": 0}, "batch_size"),
        ({"instruction": "calm " * 500}, "shorten the instruction"),
        ({"voice": "clip.wav"}, "voice must come from"),
        ({"voice": Voice(torch.full((3, 16), 2000), "Hi.")}, "from another model"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tts, options, cause):
    with pytest.raises(ValueError, match=cause):
        tts.stream(**{"text": "Hello.", **options})


def test_control_tokens_in_a_text_stay_text(tts):
    typed = "<|AUDIO|> [S1] <ins_eos><bos> <end_of_image>"
    ids = tts.prompter.segment("S0", typed, typed)
    names = [tts.prompter.tokenizer.id_to_token(i) for i in ids]
    spelled = [*typed.replace(" ", "▁")]
    assert names == ["<bos>", "[S0]", "<ins_bos>", *spelled, "<ins_eos>", *spelled]


def test_picks_follow_the_probabilities():
    sampling, logits = Sampling(0.7, 4, 0.95), torch.tensor([1.0, -torch.inf, 2, 0, 1.5, -3, 0.5])
    draws = torch.linspace(0, 1 - 2**-24, 10000)[:, None]
    counts = sampling.pick(logits.expand(10000, -1), draws).bincount(minlength=7)
    kept = logits.masked_fill(logits < 0.5, -torch.inf)
    torch.testing.assert_close(counts / 10000, (kept / 0.7).softmax(0), rtol=0, atol=2e-4)
    assert counts[[1, 3, 5]].sum() == 0


def test_the_seed_alone_decides_and_the_global_generator_is_left_alone(tts):
    state = torch.get_rng_state()
    first, again, other = (
        tts.speak("Hi.", seed=s, max_frames=4, **ENDLESS) for s in (1, 1, 1 + 2**32)
    )
    assert_same(first.waveform, again.waveform)
    assert not torch.equal(first.codes, other.codes)
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("file", ["model.safetensors", "model-int8-convrot.safetensors"])
def test_the_same_codes_at_any_batch_size(tiny_breeze, voice, file):
    tts = BreezeTTS.load(tiny_breeze / file, "cpu")
    cast = {"A": Speaker(voice), "B": Speaker(None, "Gruff."), "C": Speaker(voice, "Soft.", 2.5)}
    script = "\n".join(f"{name}: {TEXT[: 30 * i + 20]}" for i, name in enumerate("ABCBA"))
    options = {"speakers": cast, "max_chars": 50, "max_frames": 45, "top_p": 0.99}
    alone, *others = (tts.speak(script, batch_size=size, **options) for size in (1, 3, None))
    assert len(alone.codes) > 200
    assert len({round(cue.end - cue.start, 2) for cue in alone.cues}) > 2  # slots were refilled
    for other in others:
        assert_same(other.codes, alone.codes)


def test_a_first_piece_becomes_the_voice_of_the_rest_and_is_computed_once(
    tts, admitted, monkeypatch
):
    embedded, embed = [], tts.network.embed_segment
    monkeypatch.setattr(tts.network, "embed_segment", lambda s: embedded.append(s) or embed(s))
    speech = tts.speak(TEXT * 4, max_chars=400, max_frames=5, **ENDLESS)
    first, *rest = admitted
    assert (first.reference, len(rest)) == ((), 3)
    assert len(speech.cues[0].text) <= 200
    for request in rest:
        assert request.reference[0] == tts.prompter.segment("S0", speech.cues[0].text)
        assert_same(request.reference[1], speech.codes[:5])
    assert sum(isinstance(segment, torch.Tensor) for segment in embedded) == 1


def test_joins_pauses_and_subtitles(tts, voice):
    script = "Ann: One here. Two here.\nBob: 三。"
    cast = {"Ann": Speaker(voice), "Bob": Speaker()}
    speech = tts.speak(script, speakers=cast, pause=0.5, max_chars=10, max_frames=3, **ENDLESS)
    assert speech.srt() == (
        "1\n00:00:00,000 --> 00:00:00,240\nAnn: One here.\n\n"
        "2\n00:00:00,240 --> 00:00:00,480\nAnn: Two here.\n\n"
        "3\n00:00:00,980 --> 00:00:01,220\nBob: 三。\n\n"
    )
    assert speech.waveform[5759:5761].tolist() == [0, 0]
    assert not speech.waveform[11519:23521].any()
    assert_same(speech.waveform[23520 + 120 :], tts.decoder(speech.codes[6:])[120:])


def test_a_stream_starts_early_and_equals_the_whole(tts, voice):
    options = {"voice": voice, "max_chars": 70, "max_frames": 30, **ENDLESS}
    seen = []
    stream = tts.stream(TEXT, progress=lambda done, _: seen.append(done), batch_size=1, **options)
    first = next(stream)
    assert (len(first), seen[-1]) == (2 * 1920, 2)
    whole = tts.speak(TEXT, **options)
    torch.testing.assert_close(torch.cat([first, *stream]), whole.waveform, rtol=0, atol=1e-5)
    assert seen[-1] == len(whole.codes)


def test_the_codec_a_frame_at_a_time_equals_one_pass(tts):
    codes, stream = torch.randint(40, (12, 16)), CodecStream(tts.decoder, 12)
    frames = torch.cat([stream.decode(frame[None]) for frame in codes])
    torch.testing.assert_close(frames, tts.decoder(codes), rtol=0, atol=1e-5)


@pytest.fixture
def endings(monkeypatch):
    """Makes a request end after `frames_for(its prompt's length)` frames, under a cap of 8."""
    monkeypatch.setattr(pieces, "DEFAULT_MAX_FRAMES", 8)

    def arrange(frames_for):
        def note(_, request, code):
            request.ended = len(request.frames) == frames_for(len(request.prompts[0]))

        monkeypatch.setattr(Batch, "_note_first_code", note)

    return arrange


def test_a_piece_that_runs_on_is_split_and_tried_again(tts, endings):
    endings(lambda tokens: 3 if tokens < 20 else 99)
    speech = tts.speak("The first half. The second one.", **ENDLESS)
    assert [(cue.text, cue.end) for cue in speech.cues] == [
        ("The first half.", 0.24),
        ("The second one.", 0.48),
    ]
    assert len(speech.waveform) == 6 * 1920


@pytest.mark.parametrize(
    ("frames", "cause"), [(99, "did not end within 8 frames"), (0, "gave no speech")]
)
def test_a_second_failure_is_an_error(tts, endings, admitted, frames, cause):
    endings(lambda *_: frames)
    with pytest.raises(ValueError, match=f"'The first half.*{cause}"):
        tts.speak("The first half. The second one.", **ENDLESS)
    assert len({request.seed for request in admitted}) == 2


@pytest.mark.parametrize("live", [False, True])
def test_running_out_of_memory_halves_the_batch_and_changes_nothing(tts, voice, monkeypatch, live):
    options = {"voice": voice, "max_chars": 30, "max_frames": 9, **ENDLESS}
    expected, sizes, step = tts.speak(TEXT, **options), [], Batch.step

    def step_within_memory(self):
        sizes.append(self.size)
        if self.size > 2 and len(self.rows[0].request.frames) == 5:
            torch.empty(2**60, dtype=torch.int8)
        step(self)

    monkeypatch.setattr(Batch, "step", step_within_memory)
    chunks = list(tts.chunks(TEXT, batch_size=8, live=live, **options))
    assert_same(torch.cat([chunk.codes for chunk in chunks]), expected.codes)
    assert list(dict.fromkeys(sizes)) == [8, 4, 2]


def test_the_batch_is_sized_from_free_memory(tts, voice, monkeypatch):
    sizes, step = set(), Batch.step
    monkeypatch.setattr(Batch, "step", lambda self: sizes.add(self.size) or step(self))
    monkeypatch.setattr(
        scheduler, "_free_bytes", lambda _: 4 * tts.network.backbone.cache_bytes(2048)
    )
    next(tts.stream(TEXT, voice, max_chars=30, **ENDLESS))
    assert sizes == {3}


def test_a_word_does_not_set_a_voice_when_a_later_turn_can(tts, admitted):
    long = "This turn is long enough to say what the voice is like."
    speech = tts.speak(
        f"A: Hi.\nA: {long}\nA: {long} More.", speakers={"A": Speaker()}, max_frames=2, **ENDLESS
    )
    assert [cue.text for cue in speech.cues] == ["Hi.", long, f"{long} More."]
    assert [r.reference[:1] for r in admitted] == [(), *[(tts.prompter.segment("S0", long),)] * 2]


def test_the_callers_autocast_changes_nothing(tts):
    def run():
        voice = tts.clone(torch.linspace(0, 900, 9000).sin(), 24000, "Hi.")
        return tts.speak("Hi.", voice, max_frames=2, **ENDLESS).waveform

    expected = run()
    with torch.autocast("cpu"):
        assert_same(run(), expected)
