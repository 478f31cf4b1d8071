"""Detecting code that cannot run on tracers, usually because it needs a tensor's data.

The nearest enclosing fallback then runs the code on real tensors: one `Function` or TorchScript
call as a foreign node, a control-flow body as plain Python, or else the whole function eagerly.
"""

import contextlib
from collections.abc import Iterator

from plait import _torch
from plait.ir import located
from plait.ir.errors import ConcretizationError, UntraceableError, stems_from
from plait.ir.threads import Local


class NeedsRealTensors(ConcretizationError):
    """The code around this point must run on real tensors. `what` opens the message."""

    def __init__(self, what: str) -> None:
        super().__init__(located(f"{what} needs real tensors, and here there are none."))


def needs_real_tensors(error: BaseException) -> bool:
    """Return whether the code that raised `error` should be run again on real tensors."""
    return (
        isinstance(error, NeedsRealTensors)
        or stems_from(error, UntraceableError)
        or _torch.is_missing_data_error(error)
    )


class _LocalFallbacks(Local):
    """How many `local_fallback` blocks this thread is inside."""

    depth = 0


_local_fallbacks = _LocalFallbacks()


@contextlib.contextmanager
def local_fallback() -> Iterator[None]:
    """Mark a block whose caller can turn it into one foreign node if it needs real tensors.

    That is cheaper than concretizing inside the block, which can take a trace for each example.
    """
    _local_fallbacks.depth += 1
    try:
        yield
    finally:
        _local_fallbacks.depth -= 1


def has_local_fallback() -> bool:
    """Return whether this thread is inside a `local_fallback` block."""
    return _local_fallbacks.depth > 0
