"""The package's own exception."""

import os


class CheckpointError(ValueError):
    """A file cannot be used. The message names the file, the tensor if there is one, and the cause."""

    def __init__(self, file: str | os.PathLike[str], cause: str, tensor: str | None = None) -> None:
        super().__init__(file, cause, tensor)
        self.file, self.cause, self.tensor = file, cause, tensor

    def __str__(self) -> str:
        return ": ".join(str(part) for part in (self.file, self.tensor, self.cause) if part)
