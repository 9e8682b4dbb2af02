"""Runs ComfyUI's loaders on models of any size, without ever touching their large tensors' memory."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE = 1 << 14


def tensor(*shape, dtype=torch.float32):
    return (torch.empty if math.prod(shape) > LARGE else torch.ones)(shape, dtype=dtype)


class Hollow(TorchDispatchMode):
    """An operator with a large operand only works out its results' shapes. `casts` counts INT8 codes
    that became floats."""

    casts = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if any(type(t) not in (torch.Tensor, torch.nn.Parameter) for t in given):
            return NotImplemented  # comfy-kitchen's quantised tensors take themselves apart
        if not given and args and isinstance(args[0], list) and math.prod(args[0]) > LARGE:
            return torch.empty(args[0], dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        if func.is_view or all(t.numel() <= LARGE for t in given):
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            result = args[0]
        else:
            shapes = func(
                *tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="meta"), args),
                **kwargs | ({"device": "meta"} if "device" in kwargs else {}),
            )
            result = tree_map_only(torch.Tensor, lambda t: tensor(*t.shape, dtype=t.dtype), shapes)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.casts += any(t.dtype == torch.int8 for t in given)
        return result
