"""Breeze's backbone and depth decoder in straightforward PyTorch, with none of our operators.

It is the benchmark's baseline, and the tests' second opinion.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from comfy_int8.config import Config
from comfy_int8.models.transformer import rope_frequencies

Cache = dict[int, tuple[Tensor, Tensor]]


class Stack:
    def __init__(self, tensors: dict[str, Tensor], prefix: str, config: dict[str, Any]) -> None:
        self.w = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        self.config = config
        frequencies = rope_frequencies(Config(Path(), config), config["head_dim"])
        angles = (torch.arange(2048)[:, None] * frequencies).repeat(1, 2)
        self.cos, self.sin = (t.to(self.w["norm.weight"]) for t in (angles.cos(), angles.sin()))

    def norm(self, x: Tensor, name: str) -> Tensor:
        weight = self.w.get(f"{name}.weight")
        return (
            x
            if weight is None
            else F.rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])
        )

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.w[f"{name}.weight"])

    def attention(self, x: Tensor, layer: int, cache: Cache) -> Tensor:
        name, past = f"layers.{layer}.self_attn", cache[layer][0].shape[2] if layer in cache else 0
        q, k, v = (
            self.linear(x, f"{name}.{part}_proj")
            .unflatten(2, (-1, self.config["head_dim"]))
            .transpose(1, 2)
            for part in "qkv"
        )
        cos, sin = self.cos[past : past + x.shape[1]], self.sin[past : past + x.shape[1]]

        def turn(heads: Tensor) -> Tensor:
            front, back = heads.chunk(2, -1)
            return heads * cos + torch.cat((-back, front), -1) * sin

        q, k = turn(self.norm(q, f"{name}.q_norm")), turn(self.norm(k, f"{name}.k_norm"))
        if past:
            k, v = torch.cat((cache[layer][0], k), 2), torch.cat((cache[layer][1], v), 2)
        cache[layer] = k, v
        y = F.scaled_dot_product_attention(q, k, v, is_causal=not past, enable_gqa=True)
        return self.linear(y.transpose(1, 2).flatten(2), f"{name}.o_proj")

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        """The last token's normed state."""
        for i in range(self.config["num_hidden_layers"]):
            x = x + self.attention(self.norm(x, f"layers.{i}.input_layernorm"), i, cache)
            y, mlp = self.norm(x, f"layers.{i}.post_attention_layernorm"), f"layers.{i}.mlp"
            y = F.silu(self.linear(y, f"{mlp}.gate_proj")) * self.linear(y, f"{mlp}.up_proj")
            x = x + self.linear(y, f"{mlp}.down_proj")
        return self.norm(x[:, -1], "norm")


class PlainBreeze:
    """Greedy, with no penalty and no guidance."""

    def __init__(self, file: Path, dtype: torch.dtype, device: str = "cpu") -> None:
        config, stored = (
            json.loads(file.with_name("config.json").read_bytes()),
            safe_open(file, "pt"),
        )
        names = [n for n in stored.offset_keys() if n.startswith(("backbone", "depth", "lm_head"))]
        self.w = {name: stored.get_tensor(name).to(device, dtype) for name in names}
        self.backbone = Stack(self.w, "backbone_model.", config["backbone_config"])
        self.depth = Stack(self.w, "depth_decoder.model.", config["depth_decoder_config"])
        self.table = self.depth.w["embed_tokens.weight"].unflatten(0, (16, -1))
        self.size = config["codec_config"]["codebook_size"]

    def start(self, prompt: Tensor) -> None:
        self.cache: Cache = {}
        self.state = self.backbone(prompt[None].to(self.table), self.cache)

    def frame(self) -> Tensor:
        codes = [F.linear(self.state, self.w["lm_head.weight"])[:, : self.size].argmax(1)]
        cache: Cache = {}
        x = torch.stack((self.state, self.table[0, codes[0]]), 1)
        for book, head in enumerate(self.w["depth_decoder.codebooks_head.weight"], 1):
            y = self.depth(self.depth.linear(x, "inputs_embeds_projector"), cache)
            codes.append((y @ head)[:, : self.size].argmax(1))
            x = self.table[book, codes[-1]][:, None]
        frame = torch.cat(codes)
        self.state = self.backbone(self.table[range(16), frame].sum(0)[None, None], self.cache)
        return frame
