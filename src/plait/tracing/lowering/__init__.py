"""From one ATen call to a graph of primitives.

The routes are tried in order: a rule that emits primitives, a definition in terms of other
operators (this package's, or else PyTorch's decomposition), traced, and an opaque node that runs
the operator and borrows its backward formula. An operator that is pointwise or belongs to a family
of batching rules is never decomposed: its own kernel is faster, and its formula is the authority.
"""

from plait.tracing.lowering import (  # noqa: F401  (they fill the tables)
    activations,
    convolution,
    elementwise,
    families,
    indexing,
    layout,
    linalg,
    losses,
    normalisation,
    reductions,
    scattering,
)
from plait.tracing.lowering.routes import lower, unsupported_error

__all__ = ["lower", "unsupported_error"]
