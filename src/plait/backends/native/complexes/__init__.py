"""Kernels compute in real numbers, so a complex graph is first restated in its two parts."""

from plait.backends.native.complexes.parts import in_real_parts

__all__ = ["in_real_parts"]
