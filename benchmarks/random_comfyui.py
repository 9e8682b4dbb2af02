"""Random weights under the names and shapes of published ComfyUI files. It runs in ComfyUI's Python."""

import json
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.ops
import comfy.supported_models
import comfy.text_encoders.llama as llama
import comfy.text_encoders.t5 as t5
import torch
from torch import Tensor, nn

from comfy_int8.checkpoint import Checkpoint, StoredTensor

Shapes = dict[str, tuple[int, ...]]
_POOL = torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))


def shapes_of(make: Callable[[], nn.Module]) -> Shapes:
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in make().state_dict().items()}


def _values(name: str, shape: tuple[int, ...]) -> Tensor:
    """Norms are near one, and a layer's outputs are about as large as its inputs."""
    count = torch.Size(shape).numel()
    pool = _POOL[: (1 << 22) - 1].roll(zlib.crc32(name.encode()) % len(_POOL))[:count]
    if len(shape) > 1:
        pool = pool * (count // shape[0]) ** -0.5 * (0.3 if "mod" in name.lower() else 1)
    else:
        pool = pool / 10 + (not name.endswith(("bias", "beta")))
    return pool.bfloat16().repeat(-(-count // max(len(pool), 1)))[:count].view(shape)


def random_checkpoint(shapes: Shapes, with_tokenizer: bool = False) -> Checkpoint:
    """The files of UMT5 and Gemma hold their tokenizer. Any SentencePiece model will do for it."""
    entries = {
        n: StoredTensor(torch.bfloat16, s, partial(_values, n, s)) for n, s in shapes.items()
    }
    if with_tokenizer:
        data = (Path(t5.__file__).parent / "t5_pile_tokenizer/tokenizer.model").read_bytes()
        entries["spiece_model"] = StoredTensor.of(
            torch.frombuffer(bytearray(data), dtype=torch.uint8)
        )
    return Checkpoint(Path("random"), entries)


def language_model(kind: str, **changes: Any) -> Shapes:
    return shapes_of(
        lambda: getattr(llama, kind)(changes, torch.bfloat16, "meta", comfy.ops.manual_cast)
    )


def t5_encoder(config: str, **changes: Any) -> Shapes:
    settings = json.loads(Path(t5.__file__).with_name(f"{config}.json").read_bytes()) | changes
    return shapes_of(lambda: t5.T5(settings, torch.bfloat16, "meta", comfy.ops.manual_cast))


def diffusion_model(family: str, telling: Shapes, **changes: Any) -> Shapes:
    """`telling` has the tensors from which ComfyUI works out the family's settings."""
    state = {name: torch.empty(shape, device="meta") for name, shape in telling.items()}
    settings = comfy.model_detection.detect_unet_config(state, "") | changes
    config = getattr(comfy.supported_models, family)(settings)
    config.set_inference_dtype(torch.bfloat16, None)
    return shapes_of(lambda: config.get_model({}, "", device="meta").diffusion_model)


def flux(second: bool, double: int, single: int, width: int = 3072, text_width: int = 0) -> Shapes:
    """FLUX.1, or else FLUX.2 klein."""
    telling: Shapes = {
        "double_blocks.0.img_attn.norm.key_norm.weight": (128,),
        "img_in.weight": (width, 128 if second else 64),
        "txt_in.weight": (width, text_width or (7680 if second else 4096)),
        "double_stream_modulation_img.lin.weight" if second else "vector_in.in_layer.weight": (
            width,
            768,
        ),
    }
    return diffusion_model(
        "Flux2" if second else "Flux", telling, depth=double, depth_single_blocks=single
    )


def z_image(layers: int) -> Shapes:
    telling: Shapes = {
        "noise_refiner.0.attention.k_norm.weight": (128,),
        "cap_embedder.1.weight": (3840, 2560),
    }
    return diffusion_model("ZImage", telling, n_layers=layers)


def hunyuan_3d(double: int, single: int, width: int = 1024) -> Shapes:
    telling: Shapes = {"latent_in.weight": (width, 64), "cond_in.weight": (width, 1536)}
    return diffusion_model("Hunyuan3Dv2", telling, depth=double, depth_single_blocks=single)
