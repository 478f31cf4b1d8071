"""Local rewrites, tried on each node as it is built. They keep values and derivatives.

They aim at one normal form: a broadcast stands as late as it can, so that nothing is computed
once for each repeat, and a structural zero is never computed with.
"""

from plait.transforms.rewrites import arithmetic, contraction, layout
from plait.transforms.rewrites.matching import rewrite

__all__ = ["arithmetic", "contraction", "layout", "rewrite"]
