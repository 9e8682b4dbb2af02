"""Turn text or a dialogue into speech with Breeze-TTS-2."""

import argparse
import sys
from pathlib import Path

from ..files import check_destination, replacing
from ..models.breeze import BreezeTTS, Voice
from ..models.breeze.download import WEIGHTS, download
from ..models.breeze.files import weights_files
from ..speech.audio_files import check_audio_name
from ..speech.clips import read_clip
from ..speech.subtitles import to_srt
from ..speech.whisper import DEFAULT_MODEL, transcribe
from .cast import cast_files, read_cast
from .common import add_model_options, path, progress_bar
from .recording import write_file, write_raw

# Flags that go to BreezeTTS.chunks under their own names, where they have their defaults.
_SETTINGS = {
    "speaker": (str, "the speaker token, S0 to S9"),
    "cfg_scale": (float, "guidance (default: 4 with an instruction, else 1)"),
    "seed": (int, "(default: 42)"),
    "temperature": (float, "0 is greedy (default: 0.9)"),
    "top_k": (int, "(default: 50)"),
    "top_p": (float, "(default: 1)"),
    "repetition_penalty": (float, "(default: 1.1)"),
    "max_chars": (int, "in each piece of a long text (default: 600)"),
    "max_frames": (int, "cut each piece off after this many frames of 80 ms"),
    "pause": (float, "seconds between turns (default: 0.3)"),
    "batch_size": (int, "pieces made at once (default: as memory allows)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=path, help="a weights file, or its folder")
    add("text", nargs="?", help="what to say")
    add("-f", "--file", type=path, help="read the text from this UTF-8 file")
    add(
        "-o",
        "--output",
        type=path,
        default=Path("speech.wav"),
        help="a .wav, .flac, .mp3 or .ogg file, or - for raw 16-bit samples as they are made",
    )
    add("--srt", type=path, help="write subtitles to this file")
    add(
        "--download",
        action="store_true",
        help="fetch what the model's folder lacks; non-commercial licence",
    )
    add_model_options(parser)

    add = parser.add_argument_group("the voice").add_argument
    add("--instruction", help="a description of the voice, or of its manner")
    add("--voice", type=path, help="a saved voice, or a clip to clone")
    add("--transcript", help="the clip's exact words")
    add(
        "--whisper",
        nargs="?",
        const=DEFAULT_MODEL,
        metavar="MODEL",
        help="transcribe the clip with Whisper",
    )
    add("--save-voice", type=path, help="save the cloned voice; the text may then be left out")
    add("--overwrite", action="store_true", help="let --save-voice replace a file")
    add(
        "--cast",
        action="append",
        metavar="NAME[=VOICE]",
        help="makes the text a script; VOICE is a saved voice or a description; repeatable",
    )

    add = parser.add_argument_group("settings").add_argument
    for name, (kind, meaning) in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, default=argparse.SUPPRESS, help=meaning)


def _text(options: argparse.Namespace) -> str | None:
    if options.file is None:
        if options.text is None and not options.save_voice:
            raise ValueError("give the text to speak, or --file")
        return options.text
    if options.text is not None:
        raise ValueError("give the text or --file, not both")
    try:
        return options.file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{options.file} is not UTF-8; save it in that encoding") from error


def _check_outputs(options: argparse.Namespace) -> None:
    if str(options.output) != "-":
        check_audio_name(options.output)
    if options.srt and options.srt.suffix.lower() != ".srt":
        raise ValueError(f"{options.srt} must end in .srt")
    if options.save_voice and (not options.voice or options.save_voice.suffix != ".safetensors"):
        raise ValueError("--save-voice needs --voice, and a name that ends in .safetensors")
    if (options.transcript or options.whisper) and not options.voice:
        raise ValueError("--transcript and --whisper describe the clip that --voice names")
    taken = [file for file in (options.file, options.voice, options.model) if file]
    taken += cast_files(options.cast or ())
    taken += weights_files(options.model)
    for file in filter(None, (options.output, options.srt, options.save_voice)):
        check_destination(file, taken, options.overwrite or file is not options.save_voice)
        taken.append(file)


def _load(options: argparse.Namespace) -> BreezeTTS:
    model = options.model
    if options.download:
        named = model.suffix == ".safetensors"
        with progress_bar(desc="Downloading", unit="B", unit_scale=True) as progress:
            model = download(
                model.parent if named else model, model.name if named else WEIGHTS[0], progress
            )
    return BreezeTTS.load(model, options.device, options.precision, mmap=True)


def _voice(tts: BreezeTTS, options: argparse.Namespace) -> Voice | None:
    if options.voice is None or options.voice.suffix.lower() == ".safetensors":
        return options.voice and Voice.load(options.voice)
    clip, transcript = read_clip(options.voice), options.transcript
    if not transcript and not options.whisper:
        raise ValueError("cloning needs the clip's transcript: give --transcript, or --whisper")
    if not transcript:
        transcript = transcribe(*clip, options.whisper)
        print(f"Transcript: {transcript}", file=sys.stderr)
    return tts.clone(*clip, transcript)


def run(options: argparse.Namespace) -> None:
    text = _text(options)
    _check_outputs(options)
    speakers = options.cast and read_cast(options.cast)
    tts = _load(options)
    voice = _voice(tts, options)
    if voice and options.save_voice:
        voice.save(options.save_voice)
    if text is None:
        return
    raw = str(options.output) == "-"
    settings = {name: value for name, value in vars(options).items() if name in _SETTINGS}
    with progress_bar(desc="Speaking", unit="frame") as progress:
        chunks = tts.chunks(
            text,
            voice,
            options.instruction,
            **settings,
            speakers=speakers,
            progress=progress,
            live=raw,
        )
        cues = write_raw(chunks) if raw else write_file(chunks, options.output, tts.sample_rate)
    if options.srt:
        with replacing(options.srt) as file:
            file.write(to_srt(cues).encode())
