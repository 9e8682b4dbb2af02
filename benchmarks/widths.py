"""What real models lose at each width, against float32.

python benchmarks/widths.py    # needs what attention.py needs
"""

import copy
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from attention import dinov2, t5, whisper
from comfy_kitchen.backends.eager import w4a8_int8 as kitchen
from torch import nn

from comfy_int8 import Int8Linear, quantize_model
from comfy_int8.cli.demo import MODEL
from comfy_int8.ops.checks import BITS


def against_kitchen(model: nn.Module, quantized: nn.Module) -> float:
    """The largest ratio of our weight's error to comfy-kitchen's, among every seventh layer."""
    layers = [item for item in quantized.named_modules() if isinstance(item[1], Int8Linear)]
    ratios = []
    for name, layer in layers[::7]:
        w, layout = model.get_parameter(f"{name}.weight"), layer.layout
        sizes = layout.scale_groupsize, layout.convrot_groupsize
        *tensors, _, codebook = kitchen.quantize_w4a8_int8_weight(w, *sizes, bits=layout.bits)
        theirs = kitchen.dequantize_w4a8_int8_weight(*tensors, codebook, None, *sizes, w.dtype)
        ratios.append(float((layer.dequantize() - w).norm() / (theirs - w).norm()))
    return max(ratios)


def encoders() -> None:
    for load in (t5, dinov2, whisper):
        model, x = load()
        exact = model.float()(x)[0]
        for bits in reversed(BITS):
            quantized = quantize_model(copy.deepcopy(model), bits=bits)
            error = float((quantized(x)[0] - exact).norm() / exact.norm())
            rival = (
                f"; weights at most {against_kitchen(model, quantized):.3f} of kitchen's error"
                if bits < 8
                else ""
            )
            print(f"{load.__name__}, {bits} bits: {error:.1%}{rival}", flush=True)


def language_model() -> None:
    """On 8,192 tokens of Python's reference manual."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    windows = tokenizer(text, return_tensors="pt").input_ids[0, :8192].view(-1, 1, 512)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def scores(own: nn.Module) -> tuple[float, torch.Tensor]:
        losses, choices = [], []
        for ids in windows:
            logits = own(ids).logits[0, :-1]
            losses.append(F.cross_entropy(logits, ids[0, 1:]))
            choices.append(logits.argmax(-1))
        return float(torch.stack(losses).mean().exp()), torch.cat(choices)

    perplexity, expected = scores(model)
    print(f"{MODEL}, float32: perplexity {perplexity:.2f}")
    settings: list[dict[str, Any]] = [{"bits": bits} for bits in reversed(BITS)]
    settings += [{"bits": bits, "embeddings": True} for bits in (8, 4, {"*": 4, "embed_tokens": 4})]
    for options in settings:
        perplexity, choices = scores(quantize_model(copy.deepcopy(model), **options))
        same = float((choices == expected).float().mean())
        print(f"{options}: perplexity {perplexity:.2f}; the same next token {same:.1%}", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with torch.inference_mode():
        encoders()
        language_model()
