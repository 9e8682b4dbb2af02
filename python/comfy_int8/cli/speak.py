"""Turn text into speech with Breeze-TTS-2."""

import argparse

import soundfile

from ..files import check_destination, replacing
from ..models.breeze import BreezeTTS
from .common import path, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path, help="a weights file, or its folder")
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=path, default=path("speech.wav"))
    parser.add_argument("--instruction", help="a description of the voice")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--max-frames", type=int)


def run(options: argparse.Namespace) -> None:
    check_destination(options.output)
    tts = BreezeTTS.load(options.model)
    with progress_bar(desc="Speaking", unit="frame") as progress:
        speech = tts.speak(
            options.text,
            instruction=options.instruction,
            seed=options.seed,
            max_frames=options.max_frames,
            progress=progress,
        )
    with replacing(options.output) as file:
        soundfile.write(file, speech.waveform.numpy(), speech.sample_rate, format="WAV")
