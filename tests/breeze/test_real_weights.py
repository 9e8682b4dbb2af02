"""The parts of Breeze that published models share, on those models' weights, against transformers."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import assert_same, relative_error
from huggingface_hub import hf_hub_download

from comfy_int8.checkpoint import open_checkpoint
from comfy_int8.config import Config
from comfy_int8.models.breeze.codec_encoder import CodecEncoder
from comfy_int8.models.transformer import gated_transformer
from comfy_int8.models.weights import Weights

MIMI, SMOLLM = "kyutai/mimi", "HuggingFaceTB/SmolLM2-135M-Instruct"


def published(name):
    weights, config = (hf_hub_download(name, file) for file in ("model.safetensors", "config.json"))
    return open_checkpoint(weights), Config.read(Path(config))


@torch.inference_mode()
def test_the_codecs_encoder_gives_mimis_codes():
    checkpoint, config = published(MIMI)
    # Within Mimi's window of ten seconds, which Breeze's encoder does not have; and no whole frame.
    time = torch.arange(24000 * 4 + 777) / 24000
    voice = sum((2 * torch.pi * k * (120 * time + 9 * time**2)).sin() / k for k in range(1, 20))
    clip = voice * (5 * time).sin().abs() / 8 + torch.randn_like(time) / 200
    expected = transformers.MimiModel.from_pretrained(MIMI).encode(
        clip[None, None], num_quantizers=16
    )
    codes = CodecEncoder(Weights(checkpoint), config, 16, 2048)(clip)
    assert len(codes[:, 0].unique()) > 10
    assert_same(codes, expected.audio_codes[0].T)


@pytest.mark.parametrize(("precision", "limit"), [("stored", 1e-4), ("int8", 0.1)])
@torch.inference_mode()
def test_the_gated_transformer_and_its_cache_are_smollm2s(precision, limit):
    checkpoint, config = published(SMOLLM)
    config.values["head_dim"] = 64
    weights = Weights.at_precision(checkpoint, precision) / "model"
    stack, norm = gated_transformer(weights, config), weights.float32("norm.weight", 576)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    text = "The capital of France is Paris, and the capital of Italy is Rome. " * 3
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids
    x, cache = model.model.embed_tokens(ids), stack.new_cache(1, ids.shape[1])
    # A prompt, a few tokens at once, and then one at a time.
    starts = [0, 20, *range(25, ids.shape[1])]
    parts = zip(starts, x.tensor_split(starts[1:], 1), strict=True)
    y = torch.cat([stack(part, cache, start) for start, part in parts], 1)
    logits = model.lm_head(F.rms_norm(y, (576,), norm, stack.sizes.eps))
    assert relative_error(logits, model(ids).logits) < limit
