"""Peephole rewrites, tried on each node as it is emitted. They keep values and derivatives.

They lead to one canonical form. Broadcasts are sunk as far towards the outputs as possible, so that
no op computes the same element many times. Structural zeros (the `Zero` op, like JAX's symbolic
zeros) are propagated and never computed with.
"""

from plait.transforms.rewrites import arithmetic, checks, contraction, indexing, layout
from plait.transforms.rewrites.matching import rewrite

__all__ = ["arithmetic", "checks", "contraction", "indexing", "layout", "rewrite"]
