"""What a compiled function can see of its tensor arguments, beyond their pytree and types."""

from collections.abc import Hashable, Sequence

from torch import Tensor
from torch.nn import Parameter

from plait.tracing.core import subclasses


def kinds_of(tensors: Sequence[Tensor]) -> Hashable:
    """Return the part of a call's cache key that says which tensors are parameters or wrappers."""
    return tuple([(isinstance(x, Parameter), subclasses.is_wrapper(x)) for x in tensors])
