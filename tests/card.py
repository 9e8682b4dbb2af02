"""Lets the operators' tests, which are written for CPU tensors, run on a card."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._pytree import tree_map_only

from comfy_int8.ops import cuda


def same_layout_on(device, tensor):
    moved = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(moved.untyped_storage(), *layout)


class Moving:
    """Operators whose arguments go to a device, and whose results come back."""

    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        def call(*args, **kwargs):
            moved = tree_map_only(
                torch.Tensor, lambda t: same_layout_on(self.device, t), (args, kwargs)
            )
            result = getattr(torch.ops.int8, name)(*moved[0], **moved[1])
            if name == "_attention":
                args[1].copy_(moved[0][1])
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        return call


@contextmanager
def on_card(forced):
    device = torch.device("cuda", torch.cuda.current_device())
    assert cuda.passed_families(device)
    if not set(forced) <= cuda.passed_families(device):
        pytest.skip(f"this card has no {forced}")
    with cuda.only_families(forced) if forced else nullcontext():
        yield Moving(device)
