"""The node that shows which kernels serve."""

from comfy_api.latest import io, ui

from ..python.comfy_int8 import diagnose
from ..python.comfy_int8.kitchen import serves_kitchen
from . import host


class Int8Doctor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8Doctor",
            display_name="INT8 Doctor",
            category=host.CATEGORY,
            search_aliases=["diagnose", "troubleshoot", "system info", "slow"],
            description="Shows the active back end, why each faster one is not in use, and the fix.",
            outputs=[io.String.Output("report", tooltip="For Preview as Text.")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        scope = (
            "use these kernels on the CPU"
            if serves_kitchen()
            else "keep comfy-kitchen's kernels. Ours need the native library, and COMFY_INT8_KITCHEN unset"
        )
        report = f"{diagnose()}\n\nINT8 models from ComfyUI's own loaders {scope}."
        return io.NodeOutput(report, ui=ui.PreviewText(report))
