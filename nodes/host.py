"""ComfyUI's services: model folders, memory management, progress and interruption."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import comfy.model_management as memory
import comfy.model_patcher
import comfy.utils
import folder_paths
import torch
from torch import Tensor, nn

CATEGORY = "INT8"
BREEZE_FOLDER = "breezetts2"
VOICE_FOLDER = "breeze_voices"
SAM3D_FOLDER = "sam3dobjects"

Model = TypeVar("Model", bound=nn.Module)


def add_model_folder(kind: str) -> None:
    """Paths from `extra_model_paths.yaml` stay in the list."""
    folder_paths.add_model_folder_path(kind, str(Path(folder_paths.models_dir) / kind))


def list_checkpoints(kind: str, *other_suffixes: str) -> list[str]:
    """Safetensors files and the indexes of sharded ones, but neither shards nor Breeze's codec."""
    # With forward slashes on every system, so that a saved workflow can be shared.
    names = [Path(name).as_posix() for name in folder_paths.get_filename_list(kind)]
    index = ".safetensors.index.json"
    shard_stems = tuple(name.removesuffix(index) + "-0" for name in names if name.endswith(index))
    return [
        name
        for name in names
        if name.endswith((".safetensors", index, *other_suffixes))
        and not name.startswith(shard_stems)
        and Path(name).parent.name != "audio_tokenizer"
    ]


def find_model(kind: str, name: str) -> Path:
    """The name cannot lead outside the folders of this kind."""
    return Path(folder_paths.get_full_path_or_raise(kind, name))


def list_among(kinds: Sequence[str], *other_suffixes: str) -> list[str]:
    """The checkpoints of several kinds, each as `kind/name`."""
    return [f"{kind}/{name}" for kind in kinds for name in list_checkpoints(kind, *other_suffixes)]


def find_among(kinds: Sequence[str], choice: str) -> Path:
    kind, _, name = choice.partition("/")
    if kind not in kinds:
        raise ValueError(f"the file must be in one of {', '.join(kinds)}, got {choice!r}")
    return find_model(kind, name)


def _data_folders() -> list[Path]:
    folders = (
        folder_paths.get_input_directory(),
        folder_paths.get_output_directory(),
        folder_paths.get_temp_directory(),
    )
    return [Path(folder).absolute() for folder in folders]


def find_data(name: str) -> Path:
    """A file in the input, output or temp folder: from the first, from the output's parent, or in full."""
    folders = _data_folders()
    typed = name.strip().strip('"').replace("\\", "/")
    # Links that the user has made in those folders are followed, but no `..` may lead out.
    found = (Path(os.path.normpath(base / typed)) for base in (folders[0], folders[1].parent))
    inside = [path for path in found if any(map(path.is_relative_to, folders))]
    if not inside:
        raise ValueError(f"{name!r} is outside ComfyUI's input, output and temp folders")
    for path in inside:
        if path.is_file():
            return path
    raise FileNotFoundError(f"there is no file {name!r} in ComfyUI's input, output or temp folder")


def globs(text: str) -> list[str]:
    """As users type them into a node: with commas or spaces between."""
    return text.replace(",", " ").split()


def first_folder(kind: str) -> Path:
    """Where new files of this kind go."""
    return Path(folder_paths.get_folder_paths(kind)[0])


def fingerprint(find: Callable[..., Path], *arguments: Any) -> tuple[int, int] | None:
    """Changes when the file does, so that ComfyUI does not reuse what was made from the old one."""
    try:
        status = find(*arguments).stat() if all(arguments) else None
    except (OSError, ValueError):  # the node itself reports it
        return None
    return status and (status.st_mtime_ns, status.st_size)


class Managed(Generic[Model]):
    """A model that ComfyUI moves on and off the device, as a whole."""

    def __init__(self, model: Model) -> None:
        self.model = model
        devices = memory.get_torch_device(), memory.unet_offload_device()
        # On a Mac the NEON kernels serve the CPU. MPS would get the fallback, and is reported to give
        # wrong results for some layouts of attention (pytorch/pytorch#181133 and #184180).
        if devices[0].type == "mps":
            devices = torch.device("cpu"), torch.device("cpu")
        # Not the dynamic patcher, which streams only layers that are built on ComfyUI's own.
        self.patcher = comfy.model_patcher.ModelPatcher(model, *devices)

    def ready(self, working_bytes: int) -> Model:
        memory.load_models_gpu([self.patcher], memory_required=working_bytes, force_full_load=True)
        return self.model

    def get_models(self) -> list[Any]:
        """ComfyUI looks for this on a node's outputs, to learn which models a workflow holds."""
        return [self.patcher]


def as_result(tensor: Tensor) -> Tensor:
    return tensor.to(memory.intermediate_device())


def progress() -> Callable[[int, int], None]:
    """A function that moves the running node's progress bar, and raises if the user has cancelled."""
    bar = comfy.utils.ProgressBar(1)

    def report(done: int, total: int) -> None:
        memory.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    return report
