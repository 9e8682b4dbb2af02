"""Clips, saved voices, Whisper and `comfy-int8 speak`."""

import io
import shutil
import subprocess
import sys

import numpy
import pytest
import soundfile
import torch
from helpers import ROOT, assert_same, relative_error, run_python
from safetensors.torch import save_file

from comfy_int8 import CheckpointError, Speaker, Voice, transcribe
from comfy_int8.cli import main
from comfy_int8.cli.cast import read_cast
from comfy_int8.cli.recording import write_file
from comfy_int8.speech.clips import read_clip, to_mono

FLAGS = ["--top-k", "5", "--repetition-penalty", "1", "--max-frames", "4", "--device", "cpu"]
OPTIONS = {"top_k": 5, "repetition_penalty": 1, "max_frames": 4}


def tone(rate, seconds=1):
    time = torch.arange(round(rate * seconds)) / rate
    return 0.5 * torch.sin(2 * torch.pi * 220 * time) * torch.sin(torch.pi * time / seconds)


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "a.wav", "w", 8000, 1) as file:
        file.title = "Cafe"
        file.write(tone(8000).numpy())
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("latin-1")))
    assert relative_error(read_clip(path)[0][0], tone(8000)) < 1e-3


@pytest.mark.parametrize("suffix", ["wav", "FLAC", "mp3", "ogg"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (24000, 2), (44100, 2), (48000, 1)])
def test_any_common_file_gives_the_same_clip(tmp_path, suffix, rate, channels):
    gains = torch.tensor([[1.0], [0.5, 1.5]][channels - 1])
    soundfile.write(tmp_path / f"clip 一.{suffix}", (tone(rate)[:, None] * gains).numpy(), rate)
    clip = to_mono(*read_clip(tmp_path / f"clip 一.{suffix}"), 24000)
    assert relative_error(clip, tone(24000)) < (0.05 if suffix in ("mp3", "ogg") else 1e-3)


@pytest.mark.parametrize("mode", ["VARIABLE", "CONSTANT"])
@pytest.mark.parametrize("tag_bytes", [0, 900_000])
def test_an_mp3_without_its_length_frame_is_read_whole(tmp_path, mode, tag_bytes):
    samples, encoded = tone(44100, 20) / 10, io.BytesIO()
    samples[:44100] = torch.rand(44100) - 0.5  # so that the first frames are the largest
    soundfile.write(
        encoded, samples.numpy(), 44100, format="MP3", bitrate_mode=mode, compression_level=0.5
    )
    data = encoded.getvalue()
    tag = (
        b"ID3\3\0\0"
        + bytes(tag_bytes >> shift & 127 for shift in (21, 14, 7, 0))
        + bytes(tag_bytes)
    )
    second_frame = data.index(data[:2], 4)
    (tmp_path / "a.mp3").write_bytes(tag + data[second_frame:] + b"APETAGEX" + bytes(900))
    clip, rate = read_clip(tmp_path / "a.mp3")
    assert clip.shape[1] / rate == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize("name", ["phone.m4a", "note.webm"])
def test_what_phones_and_browsers_record(tts, shared, name):
    assert len(tts.clone(*read_clip(shared / "cases/clips" / name), "Hi.").codes) > 5


@pytest.mark.parametrize("channels", [3, 6, 8])
def test_many_channels(tmp_path, channels):
    samples = torch.rand(4000, channels) - 0.5
    soundfile.write(tmp_path / "a.wav", samples.numpy(), 8000, "FLOAT")
    assert_same(read_clip(tmp_path / "a.wav")[0], samples.T)


def test_a_long_clip_and_a_playlist_are_refused(tmp_path):
    soundfile.write(tmp_path / "long.flac", tone(8000, 70).numpy(), 8000)
    soundfile.write(tmp_path / "a.wav", tone(8000).numpy(), 8000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    for name, cause in (("long.flac", "too long"), ("list.wav", "is not WAV")):
        with pytest.raises(ValueError, match=cause):
            read_clip(tmp_path / name)


def test_arrays_in_any_usual_shape(tts):
    clip = (tone(24000) * 32768).round() / 32768
    expected = tts.clone(clip, 24000, " Hi. \n")
    assert (expected.codes.shape, expected.transcript) == ((13, 16), "Hi.")
    pcm = (clip * 32768).short().numpy()
    for given in (clip.expand(1, 2, -1), clip.double()[None], pcm, numpy.stack([pcm, pcm], 1)):
        assert_same(tts.clone(given, 24000, "Hi.").codes, expected.codes)


@pytest.mark.parametrize(
    ("clip", "rate", "transcript", "cause"),
    [
        (torch.full((24000,), 0.2), 24000, "Hi.", "silent"),
        (tone(8000, 61), 8000, "Hi.", "too long: it lasts 61.0 s"),
        (torch.zeros(1, 0), 24000, "Hi.", "too short"),
        (tone(24000) / 0, 24000, "Hi.", "NaN"),
        (tone(24000).expand(2, 1, -1), 24000, "Hi.", "one clip"),
        (tone(24000), 24, "Hi.", "sample_rate"),
        (tone(24000), 24000, " ", "needs a transcript"),
        (tone(24000), 24000, None, "needs a transcript"),
    ],
)
def test_a_bad_clip_is_explained(tts, clip, rate, transcript, cause):
    with pytest.raises(ValueError, match=cause):
        tts.clone(clip, rate, transcript)


def test_a_voice_of_format_1_opens_and_is_what_we_write(tmp_path):
    stored = ROOT / "tests/breeze/voice-format-1.safetensors"
    voice = Voice.load(stored)
    assert_same(voice.codes, torch.arange(32).view(2, 16))
    assert voice.transcript == "你好, world."
    voice.save(tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == stored.read_bytes()


@pytest.mark.parametrize(
    ("codes", "changes", "cause"),
    [
        (torch.zeros(2, 16).int(), {"format_version": "2"}, "version is 2"),
        (torch.zeros(2, 16).int(), {"content": "lora"}, "not a saved voice"),
        (torch.zeros(2, 16).int(), {"transcript": ""}, "transcript"),
        (torch.zeros(2, 16), {}, "must be integers"),
    ],
)
def test_a_bad_voice_file_is_explained(tmp_path, codes, changes, cause):
    metadata = {"content": "comfy-int8-breeze-voice", "format_version": "1", "transcript": "Hi."}
    save_file({"codes": codes}, tmp_path / "v.safetensors", metadata | changes)
    with pytest.raises(CheckpointError, match=rf"v\.safetensors: .*{cause}"):
        Voice.load(tmp_path / "v.safetensors")


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
@pytest.mark.parametrize("silence", [0, 30])
def test_whisper_hears_a_clip_to_its_end(tmp_path, silence):
    subprocess.run(
        ["espeak-ng", "-s", "140", "-w", tmp_path / "a.wav", "Good morning, my friend."], check=True
    )
    clip, rate = read_clip(tmp_path / "a.wav")
    clip = torch.cat((clip, torch.zeros(1, silence * rate), clip), 1) if silence else clip
    assert transcribe(clip, rate, "openai/whisper-base").lower().count("morning") == 1 + bool(
        silence
    )


def test_speaking_imports_neither_transformers_nor_torchaudio(tiny_breeze):
    run_python(f"""
import sys, torch, comfy_int8
tts = comfy_int8.BreezeTTS.load({str(tiny_breeze)!r}, "cpu")
tts.speak("Hi.", tts.clone(torch.randn(9000), 16000, "Hi."), **{OPTIONS})
assert not {{"transformers", "torchaudio"}} & set(sys.modules)
""")


def assert_file_holds(path, speech):
    samples, rate = soundfile.read(path, dtype="float32")
    assert rate == speech.sample_rate
    torch.testing.assert_close(torch.from_numpy(samples), speech.waveform, rtol=0, atol=2**-14)


def test_the_command_clones_saves_and_speaks_a_dialogue(tts, tiny_breeze, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("clip.wav", tone(44100).numpy(), 44100)
    speak, voice = ["speak", str(tiny_breeze)], tts.clone(*read_clip(tmp_path / "clip.wav"), "Hi.")
    assert (
        main(
            [*speak, "--voice", "clip.wav", "--transcript", "Hi.", "--save-voice", "a.safetensors"]
        )
        == 0
    )
    assert (
        main([*speak, "--voice", "a.safetensors", "Hello.", "--instruction", "Sad.", *FLAGS]) == 0
    )
    assert_file_holds("speech.wav", tts.speak("Hello.", voice, "Sad.", **OPTIONS))

    (tmp_path / "script.txt").write_bytes("\ufeffann：Hello.\r\n\r\nBOB: Yes.\r\n".encode())
    cast = ["--cast", "Ann=a.safetensors", "--cast", "Ann=Sad.", "--cast", "Bob"]
    assert (
        main([*speak, "-f", "script.txt", *cast, "-o", "out.flac", "--srt", "out.srt", *FLAGS]) == 0
    )
    speakers = {"Ann": Speaker(voice, "Sad."), "Bob": Speaker()}
    expected = tts.speak("Ann: Hello.\nBob: Yes.", speakers=speakers, **OPTIONS)
    assert_file_holds("out.flac", expected)
    assert (tmp_path / "out.srt").read_text() == expected.srt()


def test_the_command_streams_raw_samples(tts, tiny_breeze):
    command = [
        sys.executable,
        "-m",
        "comfy_int8",
        "speak",
        tiny_breeze,
        "Hello.",
        "-o",
        "-",
        *FLAGS,
    ]
    samples = torch.frombuffer(bytearray(subprocess.check_output(command)), dtype=torch.int16)
    torch.testing.assert_close(
        samples / 32767, tts.speak("Hello.", **OPTIONS).waveform, rtol=0, atol=2**-14
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["Hi.", "--voice", "clip.wav"], "needs the clip's transcript"),
        (
            ["Hi.", "--voice", "clip.wav", "--transcript", "Hi.", "-o", "clip.wav"],
            "would overwrite",
        ),
        (["Hi.", "--voice", "wide.txt", "--transcript", "Hi."], "is not WAV"),
        *(
            (["Ann: Hi.", "--cast", f"Ann={value}"], "there is no file")
            for value in (
                "ann.safetensor",
                "a.m4a",
                "voices/ann",
                "C:\\My Voices\\ann",
                "~/a b",
                "a.safetensors.",
            )
        ),
        (["Ann: Hi.", "--cast", "Ann=clip.wav"], "takes saved voices"),
        (["Ann: Hi.", "--cast", "Ann=Sad.", "--cast", "Ann=Low."], "more than one instruction"),
        (["Hi.", "-o", "out.txt"], "must end in"),
        (["Hi.", "--device", "toaster"], "toaster"),
        (["-f", "wide.txt"], "not UTF-8"),
        ([""], "text is empty"),
        ([], "give the text"),
    ],
)
def test_the_command_explains_and_writes_nothing(
    tiny_breeze, tmp_path, monkeypatch, capsys, words, cause
):
    monkeypatch.chdir(tmp_path)
    soundfile.write("clip.wav", tone(8000).numpy(), 8000)
    (tmp_path / "wide.txt").write_text("Hello.", "utf-16")
    assert main(["speak", str(tiny_breeze), *words]) == 1
    assert cause in capsys.readouterr().err
    assert {file.name for file in tmp_path.iterdir()} == {"clip.wav", "wide.txt"}


@pytest.mark.parametrize(
    "value",
    [
        "calm",
        "A man, 1.5 times as fast",
        "Half male/half robot",
        "温柔的女声",
        "and/or.",
        "very " * 99,
    ],
)
def test_a_description_is_not_taken_for_a_path(value):
    assert read_cast([f"Ann={value}"])["Ann"].instruction == value.strip()


def test_a_saved_voice_is_replaced_only_when_asked(tiny_breeze, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    soundfile.write("clip.wav", tone(8000).numpy(), 8000)
    Voice(torch.zeros(1, 16).int(), "Old.").save("ann.safetensors")
    words = ["speak", str(tiny_breeze), "--voice", "clip.wav", "--transcript", "New."]
    for flags, status, transcript in (([], 1, "Old."), (["--overwrite"], 0, "New.")):
        assert main([*words, "--save-voice", "ann.safetensors", *flags]) == status
        assert Voice.load("ann.safetensors").transcript == transcript
    assert main([*words[:2], "Ann: Hi.", "--cast", "Ann=ann"]) == 1
    assert "did you mean ann.safetensors" in capsys.readouterr().err


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError, OSError, SystemExit])
def test_a_late_failure_keeps_the_old_file_and_the_speech_so_far(tts, tmp_path, failure):
    def chunks():
        yield from tts.chunks("Hello.", **OPTIONS)
        raise failure

    (tmp_path / "book.wav").write_text("old")
    with pytest.raises(failure):
        write_file(chunks(), tmp_path / "book.wav", 24000)
    assert (tmp_path / "book.wav").read_text() == "old"
    assert_file_holds(tmp_path / "book-unfinished-1.wav", tts.speak("Hello.", **OPTIONS))
