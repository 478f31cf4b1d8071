"""Detecting a write to memory that eager code shares, and that a trace has copied.

`a.data = b` and `x.numpy()` make two objects share their memory. In a trace each has its own copy.
Only a write to one, while the other is still in use, can tell the difference. The function then
runs as eager code.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Storage

_ARRAY = "Writing to a tensor or to its NumPy array, while both are in use,"
_DATA = "Writing to a or b after a.data = b"


class _Link:
    """A storage and its `twin`, which must not be written to for as long as the twin lives."""

    def __init__(
        self, storage: Storage, twin: Any, is_twin_written: Callable[[], bool], what: str
    ) -> None:
        self.storage, self.value = storage, storage.value
        self.is_twin_written, self.what = is_twin_written, what
        self.is_open, self.is_broken = True, False
        self._twin = weakref.ref(twin, self.close)

    def close(self, *_: Any) -> None:
        """Note any write so far, and ignore later ones."""
        if self.is_open:
            self.is_open, self.is_broken = False, True
            with contextlib.suppress(NeedsRealTensors):  # a stale `x[i]` refuses to be read
                self.is_broken = self.storage.value is not self.value or self.is_twin_written()

    def problem(self) -> str | None:
        self.close()
        return self.what if self.is_broken else None


def check_at_end(trace: Trace, check: Any) -> None:
    """Call `check.problem()` when the function returns. If that gives a reason, run it eagerly."""
    trace.findings.final_checks.append(check)


def link_array(trace: Trace, storage: Storage, array: np.ndarray) -> None:
    """Record that `array` stands for the memory of `storage`.

    The array is made read-only, so that most writes to it raise at once. C code may ignore that.
    """
    memory: Any = array.base
    array.flags.writeable = False
    alias = memory.numpy()  # unlike a view of the array, this does not keep it alive
    before = alias.tobytes()
    check_at_end(trace, _Link(storage, array, lambda: alias.tobytes() != before, _ARRAY))


def link_data(trace: Trace, storage: Storage, source: Storage) -> None:
    """Record that `storage` was given the value of `source`, and stands for its memory."""
    ref, value = weakref.ref(source), source.value

    def is_written() -> bool:  # a trace keeps alive each storage that it wrote to
        return (alive := ref()) is not None and alive.value is not value

    check_at_end(trace, _Link(storage, source, is_written, _DATA))


def unlink_data(trace: Trace, storage: Storage) -> None:
    """Record that `storage` is about to stand for other memory."""
    for link in trace.findings.final_checks:
        if isinstance(link, _Link) and link.storage is storage and link.what is _DATA:
            link.close()


def run_final_checks(trace: Trace) -> str | None:
    """Run all the checks that were left for the end of a trace, and return the first problem."""
    checks, trace.findings.final_checks = trace.findings.final_checks, []
    problems = [check.problem() for check in checks]
    return next(filter(None, problems), None)
