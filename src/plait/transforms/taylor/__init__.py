"""Taylor mode: all derivatives along a curve up to some order, in one forward pass.

Griewank and Walther, "Evaluating Derivatives" (2008), chapter 13.
"""

from plait.transforms.taylor.operator import Jet

__all__ = ["Jet"]
