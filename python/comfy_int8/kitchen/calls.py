"""How one of comfy-kitchen's calls is described."""

from collections.abc import Callable, Mapping
from typing import Any

Arguments = Mapping[str, Any]
# What serves a call; what raises a RuntimeError if we should decline it; and the keywords that those
# two understand.
Call = tuple[Callable[..., Any], Callable[[Arguments], None], str]
