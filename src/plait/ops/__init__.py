"""The primitives, one family to a module. `base.py` describes what a primitive declares."""

# Importing `pointwise` registers the arithmetic operators of `Value`.
from plait.ops import pointwise

__all__ = ["pointwise"]
