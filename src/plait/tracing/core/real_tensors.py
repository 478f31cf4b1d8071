"""Noticing that code wants a tensor's memory, which a tracer does not have."""

import contextlib
from collections.abc import Iterator

from plait import _torch
from plait.ir import located
from plait.ir.errors import ConcretizationError
from plait.ir.threads import Local

# How the want of storage shows in errors that plait does not raise itself, or only at run time.
_SYMPTOMS = (
    "Cannot access data pointer",
    "its data is not allocated yet",
    "is not supported for tensor subclasses",
    "is read-only",  # a write to a tracer's array
    "failed in the TorchScript interpreter",  # which hides the cause; a real run shows it
    "saved during recomputation",  # a backward pass through a checkpoint from outside
    "Do not reshape in place",  # such as `resize_` of a tensor from outside
    "Attempted to use an uninitialized parameter",  # a lazy module's first call
    "sparse tensors only as constant factors",
    "sparse, nested or quantized tensors",
    "NestedTensorImpl doesn't support sizes",
    "assigning to .data cannot change",
    "a write through a view of another dtype",
    "returns shapes that depend on the values",
    _torch.MISSED_APPLY,
)


class NeedsRealTensors(ConcretizationError):
    """The code around this point must run on real tensors."""

    def __init__(self, what: str) -> None:
        super().__init__(located(f"{what} needs real tensors, and here there are none."))


def needs_real_tensors(error: BaseException) -> bool:
    if isinstance(error, RuntimeError | ValueError):
        return any(symptom in str(error) for symptom in _SYMPTOMS)
    return isinstance(error, NeedsRealTensors)


class _LocalFallbacks(Local):
    depth = 0


_local_fallbacks = _LocalFallbacks()


@contextlib.contextmanager
def local_fallback() -> Iterator[None]:
    """Trace code that can become one foreign node, which costs less than a trace per example."""
    _local_fallbacks.depth += 1
    try:
        yield
    finally:
        _local_fallbacks.depth -= 1


def has_local_fallback() -> bool:
    return _local_fallbacks.depth > 0
