"""Breeze-TTS-2's public face."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint import Checkpoint, StoredTensor, open_checkpoint
from ...config import Config
from ...files import PathLike
from ...nn.prebuilt import Prebuilt
from ...speech.clips import to_mono
from ...speech.subtitles import Cue, to_srt
from ..modes import inference
from ..weights import Precision, Weights, default_device
from .codec_decoder import CodecDecoder
from .codec_encoder import CodecEncoder
from .files import CODEC, open_weights
from .narration import Chunk, narrate
from .network import Network
from .pieces import Planner
from .prompts import Prompter
from .sampling import Sampling
from .scheduler import Scheduler
from .voice import Speaker, Voice, check_transcript


@dataclass(frozen=True, eq=False)
class Speech:
    waveform: Tensor  # [samples], float32 within [-1, 1], on the CPU
    sample_rate: int
    codes: Tensor  # [frames, 16]
    cues: list[Cue]  # one for each piece

    def srt(self) -> str:
        return to_srt(self.cues)


class BreezeTTS(Prebuilt):
    def __init__(self, path: Path, precision: Precision, mmap: bool) -> None:
        super().__init__()
        checkpoint = open_weights(path)
        folder = checkpoint.path.parent
        weights = Weights.at_precision(checkpoint if mmap else checkpoint.copied(), precision)
        self.network = Network(weights, Config.read(folder / "config.json"))
        self.prompter = Prompter(
            folder / "tokenizer.json", self.network.text_encoder.tokens.table.rows
        )
        self._codec_config = Config.read(folder / CODEC / "config.json")
        codec = open_checkpoint(folder / CODEC / "model.safetensors")
        codec = codec if mmap else codec.copied()
        self.decoder = CodecDecoder(*self._codec_part(codec, "decoder"))
        self.sample_rate = self._codec_config.integer("output_sample_rate")
        # Without `mmap` it is read now, so that the file is not needed when a voice is cloned.
        encoder = {
            name: entry if mmap else StoredTensor.of(entry.load_as(torch.float32))
            for name, entry in codec.entries.items()
            if name.startswith("encoder.")
        }
        self._encoder_weights = replace(codec, entries=encoder)

    def _codec_part(self, codec: Checkpoint, name: str) -> tuple[Weights, Config, int, int]:
        config = self._codec_config.section(f"{name}_config")
        return Weights(codec) / name, config, self.network.books, self.network.codebook_size

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: torch.device | str | None = None,
        precision: Precision = "stored",
        *,
        mmap: bool = False,
    ) -> "BreezeTTS":
        """Loads a weights file, or the one in a folder that has the most 8-bit layers.

        `precision` is "stored" (as in the file), "int8" (quantise float layers now) or "float"
        (dequantise, as a reference). The default device is a GPU if there is one. With `mmap` the
        model uses the files' own mapped bytes, and they must then not be written into.
        """
        return cls(Path(path).expanduser(), precision, mmap).to(default_device(device))

    def working_bytes(self) -> int:
        """About how much memory speaking one piece needs, beside the weights."""
        return 2 * self.network.backbone.cache_bytes(self.network.context)

    def encoder(self) -> CodecEncoder:
        """Made when it is needed, since most calls never use it."""
        encoder = CodecEncoder(*self._codec_part(self._encoder_weights, "encoder"))
        return encoder.to(self.network.device)

    def clone(self, waveform: Any, sample_rate: int, transcript: str) -> Voice:
        """A voice from a clip of up to 60 seconds, and the exact words that it says."""
        check_transcript(transcript)
        clip = to_mono(waveform, sample_rate, self._codec_config.integer("input_sample_rate"))
        with inference():
            codes = self.encoder()(clip.to(self.network.device))
        return Voice(codes.clone(), transcript.strip())

    def chunks(
        self,
        text: str,
        voice: Voice | None = None,
        instruction: str | None = None,
        speaker: str = "S0",
        cfg_scale: float | None = None,
        seed: int = 42,
        temperature: float = 0.9,
        top_k: int = 50,
        top_p: float = 1.0,
        repetition_penalty: float = 1.1,
        max_chars: int = 600,
        max_frames: int | None = None,
        *,
        speakers: Mapping[str, Speaker] | None = None,
        pause: float = 0.3,
        batch_size: int | None = None,
        progress: Callable[[int, int], None] | None = None,
        live: bool = False,
    ) -> Iterator[Chunk]:
        """The recording in order, with its codes and cues: a piece at a time, or sooner if `live`.

        With `speakers` the text is a script, and `pause` seconds of silence part its turns.
        `batch_size` is how many pieces are made at once; by default, as many as memory allows.
        `progress(frames, expected)` is called often, and may raise to stop.
        """
        if speakers is not None and (voice or instruction):
            raise ValueError("in a dialogue, give each Speaker its own voice and instruction")
        if not 0 <= pause <= 60:
            raise ValueError(f"pause must be from 0 to 60 seconds, got {pause}")
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
        planner = Planner(
            self.network, self.prompter, speaker, operator.index(seed), max_chars, max_frames
        )
        pieces = planner.plan(
            text, Speaker(voice, instruction) if speakers is None else speakers, cfg_scale
        )
        scheduler = Scheduler(planner, pieces, sampling, batch_size, progress)
        return narrate(scheduler, self.decoder, self.sample_rate, pause, live)

    def speak(self, text: str, *arguments: Any, **options: Any) -> Speech:
        """The whole recording. It takes the arguments of `chunks`."""
        chunks = list(self.chunks(text, *arguments, **options))
        return Speech(
            torch.cat([chunk.waveform for chunk in chunks]),
            self.sample_rate,
            torch.cat([chunk.codes for chunk in chunks]),
            [chunk.cue for chunk in chunks if chunk.cue],
        )

    def stream(self, text: str, *arguments: Any, **options: Any) -> Iterator[Tensor]:
        """Pieces of the waveform, as they are made. It takes the arguments of `chunks`."""
        return (chunk.waveform for chunk in self.chunks(text, *arguments, **options, live=True))
