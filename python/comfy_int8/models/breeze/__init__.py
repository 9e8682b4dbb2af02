"""Breeze-TTS-2: text in, 24 kHz speech out."""

from .tts import BreezeTTS, Speech

__all__ = ["BreezeTTS", "Speech"]
