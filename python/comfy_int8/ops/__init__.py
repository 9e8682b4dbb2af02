"""The operators of `torch.ops.int8`. Importing this registers them."""

from .backends import backends, cpu_backend, select_backend
from .library import register

register()

__all__ = ["backends", "cpu_backend", "select_backend"]
