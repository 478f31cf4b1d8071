"""From one ATen call to a graph of primitives.

The routes are tried in order: this package's definition in terms of other operators, a rule that
emits primitives, PyTorch's decomposition, and an opaque node that runs the operator and borrows
its backward formula. An operator that is pointwise or belongs to a family of batching rules is
never decomposed: its own kernel is faster, and its formula is the authority.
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
    pooling,
    reductions,
    scattering,
)
from plait.tracing.lowering.routes import lower, unsupported_error

__all__ = ["lower", "unsupported_error"]
