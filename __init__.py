"""ComfyUI's entry point to the node pack."""

from typing import Any

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> Any:
    from .nodes.extension import Int8Extension

    return Int8Extension()
