"""Writes down what a reference clip says. It needs transformers, which is imported only here."""

from typing import Any

import torch

from .clips import to_mono

DEFAULT_MODEL = "openai/whisper-small"


def transcribe(waveform: Any, sample_rate: int, model: str = DEFAULT_MODEL) -> str:
    """`model` is a Whisper model's folder, or its name on Hugging Face. It runs on the CPU."""
    try:
        from transformers import AutoProcessor, WhisperForConditionalGeneration
    except ImportError as error:
        raise ImportError(f"transcribing needs `pip install transformers` ({error})") from error

    clip = to_mono(waveform, sample_rate, 16000)
    processor: Any = AutoProcessor.from_pretrained(model)
    whisper: Any = WhisperForConditionalGeneration.from_pretrained(model).float()
    long = len(clip) > 30 * 16000  # past its window, Whisper goes on by its own timestamps
    features = processor(
        clip.numpy(),
        sampling_rate=16000,
        return_tensors="pt",
        return_attention_mask=True,
        truncation=False,
        padding="longest" if long else "max_length",
    )
    with torch.inference_mode():
        ids = whisper.generate(**features, return_timestamps=long)
    text: str = processor.decode(ids[0], skip_special_tokens=True).strip()
    if not text:
        raise ValueError("Whisper heard no words in the reference clip")
    return text
