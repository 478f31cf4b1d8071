"""The exception types by which one part of plait tells another to take a fallback.

Those that can reach the user subclass the built-in type that PyTorch would raise.
"""

from plait import _torch


class ConcretizationError(Exception):
    """Python asked for the value of a placeholder, which has a type but no data."""


class UntraceableError(RuntimeError):
    """A graph cannot express what the code did, though the code may work on real tensors."""


class UntraceableOperationError(UntraceableError, NotImplementedError):
    """An `UntraceableError` for an operation that plait does not implement on tracers."""


def stems_from(error: BaseException, kind: type[Exception]) -> bool:
    """Return whether `error` is a `kind`, or wraps one and quotes its message."""
    return any(isinstance(each, kind) for each in _torch.with_quoted_causes(error))
