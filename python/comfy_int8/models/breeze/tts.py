"""Breeze-TTS-2's public face."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ...checkpoint import open_checkpoint
from ...files import PathLike
from ..config import Config
from ..weights import Precision, Weights, default_device
from .batch import Batch, Request
from .codec_decoder import CodecDecoder
from .files import CODEC, open_weights
from .network import Network
from .prompts import Prompter
from .sampling import Sampling

DEFAULT_MAX_FRAMES = 1500  # two minutes
SUGGESTED_GUIDANCE = 4.0


@dataclass(frozen=True)
class Speech:
    waveform: Tensor  # [samples], float32 within [-1, 1], on the CPU
    sample_rate: int
    codes: Tensor  # [frames, 16]


class BreezeTTS(nn.Module):
    def __init__(self, path: Path, precision: Precision) -> None:
        super().__init__()
        checkpoint = open_weights(path)
        folder = checkpoint.path.parent
        weights = Weights.at_precision(checkpoint, precision)
        self.network = network = Network(weights, Config.read(folder / "config.json"))
        self.prompter = Prompter(folder / "tokenizer.json", len(network.text_encoder.table))
        config = Config.read(folder / CODEC / "config.json")
        codec = Weights(open_checkpoint(folder / CODEC / "model.safetensors"))
        self.decoder = CodecDecoder(
            codec / "decoder",
            config.section("decoder_config"),
            network.books,
            network.codebook_size,
        )
        self.sample_rate = config.integer("output_sample_rate")

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: torch.device | str | None = None,
        precision: Precision = "stored",
    ) -> "BreezeTTS":
        """Maps a weights file, or the one in a folder that has the most INT8 layers."""
        return cls(Path(path).expanduser(), precision).to(default_device(device))

    def working_bytes(self) -> int:
        """About how much memory speaking needs, beside the weights."""
        return 2 * self.network.backbone.cache_bytes(self.network.context)

    def speak(
        self,
        text: str,
        *,
        instruction: str | None = None,
        speaker: str = "S0",
        cfg_scale: float | None = None,
        seed: int = 42,
        temperature: float = 0.9,
        top_k: int = 50,
        top_p: float = 1.0,
        repetition_penalty: float = 1.1,
        max_frames: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Speech:
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
        instruction = (instruction or "").strip()
        if not text.strip():
            raise ValueError("the text is empty")
        if cfg_scale is None:
            cfg_scale = SUGGESTED_GUIDANCE if instruction else 1.0
        if not math.isfinite(cfg_scale):
            raise ValueError(f"cfg_scale must be finite, got {cfg_scale}")
        prompts = [self.prompter.segment(speaker, text, instruction)]
        if instruction and cfg_scale != 1:
            prompts.append(self.prompter.segment(speaker, text))
        room = self.network.context - 1 - len(prompts[0])
        if room < 64:
            raise ValueError("the text is too long")
        limit = min(max_frames or DEFAULT_MAX_FRAMES, room)
        request = Request((), tuple(prompts), cfg_scale, seed, limit)
        with torch.inference_mode():
            batch = Batch(self.network, sampling, len(prompts), request.positions)
            batch.admit(request)
            while not request.done:
                batch.step()
                if progress:
                    progress(len(request.frames), limit)
            codes = torch.tensor(request.frames, dtype=torch.int64).view(-1, self.network.books)
            waveform = self.decoder(codes)
        return Speech(waveform.clone(), self.sample_rate, codes.clone())
