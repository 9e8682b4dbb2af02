"""`torch.ops.int8.attention`: its speed beside PyTorch's fused float32, and its error on real weights.

python benchmarks/attention.py    # needs transformers, matplotlib's sample photograph and espeak-ng
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.image
import torch
import torch.nn.functional as F
import transformers
from pretrained import SENTENCES, spoken
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from comfy_int8 import quantize_model
from comfy_int8.bench.timing import describe_machine, race

# Batch, heads, queries, keys, head size, and whether it is causal.
SHAPES = [
    (1, 24, 4608, 4608, 128, False),
    (1, 16, 3072, 1370, 64, False),
    (1, 12, 1500, 1500, 64, False),
    (2, 8, 1024, 1024, 80, False),
    (2, 8, 4096, 77, 40, False),
    (1, 32, 512, 512, 128, True),
    (1, 32, 20, 20, 128, True),
    (1, 32, 1, 2000, 128, False),
]


class Int8Attention(TorchFunctionMode):
    """Sends PyTorch's attention to ours, and counts the heads that came out other than in float32."""

    heads = int8_heads = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not F.scaled_dot_product_attention:
            return result
        q, k, v = args
        y = torch.ops.int8.attention(
            q, k, v, kwargs["attn_mask"], kwargs["is_causal"], kwargs["scale"]
        )
        errors = (y - result).norm(dim=(2, 3)) / result.norm(dim=(2, 3))
        self.heads += errors.numel()
        self.int8_heads += int((errors > 1e-4).sum())
        return y


def t5() -> tuple[nn.Module, Tensor]:
    name = "google/flan-t5-base"
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, truncation=True, max_length=300, return_tensors="pt").input_ids
    return transformers.T5EncoderModel.from_pretrained(name), ids


def dinov2() -> tuple[nn.Module, Tensor]:
    path = Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")
    photograph = torch.tensor(matplotlib.image.imread(path)).permute(2, 0, 1)[None] / 255
    pixels = (F.interpolate(photograph, (336, 336), mode="area") - 0.45) / 0.225
    return transformers.AutoModel.from_pretrained("facebook/dinov2-small"), pixels


def whisper() -> tuple[nn.Module, Tensor]:
    name = "openai/whisper-base"
    extract: Any = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(spoken(" ".join(SENTENCES[:6])), sampling_rate=16000, return_tensors="pt")
    return transformers.WhisperModel.from_pretrained(name).encoder, features.input_features


@torch.inference_mode()
def errors(load: Callable[[], tuple[nn.Module, Tensor]]) -> tuple[float, float, float]:
    """With INT8 linear layers, and with our attention too; then the share of heads that took INT8."""
    model, x = load()
    exact = model.float()(x)[0]
    linear = quantize_model(model)(x)[0]
    with Int8Attention() as mode:
        both = model(x)[0]
    alone, together = (float((y - exact).norm() / exact.norm()) for y in (linear, both))
    return alone, together, mode.int8_heads / mode.heads


def main() -> None:
    transformers.logging.set_verbosity_error()
    print(describe_machine())
    for batch, heads, queries, keys, size, is_causal in SHAPES:
        # With heads inside tokens, as a projection leaves them.
        qkv = [torch.randn(batch, n, heads, size).transpose(1, 2) for n in (queries, keys, keys)]
        both: dict[str, Any] = {
            "ours": torch.ops.int8.attention,
            "torch": F.scaled_dot_product_attention,
        }
        times = race({name: partial(f, *qkv, is_causal=is_causal) for name, f in both.items()}, 2)
        print(
            f"{batch} x {heads} heads of {size}, {queries} x {keys}{', causal' * is_causal}: "
            f"{times['ours'] * 1e3:.3g} ms, {times['torch'] / times['ours']:.2f}x"
        )
    for load in (t5, dinov2, whisper):
        alone, together, share = errors(load)
        print(
            f"{load.__name__}: {alone:.2%} with INT8 linear layers, {together:.2%} with attention, "
            f"{together / alone:.2f}x; {share:.0%} of the heads took INT8"
        )


if __name__ == "__main__":
    main()
