"""What a compiled function can see of its tensor arguments, beyond their pytree and types."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from plait.tracing.core import subclasses


def kinds_of(tensors: Sequence[Tensor]) -> Hashable:
    """Return the part of a call's cache key that says which tensors are parameters or wrappers."""
    return tuple([(isinstance(x, Parameter), subclasses.is_wrapper(x)) for x in tensors])


class ArgumentState:
    """`kinds_of`, in the form that `Compiled` calls."""

    reads_grads = False

    def of(self, tensors: Sequence[Tensor]) -> tuple[Hashable, list[Tensor] | None]:
        return kinds_of(tensors), None

    def bound(self, *_: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
