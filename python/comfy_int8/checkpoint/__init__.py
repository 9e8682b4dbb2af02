"""Checkpoints. Readers yield named tensors lazily; checking, quantising and writing exist once."""

from .convert import convert, quantized
from .entries import Checkpoint, Entry, StoredTensor, StoredWeight
from .reading import open_checkpoint
from .recipes import Recipe
from .writing import Progress, write_checkpoint

__all__ = [
    "Checkpoint",
    "Entry",
    "Progress",
    "Recipe",
    "StoredTensor",
    "StoredWeight",
    "convert",
    "open_checkpoint",
    "quantized",
    "write_checkpoint",
]
