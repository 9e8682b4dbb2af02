"""Finds the parts of a Breeze-TTS-2 download."""

from pathlib import Path

from ...checkpoint import Checkpoint, open_checkpoint
from ...checkpoint.shards import find_checkpoints
from ...errors import CheckpointError

SIGNATURE = "depth_decoder.codebooks_head.weight"
REPOSITORY = "drbaph/Breeze-TTS-2-comfyui"
CODEC = "audio_tokenizer"
COMPANIONS = ("config.json", "tokenizer.json", f"{CODEC}/config.json", f"{CODEC}/model.safetensors")


def _most_quantised(folder: Path) -> Checkpoint:
    """An unreadable file matters only if the folder has no other."""
    found, faults = [], []
    for path in find_checkpoints(folder):
        try:
            found.append(open_checkpoint(path))
        except CheckpointError as error:
            faults.append(error)
    found = [checkpoint for checkpoint in found if SIGNATURE in checkpoint.entries]
    if not found:
        raise faults[0] if faults else CheckpointError(folder, "it holds no Breeze-TTS-2 weights")

    def rank(checkpoint: Checkpoint) -> tuple[int, int]:
        widths = [layer.layout.bits for layer in checkpoint.int8_layers().values()]
        return widths.count(8), sum(widths)

    return max(found, key=rank)


def open_weights(path: Path) -> Checkpoint:
    """Opens a weights file, or the one with the most 8-bit layers in a folder."""
    checkpoint = _most_quantised(path) if path.is_dir() else open_checkpoint(path)
    if SIGNATURE not in checkpoint.entries:
        cause = "this tensor is missing, so these are not Breeze-TTS-2's weights"
        raise CheckpointError(checkpoint.path, cause, SIGNATURE)
    if missing := [name for name in COMPANIONS if not (checkpoint.path.parent / name).is_file()]:
        cause = f"its folder also needs {', '.join(missing)}, from huggingface.co/{REPOSITORY}"
        raise CheckpointError(checkpoint.path, cause)
    return checkpoint


def weights_files(path: Path) -> list[Path]:
    """Those that lie in the model's folder, under the names that its publishers use."""
    folder = path if path.is_dir() else path.parent
    return [*folder.glob("Breeze*.safetensors"), *folder.glob("model*.safetensors")]
