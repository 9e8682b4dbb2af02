"""ComfyUI's services: model folders, memory management, progress and interruption."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import comfy.model_management as memory
import comfy.model_patcher
import comfy.utils
import folder_paths
from torch import nn

CATEGORY = "INT8"
BREEZE_FOLDER = "breezetts2"
VOICE_FOLDER = "breeze_voices"

Model = TypeVar("Model", bound=nn.Module)


def add_model_folder(kind: str) -> None:
    """Paths from `extra_model_paths.yaml` stay in the list."""
    folder_paths.add_model_folder_path(kind, str(Path(folder_paths.models_dir) / kind))


def list_checkpoints(kind: str) -> list[str]:
    """Safetensors files and the indexes of sharded ones, but neither shards nor Breeze's codec."""
    # With forward slashes on every system, so that a saved workflow can be shared.
    names = [Path(name).as_posix() for name in folder_paths.get_filename_list(kind)]
    index = ".safetensors.index.json"
    shard_stems = tuple(name.removesuffix(index) + "-0" for name in names if name.endswith(index))
    return [
        name
        for name in names
        if name.endswith((".safetensors", index))
        and not name.startswith(shard_stems)
        and Path(name).parent.name != "audio_tokenizer"
    ]


def find_model(kind: str, name: str) -> Path:
    """The name cannot lead outside the folders of this kind."""
    return Path(folder_paths.get_full_path_or_raise(kind, name))


def first_folder(kind: str) -> Path:
    """Where new files of this kind go."""
    return Path(folder_paths.get_folder_paths(kind)[0])


def fingerprint(kind: str, name: str | None) -> tuple[int, int] | None:
    """Changes when the file does, so that ComfyUI does not reuse what was made from the old one."""
    path = folder_paths.get_full_path(kind, name) if name else None
    return (Path(path).stat().st_mtime_ns, Path(path).stat().st_size) if path else None


class Managed(Generic[Model]):
    """A model that ComfyUI moves on and off the device, as a whole."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # Not the dynamic patcher, which streams only layers that are built on ComfyUI's own.
        self.patcher = comfy.model_patcher.ModelPatcher(
            model, memory.get_torch_device(), memory.unet_offload_device()
        )

    def ready(self, working_bytes: int) -> Model:
        memory.load_models_gpu([self.patcher], memory_required=working_bytes, force_full_load=True)
        return self.model

    def get_models(self) -> list[Any]:
        """ComfyUI looks for this on a node's outputs, to learn which models a workflow holds."""
        return [self.patcher]


def progress() -> Callable[[int, int], None]:
    """A function that moves the running node's progress bar, and raises if the user has cancelled."""
    bar = comfy.utils.ProgressBar(1)

    def report(done: int, total: int) -> None:
        memory.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    return report
