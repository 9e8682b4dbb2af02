"""Fast INT8 layers for PyTorch. Importing this package registers `torch.ops.int8`."""

from .diagnosis import diagnose
from .errors import CheckpointError
from .kitchen import register_kitchen_backend
from .models.breeze import BreezeTTS, Speaker, Speech, Voice
from .models.sam3d import Pose, Sam3dGaussianDecoder, Splats, StructuredLatent
from .models.same_s import SameSDecoder
from .nn import Int8Embedding, Int8Linear, load_model, quantize_model, save_model
from .ops import backends, select_backend
from .quantized import QuantizedWeight, TensorWiseINT8Layout
from .speech.whisper import transcribe

__all__ = [
    "BreezeTTS",
    "CheckpointError",
    "Int8Embedding",
    "Int8Linear",
    "Pose",
    "QuantizedWeight",
    "Sam3dGaussianDecoder",
    "SameSDecoder",
    "Speaker",
    "Speech",
    "Splats",
    "StructuredLatent",
    "TensorWiseINT8Layout",
    "Voice",
    "backends",
    "diagnose",
    "load_model",
    "quantize_model",
    "register_kitchen_backend",
    "save_model",
    "select_backend",
    "transcribe",
]
