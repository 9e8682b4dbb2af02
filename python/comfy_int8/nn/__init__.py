"""INT8 layers inside ordinary PyTorch models."""

from .embedding import Int8Embedding
from .linear import Int8Linear
from .loading import load_model
from .models import quantize_model, save_model

__all__ = ["Int8Embedding", "Int8Linear", "load_model", "quantize_model", "save_model"]
