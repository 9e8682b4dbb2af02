"""Breeze-TTS-2: text in, 24 kHz speech out."""

from .tts import BreezeTTS, Speech
from .voice import Speaker, Voice

__all__ = ["BreezeTTS", "Speaker", "Speech", "Voice"]
