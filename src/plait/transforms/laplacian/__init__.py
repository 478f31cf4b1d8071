"""The forward Laplacian, and the rewrite that substitutes it for the trace of a Hessian."""

from plait.transforms.laplacian.operator import Laplacian

__all__ = ["Laplacian"]
