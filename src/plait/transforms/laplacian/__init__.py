"""The forward Laplacian, and the rewrite that finds one in the trace of a Hessian."""

from plait.transforms.laplacian.operator import Laplacian

__all__ = ["Laplacian"]
