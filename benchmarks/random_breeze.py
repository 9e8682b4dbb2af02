"""Writes a Breeze-TTS-2 folder of random weights, at full size for benchmarks or tiny for tests.

python benchmarks/random_breeze.py FOLDER    # 17 GB: BF16, all-INT8 and hybrid weights
"""

import itertools
import json
import math
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers

from comfy_int8.checkpoint import (
    Checkpoint,
    Recipe,
    StoredTensor,
    convert,
    open_checkpoint,
    write_checkpoint,
)

Json = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

CONTROL = ["<|AUDIO|>", "<|audio_eos|>", *(f"[S{i}]" for i in range(10)), "<ins_bos>", "<ins_eos>"]


def _stack(*sizes: int, **more: Any) -> Json:
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    return dict(zip(keys.split(), sizes, strict=True)) | more


def configs(full: bool) -> tuple[Json, Json]:
    """The model's and the codec's. The tiny sizes differ from the real ones in every way they can."""

    def either(real: Any, tiny: Any) -> Any:
        return real if full else tiny

    llama3 = {
        "rope_type": "llama3",
        "factor": 32.0,
        "original_max_position_embeddings": 16,
        "low_freq_factor": 1 / 512,
        "high_freq_factor": 1 / 128,
    }
    text = _stack(
        *either((26, 1152, 6912, 4, 1, 256), (2, 64, 256, 2, 1, 32)),
        rms_norm_eps=1e-6,
        sliding_window=either(512, 7),
        query_pre_attn_scalar=either(256, 20),
        eoi_token_index=either(256000, 4),
        vocab_size=either(262158, 400),
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    )
    period = either(6, 2)
    text["layer_types"] = [
        "sliding_attention" if (i + 1) % period else "full_attention"
        for i in range(text["num_hidden_layers"])
    ]
    model = {
        "model_type": "breeze",
        "num_codebooks": 16,
        "vocab_size": either(2051, 43),
        "codebook_eos_token_id": 0,
        "max_position_embeddings": 2048,
        "codec_config": {"codebook_size": either(2048, 40)},
        "text_encoder_config": text,
        "backbone_config": _stack(
            *either((28, 2048, 6144, 16, 8, 128), (2, 128, 256, 4, 2, 16)),
            rms_norm_eps=1e-6,
            rope_theta=1e6,
        ),
        "depth_decoder_config": _stack(
            *either((12, 1024, 8192, 8, 2, 128), (1, 64, 192, 4, 1, 16)),
            rms_norm_eps=1e-5,
            rope_theta=5e5,
            rope_scaling=llama3,
        ),
    }
    codec = {
        "input_sample_rate": 24000,
        "output_sample_rate": 24000,
        "decoder_config": _stack(
            *either((8, 512, 1024, 16, 16, 64), (1, 20, 28, 2, 2, 8)),
            rms_norm_eps=1e-5,
            rope_theta=1e4,
            sliding_window=either(72, 5),
            latent_dim=either(1024, 12),
            codebook_dim=either(512, 8),
            decoder_dim=either(1536, 32),
            upsampling_ratios=[2, 2],
            upsample_rates=[8, 5, 4, 3],
        ),
        "encoder_config": _stack(
            *either((8, 512, 2048, 8, 8, 64), (1, 16, 24, 2, 2, 8)),
            norm_eps=1e-5,
            rope_theta=1e4,
            num_filters=either(64, 2),
            codebook_dim=either(256, 4),
            upsampling_ratios=[8, 6, 5, 4],
        ),
    }
    return model, codec


def _layers(
    prefix: str, config: Json, vectors: str, head_norms: bool = False, gated: bool = True
) -> Shapes:
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    width, kv_width = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(vectors.split(), (hidden,))
    for name, n in (("q", width), ("k", kv_width), ("v", kv_width)):
        shapes[f"self_attn.{name}_proj.weight"] = (n, hidden)
    shapes["self_attn.o_proj.weight"] = (hidden, width)
    *ups, down = ("gate_proj", "up_proj", "down_proj") if gated else ("fc1", "fc2")
    shapes |= {f"mlp.{up}.weight": (inner, hidden) for up in ups} | {
        f"mlp.{down}.weight": (hidden, inner)
    }
    if head_norms:
        shapes |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    for i in range(config["num_hidden_layers"]):
        yield from ((f"{prefix}.layers.{i}.{name}", shape) for name, shape in shapes.items())
    if gated:
        yield f"{prefix}.norm.weight", (hidden,)


def _with_bias(name: str, *shape: int, outputs: int = 0) -> Shapes:
    yield f"{name}.weight", shape
    yield f"{name}.bias", (outputs or shape[0],)


_NORMS = "input_layernorm.weight post_attention_layernorm.weight"
_SCALES = " self_attn_layer_scale.scale mlp_layer_scale.scale"


def model_shapes(config: Json) -> Shapes:
    text, backbone, depth = (
        config[f"{n}_config"] for n in ("text_encoder", "backbone", "depth_decoder")
    )
    width, classes = backbone["hidden_size"], config["vocab_size"]
    gemma = " ".join(
        f"{side}_{part}_layernorm.weight"
        for side in ("pre", "post")
        for part in ("self_attn", "feedforward")
    )
    yield from _layers("text_encoder", text, gemma, head_norms=True)
    yield from _layers("backbone_model", backbone, _NORMS, head_norms=True)
    yield from _layers("depth_decoder.model", depth, _NORMS)
    yield "text_encoder.embed_tokens.weight", (text["vocab_size"], text["hidden_size"])
    yield "text_encoder.embed_tokens.eoi_embedding", (text["hidden_size"],)
    yield "text_encoder_proj.weight", (width, text["hidden_size"])
    yield "lm_head.weight", (classes + 1, width)
    yield "depth_decoder.model.embed_tokens.weight", (16 * classes, width)
    yield "depth_decoder.model.inputs_embeds_projector.weight", (depth["hidden_size"], width)
    yield "depth_decoder.codebooks_head.weight", (15, depth["hidden_size"], classes)
    yield "embed_text_tokens.weight", (text["vocab_size"], width)  # never used, as in the real file


def _decoder_shapes(config: Json, size: int) -> Shapes:
    latent, hidden, width = config["latent_dim"], config["hidden_size"], config["codebook_dim"]
    for group, books in (("first", 1), ("rest", 15)):
        yield f"quantizer.rvq_{group}.output_proj.weight", (width, width // 2, 1)
        for i in range(books):
            yield f"quantizer.rvq_{group}.vq.layers.{i}._codebook.embedding_sum", (size, width // 2)
            yield f"quantizer.rvq_{group}.vq.layers.{i}._codebook.cluster_usage", (size,)
    yield from _with_bias("pre_conv.conv", latent, width, 3)
    yield from _with_bias("pre_transformer.input_proj", hidden, latent)
    yield from _layers("pre_transformer", config, _NORMS + _SCALES)
    yield from _with_bias("pre_transformer.output_proj", latent, hidden)
    for i, rate in enumerate(config["upsampling_ratios"]):
        yield from _with_bias(f"upsample.{i}.0.conv", latent, latent, rate)
        yield from _with_bias(f"upsample.{i}.1.dwconv.conv", latent, 1, 7)
        yield from _with_bias(f"upsample.{i}.1.norm", latent)
        yield from _with_bias(f"upsample.{i}.1.pwconv1", 4 * latent, latent)
        yield from _with_bias(f"upsample.{i}.1.pwconv2", latent, 4 * latent)
        yield f"upsample.{i}.1.gamma", (latent,)
    channels = config["decoder_dim"]
    yield from _with_bias("decoder.0.conv", channels, latent, 7)
    snakes = {}
    for i, rate in enumerate(config["upsample_rates"], 1):
        block = f"decoder.{i}.block"
        snakes[f"{block}.0"] = channels
        yield from _with_bias(
            f"{block}.1.conv", channels, channels // 2, 2 * rate, outputs=channels // 2
        )
        channels //= 2
        for unit in (2, 3, 4):
            for half, taps in ((1, 7), (2, 1)):
                snakes[f"{block}.{unit}.act{half}"] = channels
                yield from _with_bias(f"{block}.{unit}.conv{half}.conv", channels, channels, taps)
    yield from _with_bias("decoder.6.conv", 1, channels, 7)
    for name, count in (snakes | {"decoder.5": channels}).items():
        yield from ((f"{name}.{part}", (count,)) for part in ("alpha", "beta"))


def _encoder_shapes(config: Json, size: int) -> Shapes:
    channels, hidden, width = config["num_filters"], config["hidden_size"], config["codebook_dim"]
    yield from _with_bias("encoder.layers.0.conv", channels, 1, 7)
    for i, rate in enumerate(reversed(config["upsampling_ratios"])):
        yield from _with_bias(
            f"encoder.layers.{3 * i + 1}.block.1.conv", channels // 2, channels, 3
        )
        yield from _with_bias(
            f"encoder.layers.{3 * i + 1}.block.3.conv", channels, channels // 2, 1
        )
        yield from _with_bias(f"encoder.layers.{3 * i + 3}.conv", 2 * channels, channels, 2 * rate)
        channels *= 2
    yield from _with_bias("encoder.layers.14.conv", hidden, channels, 3)
    vectors = f"{_NORMS} {_NORMS.replace('weight', 'bias')}{_SCALES}"
    yield from _layers("encoder_transformer", config, vectors, gated=False)
    yield "downsample.conv.weight", (hidden, hidden, 4)
    for group, books in (("semantic", 1), ("acoustic", 15)):
        prefix = f"quantizer.{group}_residual_vector_quantizer"
        yield f"{prefix}.input_proj.weight", (width, hidden, 1)
        for i in range(books):
            yield f"{prefix}.layers.{i}.codebook.embed_sum", (size, width)
            yield f"{prefix}.layers.{i}.codebook.cluster_usage", (size,)


def codec_shapes(config: Json, size: int) -> Shapes:
    for part, shapes in (("decoder", _decoder_shapes), ("encoder", _encoder_shapes)):
        yield from (
            (f"{part}.{name}", shape) for name, shape in shapes(config[f"{part}_config"], size)
        )


def _random(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Gaussian values, of a size that keeps the activations near 1."""
    values = torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if name.endswith(("norm.weight", "cluster_usage")) and not name.startswith("text_encoder"):
        return values.normal_(1, 0.1, generator=generator)
    fan_in = shape[1] if "codebooks_head" in name else math.prod(shape[1:])
    spread = 0.1 if len(shape) == 1 else fan_in**-0.5 * (0.5 if ".conv." in name else 1)
    values.normal_(0, spread, generator=generator)
    if name == "lm_head.weight":
        values[-1] = 0  # the end of speech gets a middling logit, which a small top_k never reaches
    return values


def _tokenizer(full: bool) -> Tokenizer:
    """Like Gemma's: characters, with bytes as the fallback.

    At full size it has as many tokens and merges, since they decide its loading time and memory.
    """
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<end_of_image>"]
    pieces = [*special, *(f"<0x{i:02X}>" for i in range(256)), "▁", *map(chr, range(33, 127))]
    letters = "▁abcdefghijklmnopqrstuvwxyz"
    words = (
        "".join(word) for size in (2, 3, 4) for word in itertools.product(letters, repeat=size)
    )
    merged = list(itertools.islice(words, 262144 - len(pieces) if full else 0))
    merges = [(word[:i], word[i:]) for word in merged for i in range(1, min(len(word), 3))]
    vocabulary = {piece: i for i, piece in enumerate(pieces + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(CONTROL)
    return tokenizer


RECIPES = {
    "int8-convrot": Recipe(),
    "int8-hybrid": Recipe(exclude="depth_decoder"),
    "w4a8-convrot": Recipe(bits=4),
}


def write_folder(folder: Path, full: bool) -> Path:
    """Returns the path of the BF16 weights."""
    model, codec = configs(full)
    for place, config, shapes, dtype in (
        (folder, model, model_shapes(model), torch.bfloat16),
        (
            folder / "audio_tokenizer",
            codec,
            codec_shapes(codec, model["codec_config"]["codebook_size"]),
            torch.float32,
        ),
    ):
        place.mkdir(parents=True, exist_ok=True)
        (place / "config.json").write_text(json.dumps(config))
        entries = {
            n: StoredTensor(dtype, shape, partial(_random, n, shape, dtype)) for n, shape in shapes
        }
        write_checkpoint(Checkpoint(place, entries), place / "model.safetensors")
    _tokenizer(full).save(str(folder / "tokenizer.json"))
    return folder / "model.safetensors"


if __name__ == "__main__":
    weights = write_folder(Path(sys.argv[1]), full=True)
    for kind, recipe in RECIPES.items():
        convert(open_checkpoint(weights), weights.with_name(f"model-{kind}.safetensors"), recipe)
