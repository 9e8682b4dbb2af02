"""Serves comfy-kitchen's calls, so that ComfyUI's INT8 models, RoPE and norms run on our kernels."""

from .backend import register_kitchen_backend, serves_kitchen

__all__ = ["register_kitchen_backend", "serves_kitchen"]
