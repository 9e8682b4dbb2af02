"""A tiny random LLaVA, and its tensors as MLC stores them."""

import re

import torch
import transformers


def tiny_llava():
    common = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**common, image_size=28, patch_size=14),
        text_config=transformers.LlamaConfig(**common, num_key_value_heads=2, vocab_size=100),
        image_token_index=99,
        image_seq_length=4,
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def as_mlc(model):
    tensors = {}
    for name, tensor in model.state_dict().items():
        name = re.sub(
            r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name
        )
        name = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
        name = name.replace("lm_head", "language_model.lm_head")
        if name.startswith("language_model"):
            name = re.sub("(gate|up)_proj", "gate_up_proj", re.sub("[qkv]_proj", "qkv_proj", name))
        tensors[name] = (
            torch.cat((tensors[name], tensor.half())) if name in tensors else tensor.half()
        )
    return tensors.items()
