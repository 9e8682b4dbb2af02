"""A language model's output head in INT8. ComfyUI widens all of it to float32 for every token."""

from types import SimpleNamespace
from typing import Any

import comfy.ops
from torch import Tensor, nn

from .base import Patch, Trials, is_close, is_plain, is_untouched, probe
from .linear import Int8Weight

_HEADS = ("lm_head", "embed_tokens")  # the second serves where the two are tied


def _plain_class(module: nn.Module) -> Any:
    """The class whose `logits` is the product itself. A model's own may go on to cap or mask it."""
    owners = [kind for kind in type(module).__mro__ if "logits" in vars(kind)]
    return next((kind for kind in owners if kind.__module__ == "comfy.text_encoders.llama"), None)


def head_name(module: Any) -> str | None:
    """Where the head is, within a module that generates text."""
    if _plain_class(module) is None or not hasattr(module, "model"):
        return None
    return next((f"model.{name}" for name in _HEADS if hasattr(module.model, name)), None)


class HeadPatch(Patch):
    method = "logits"

    def __init__(self, module: nn.Module, name: str, weight: Int8Weight, trials: Trials) -> None:
        super().__init__(module, trials)
        self._name = name.removeprefix("model.")
        self._weight = weight
        self._plain = _plain_class(module)
        # A twin that shares the module's attributes, and has our product just ahead of the plain one.
        ours = type("Int8Head", (self._plain,), {"logits": lambda _, x: self._product(x)})
        own: Any = type(module)
        bases = (ours,) if own.logits is self._plain.logits else (own, ours)
        twin: Any = type("Twin", bases, {})
        self._twin = object.__new__(twin)
        self._twin.__dict__ = vars(module)

    def _is_plain_product(self) -> bool:
        """Tried on a small stand-in, since the real head would take gigabytes."""
        layers = {
            name: comfy.ops.manual_cast.Linear(8, 4, bias=False)
            for name in _HEADS
            if hasattr(self.module.model, name)
        }
        for layer, weight in zip(layers.values(), probe(2, 4, 8), strict=False):
            layer.weight = nn.Parameter(weight, requires_grad=False)
        stand_in = SimpleNamespace(model=SimpleNamespace(config=self.module.model.config, **layers))
        x = probe(1, 3, 8)
        return is_close(layers[self._name](x[:, -1:]), self._plain.logits(stand_in, x), 1e-5)

    def _product(self, x: Tensor) -> Tensor:
        head = self._weight.module
        is_known = is_untouched(head) and getattr(head, "bias", None) is None
        matrix = self._weight.current() if is_known else None
        return self._plain.logits(self.module, x) if matrix is None else matrix.linear(x[:, -1:])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        serves = len(args) == 1 and not kwargs and is_plain(args[0])
        if serves and self.is_trusted(self, self._is_plain_product):
            return type(self._twin).logits(self._twin, *args)
        return self.stock(*args, **kwargs)
