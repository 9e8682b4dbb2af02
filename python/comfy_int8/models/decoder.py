"""What the 3D and the audio decoder share: loading, and the checks around a decoding."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ..checkpoint import Checkpoint, open_checkpoint
from ..errors import CheckpointError
from ..files import PathLike
from ..nn.prebuilt import Prebuilt
from .latents import MAX_VALUES
from .modes import decoding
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


class Decoder(Prebuilt):
    def __init__(self, checkpoint: Checkpoint, precision: Precision = "stored") -> None:
        super().__init__()
        self.source = checkpoint.path

    @classmethod
    def load(
        cls: type[_Self],
        path: PathLike | Checkpoint,
        device: torch.device | str | None = None,
        precision: Precision = "stored",
    ) -> _Self:
        """Every size is read from the file.

        `precision` is "stored" (as in the file), "int8" (quantise float layers now) or "float"
        (dequantise, as a reference). The default device is a GPU if there is one.
        """
        target = default_device(device)
        with decoding():
            decoder = cls(
                path if isinstance(path, Checkpoint) else open_checkpoint(path), precision
            )
            # Copies, since they are small and a mapped file may be overwritten.
            return decoder._apply(lambda tensor: tensor.to(target, copy=True))

    def _checked(self, result: Tensor) -> Tensor:
        if result.numel() and not torch.stack(result.aminmax()).isfinite().all():
            cause = "decoding gave NaN or infinity: the weights are damaged, or the latent is far too large"
            raise CheckpointError(self.source, cause)
        return result
