"""Checkpoints. Readers yield named tensors lazily; checking, quantising and writing exist once."""

from .convert import convert, quantized
from .entries import Checkpoint, Entry, Int8Layer, StoredTensor
from .layout import TensorWiseINT8Layout
from .reading import open_checkpoint
from .recipes import Recipe
from .writing import Progress, write_checkpoint

__all__ = [
    "Checkpoint",
    "Entry",
    "Int8Layer",
    "Progress",
    "Recipe",
    "StoredTensor",
    "TensorWiseINT8Layout",
    "convert",
    "open_checkpoint",
    "quantized",
    "write_checkpoint",
]
