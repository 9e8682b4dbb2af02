"""The operators of `torch.ops.int8`. Importing this registers them."""

from .backends import backends, build_advice, select_backend
from .library import register

register()

__all__ = ["backends", "build_advice", "select_backend"]
