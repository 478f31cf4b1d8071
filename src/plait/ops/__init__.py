"""The primitives, one family to a module, each with all its rules."""

# Importing this family gives `Value` its arithmetic operators.
from plait.ops import pointwise

__all__ = ["pointwise"]
