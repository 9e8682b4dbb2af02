"""Fast INT8 layers for PyTorch. Importing this package registers `torch.ops.int8`."""

from .checkpoint import TensorWiseINT8Layout
from .errors import CheckpointError
from .kitchen import register_kitchen_backend
from .models.breeze import BreezeTTS, Speech
from .nn import Int8Linear, load_model, quantize_model, save_model
from .ops import backends, select_backend

__all__ = [
    "BreezeTTS",
    "CheckpointError",
    "Int8Linear",
    "Speech",
    "TensorWiseINT8Layout",
    "backends",
    "load_model",
    "quantize_model",
    "register_kitchen_backend",
    "save_model",
    "select_backend",
]
