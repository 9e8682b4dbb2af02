"""Picks codes from logits, row by row and without leaving the device."""

import math
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

_WHOLE = 2**38  # a probability of 1, as an integer
_DRAWS = 2**24  # the values that a uniform float32 takes


def _as_integers(probabilities: Tensor) -> Tensor:
    """Their running sum is the same in any order, and a GPU's order depends on the batch."""
    return (probabilities * _WHOLE).long()


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.1

    def __post_init__(self) -> None:
        for name, fits, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 (greedy) or more"),
            (
                "top_k",
                isinstance(self.top_k, Integral) and int(self.top_k) >= 0,
                "a whole number, 0 for all",
            ),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
        ):
            if not fits:
                raise ValueError(f"{name} must be {wanted}, got {getattr(self, name)!r}")

    def penalize(self, logits: Tensor, seen: Tensor) -> Tensor:
        penalty = self.repetition_penalty
        return torch.where(
            seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits
        )

    def probabilities(self, logits: Tensor) -> Tensor:
        top = logits.topk(min(self.top_k or 1, logits.shape[-1])).values
        # With the largest logit at 0, no temperature can overflow.
        scaled = (logits - top[..., :1]) / max(self.temperature, 1e-30)
        if self.top_k:
            scaled = scaled.masked_fill(logits < top[..., -1:], -math.inf)
        if self.top_p < 1:
            ranked, order = scaled.softmax(-1).sort(descending=True, stable=True)
            shares = _as_integers(ranked)
            beyond = shares.cumsum(-1) - shares > int(self.top_p * _WHOLE)
            scaled = scaled.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)
        return scaled.softmax(-1)

    def pick(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """One class for each row. `uniform` is [rows, 1], drawn from [0, 1)."""
        if self.temperature == 0:
            return logits.argmax(-1)
        totals = _as_integers(self.probabilities(logits)).cumsum(-1)
        target = (uniform * _DRAWS).long() * totals[:, -1:] // _DRAWS
        # Logits that are not finite give nonsense, which must still be a class. The caller finds them.
        return (totals <= target).sum(-1).clamp_max(logits.shape[-1] - 1)
