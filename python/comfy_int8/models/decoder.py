"""What the 3D and the audio decoder share: loading, and the checks around a decoding."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.latents import MAX_VALUES
from ..errors import CheckpointError
from ..files import PathLike
from .weights import Precision, default_device

_Self = TypeVar("_Self", bound="Decoder")


def as_tensor(name: str, values: Any) -> Tensor:
    """A tensor, an array or nested lists of finite real numbers."""
    try:
        tensor = torch.as_tensor(values.copy() if hasattr(values, "copy") else values).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a tensor, got {type(values).__name__}") from error
    if tensor.numel() > MAX_VALUES:
        raise ValueError(f"{name} may have at most {MAX_VALUES} values, got {list(tensor.shape)}")
    if tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must hold real numbers, got {tensor.dtype}")
    if not tensor.float().isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return tensor


class Decoder(nn.Module):
    def __init__(self, checkpoint: Checkpoint, precision: Precision = "stored") -> None:
        super().__init__()
        self.source = checkpoint.path

    @classmethod
    def load(
        cls: type[_Self],
        path: PathLike,
        device: torch.device | str | None = None,
        precision: Precision = "stored",
    ) -> _Self:
        """Every size is read from the file.

        `precision` is "stored" (as in the file), "int8" (quantise float layers now) or "float"
        (dequantise, as a reference). The default device is a GPU if there is one.
        """
        return cls(open_checkpoint(path), precision).to(default_device(device))

    def _checked(self, result: Tensor) -> Tensor:
        if result.numel() and not torch.stack(result.aminmax()).isfinite().all():
            cause = "decoding gave NaN or infinity: the weights are damaged, or the latent is far too large"
            raise CheckpointError(self.source, cause)
        return result
