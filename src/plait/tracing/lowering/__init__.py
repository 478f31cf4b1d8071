"""From one ATen call to a graph of primitives.

There are three routes, tried in order: a rule in this package, PyTorch's decomposition of the
operator, traced, or an opaque node that runs the operator and borrows its backward formula.
"""

from plait.tracing.lowering import convolution, elementwise, indexing, layout, linalg, reductions  # noqa: F401
from plait.tracing.lowering.routes import lower, unsupported_error

__all__ = ["lower", "unsupported_error"]
