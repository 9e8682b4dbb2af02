"""Random SAM 3D and SAME-S checkpoints and latents, with the real names and, by default, sizes."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

RESAMPLER = "decoder.layers.3."


def _linear(name: str, n: int, k: int, bias: bool = True) -> dict[str, Tensor]:
    weight = {f"{name}.weight": torch.randn(n, k) * k**-0.5}
    return weight | ({f"{name}.bias": torch.randn(n) / 10} if bias else {})


def sam3d_weights(width: int = 768, blocks: int = 12, gaussians: int = 4) -> dict[str, Tensor]:
    weights = {"offset_perturbation": torch.randn(gaussians, 3) / 2}
    weights |= _linear("input_layer", width, 8) | _linear("out_layer", 14 * gaussians, width)
    layers = {
        "attn.to_qkv": (3, 1),
        "attn.to_out": (1, 1),
        "mlp.mlp.0": (4, 1),
        "mlp.mlp.2": (1, 4),
    }
    for i in range(blocks):
        for name, (n, k) in layers.items():
            layer = _linear(f"blocks.{i}.{name}", n * width, k * width)
            weights |= {key: tensor.half() for key, tensor in layer.items()}
    return weights


def surface(voxels: int) -> tuple[Tensor, Tensor]:
    """The coordinates and features of the voxels nearest to a bumpy sphere, in the grid's order."""
    grid = torch.cartesian_prod(*[torch.arange(64)] * 3)
    point = grid - 31.5
    distance = point.norm(dim=1) - 26 - 3 * (point / 4).sin().prod(1)
    coords = grid[distance.abs().topk(voxels, largest=False).indices.sort().values]
    return torch.nn.functional.pad(coords, (1, 0)).int(), torch.randn(voxels, 8) * 2


def same_s_weights(width: int = 768, blocks: int = 6) -> dict[str, Tensor]:
    def norm(name: str, size: int) -> dict[str, Tensor]:
        values = (torch.rand(1) + 0.5, 1 + torch.randn(size) / 10, torch.randn(size) / 10)
        return {
            f"{name}.{key}": v for key, v in zip(("alpha", "gamma", "beta"), values, strict=True)
        }

    weights = {
        "bottleneck.running_std": torch.tensor([0.8]),
        RESAMPLER + "new_tokens": torch.randn(1, 1, width),
        RESAMPLER + "mapping.weight_g": torch.rand(512, 1, 1) / 4 + 0.2,
        RESAMPLER + "mapping.weight_v": torch.randn(512, width, 3),
        RESAMPLER + "mapping.bias": torch.randn(512) / 100,
    } | _linear("decoder.layers.1", width, 256)
    for i in range(blocks):
        block = norm("pre_norm", width) | norm("ff_norm", width)
        block |= norm("self_attn.q_norm", 64) | norm("self_attn.k_norm", 64)
        block |= _linear("self_attn.to_qkv", 5 * width, width, bias=False)
        block |= _linear("self_attn.to_out", width, width, bias=False)
        block |= _linear("ff.ff.0.proj", 6 * width, width) | _linear("ff.ff.2", width, 3 * width)
        weights |= {f"{RESAMPLER}transformers.{i}.{name}": t for name, t in block.items()}
    return weights


def folded_mapping(weights: Mapping[str, Tensor]) -> Tensor:
    gain, direction = (weights[f"{RESAMPLER}mapping.weight_{part}"] for part in "gv")
    return gain * direction / direction.norm(dim=(1, 2), keepdim=True)


def write_cpu_amx(weights: Mapping[str, Tensor], blob: Path) -> Path:
    """SAME-S as a blob and its manifest, with plain rounding."""
    arrays: dict[str, Tensor] = {}

    def linear(name: str, w: Tensor, bias: Tensor | None) -> None:
        codes, scale = torch.ops.int8.quantize(w)
        arrays.update({f"{name}.q": codes.t(), f"{name}.scale": scale.flatten()})
        arrays.update({} if bias is None else {f"{name}.b": bias})

    def layer(name: str, source: str) -> None:
        if f"{source}.alpha" in weights:
            arrays.update(
                {f"{name}.{k}": weights[f"{source}.{k}"] for k in ("alpha", "gamma", "beta")}
            )
        else:
            linear(name, weights[f"{source}.weight"], weights.get(f"{source}.bias"))

    arrays["running_std"] = weights["bottleneck.running_std"]
    layer("project_in", "decoder.layers.1")
    arrays["new_tokens"] = weights[RESAMPLER + "new_tokens"].flatten()
    names = {"pre": "pre_norm", "qkv": "self_attn.to_qkv", "qn": "self_attn.q_norm"}
    names |= {"kn": "self_attn.k_norm", "out": "self_attn.to_out", "ff": "ff_norm"}
    names |= {"glu": "ff.ff.0.proj", "proj": "ff.ff.2"}
    for i in range(sum(name.endswith("pre_norm.alpha") for name in weights)):
        for name, source in names.items():
            layer(f"b{i}.{name}", f"{RESAMPLER}transformers.{i}.{source}")
    linear("conv", folded_mapping(weights).flatten(1), weights[RESAMPLER + "mapping.bias"])

    with blob.open("wb") as data, blob.with_name(f"{blob.stem}_manifest.txt").open("w") as manifest:
        for name, array in arrays.items():
            kind = "i8" if array.dtype == torch.int8 else "f32"
            print(name, kind, data.tell(), array.numel(), *array.shape, file=manifest)
            data.write(array.numpy().tobytes())
    return blob
