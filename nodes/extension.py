"""What the pack adds to ComfyUI at start-up."""

import logging
import os

from comfy_api.latest import ComfyExtension, io

from ..python.comfy_int8 import backends, register_kitchen_backend
from . import accelerate, doctor, host, loader, quantize, sam3d, same_s, speak, voices

logger = logging.getLogger("comfy_int8")


def _serve_kitchen() -> bool:
    wanted = os.environ.get("COMFY_INT8_KITCHEN", "").strip().lower() not in (
        "0",
        "false",
        "no",
        "off",
    )
    try:
        return register_kitchen_backend(wanted)
    except (ImportError, AttributeError, TypeError) as error:
        # The pack's own nodes do not need comfy-kitchen, so no change in it may take them away.
        logger.warning("comfy-int8 cannot serve this comfy-kitchen: %r", error)
        return False


class Int8Extension(ComfyExtension):
    async def on_load(self) -> None:
        for kind in (host.BREEZE_FOLDER, host.VOICE_FOLDER, host.SAM3D_FOLDER):
            host.add_model_folder(kind)
        scope = "all INT8 models" if _serve_kitchen() else "its own nodes only"
        logger.info("comfy-int8: the %s back end serves %s", backends()[0], scope)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            *accelerate.NODES,
            loader.Int8BreezeLoader,
            *speak.NODES,
            *voices.NODES,
            *sam3d.NODES,
            *same_s.NODES,
            quantize.Int8QuantizeCheckpoint,
            doctor.Int8Doctor,
        ]
