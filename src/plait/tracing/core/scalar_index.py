"""Tracing `x[i]`, where `i` is an integer tensor with no axes.

Eager code reads the value of `i` and returns a view of `x`. A trace gathers a copy instead, which
needs no concretization. Only a write to `x` or to the result can tell the two apart. This module
detects such writes, and the function then runs as eager code.
"""

from plait.ir import Value
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.shared_memory import run_final_checks
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Storage, View

_WHAT = "Writing to memory that x[i] shares with x, for a tensor i,"


def _identities(key: tuple[object, ...]) -> list[object]:
    """Return the `id`s of the indexed tensor and its indices, which keep no tracer alive."""
    return [_identities((x.start, x.stop, x.step)) if isinstance(x, slice) else id(x) for x in key]


class IndexedCopy(Storage):
    """The storage of `x[i]`: a copy that stands for a view of `source` until either is written.

    Reading it after a write to `source` raises. A write to it is recorded in the trace's findings.
    """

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
    """Accept the write to `x[i]` in `x[i] += y`, which ends by assigning the copy to `x[i]`.

    `storage` is that of the assigned value, and `key` is the tensor and the indices assigned to.
    """
    if isinstance(storage, IndexedCopy) and _identities(key) == storage.key:
        storage.trace.findings.written_copies.discard(storage)


def require_traceable(trace: Trace) -> None:
    """At the end of a trace, raise if the function did something that its graph does not."""
    reason = run_final_checks(trace) or trace.findings.untraceable_reason
    if reason or trace.findings.written_copies:
        raise NeedsRealTensors(reason or _WHAT)
