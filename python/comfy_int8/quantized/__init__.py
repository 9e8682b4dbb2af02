"""A quantised weight and its layout, as every other part of the package holds them."""

from .layout import TensorWiseINT8Layout
from .operands import Operands, Weight
from .weight import QuantizedWeight

__all__ = ["Operands", "QuantizedWeight", "TensorWiseINT8Layout", "Weight"]
