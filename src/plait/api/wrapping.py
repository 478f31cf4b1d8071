"""The wrapper that the transforms return, and the argument checks that they share."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from plait import _torch
from plait.api.compiling import Compiled
from plait.api.wrapper import Wrapper, in_dynamo_graph
from plait.ir import located


class _Transformed(Wrapper):
    def __init__(self, func: Callable[..., Any], apply: Callable[..., Any]) -> None:
        super().__init__(func)
        self._call = functools.partial(apply, func)

    @_torch.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return in_dynamo_graph(self, args, kwargs)
        return self._call(args, kwargs)


@_torch.hidden_from_dynamo
def transformed(func: Callable[..., Any], apply: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that has the name of `func` and calls `apply(func, args, kwargs)`."""
    if not callable(func):
        raise TypeError(located(f"Expected a function to transform, got {type(func).__name__}."))
    wrapper = _Transformed(func, apply)
    if isinstance(func, Compiled):
        # No user code runs between the transform and the compiled function, so compiling the
        # transform too gives the same results, and avoids tracing it on every call.
        compiled = Compiled(wrapper, func.backend, func.check, func.dynamic)
        return compiled
    return wrapper


def name_of(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", type(func).__name__)


def check_chunk_size(transform: str, chunk_size: int | None) -> None:
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size <= 0):
        problem = f"{transform}: `chunk_size` should be greater than 0. Got {chunk_size!r}."
        raise ValueError(located(problem, "Give a positive int, or None for no chunks."))
