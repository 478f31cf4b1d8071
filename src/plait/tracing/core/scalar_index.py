"""`x[i]`, where the tensor `i` holds one position.

Eager code reads `i` and returns a view of `x`. A trace gathers a copy, which needs no value. Only
a write can tell the two apart, and a function that would do so runs as eager code.
"""

from plait.ir import Value
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Storage, View

_WHAT = "Writing to memory that x[i] shares with x, for a tensor i,"


def _identities(key: tuple[object, ...]) -> list[object]:
    """The indexed tensor and its indices, in a form that keeps no tracer alive."""
    return [_identities((x.start, x.stop, x.step)) if isinstance(x, slice) else id(x) for x in key]


class IndexedCopy(Storage):
    """A copy of a part of `source`, which holds until either is written to."""

    __slots__ = ("_copy", "_source_value", "key", "source")

    def __init__(self, view: View, source: Storage, key: tuple[object, ...]) -> None:
        self._copy, self._source_value = view.read(), source.value
        self.source, self.key = source, _identities(key)
        super().__init__(view.storage.trace, self._copy, view.layout)

    @property
    def value(self) -> Value:
        if self.source.value is not self._source_value:
            raise NeedsRealTensors(_WHAT)
        return self._copy

    @value.setter
    def value(self, new: Value) -> None:
        if new is not self._copy:
            self._copy = new
            self.trace.findings.written_copies.add(self)


def note_stored_back(storage: Storage, key: tuple[object, ...]) -> None:
    """`x[i] += y` ends by storing the copy where it came from, which settles the write."""
    if isinstance(storage, IndexedCopy) and _identities(key) == storage.key:
        storage.trace.findings.written_copies.discard(storage)


def require_traceable(trace: Trace) -> None:
    """At the end of a trace, check that its graph does all that the function did."""
    if trace.findings.written_copies or trace.findings.untraceable_reason:
        raise NeedsRealTensors(trace.findings.untraceable_reason or _WHAT)
