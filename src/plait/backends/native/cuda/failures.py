"""Finding out that a kernel's check has failed, if possible without waiting for the device.

A thread that fails sets a flag in the host's memory, goes on with a harmless index or divisor, and
writes NaN for its results. The error for an index, or for a check that eager code also leaves to
the device, is raised by the first launch on that GPU that sees the flag. For any other check, the
call waits.
"""

import atexit
import ctypes
import warnings
from collections.abc import Sequence
from functools import cache

from plait.backends.native.cuda.driver import PrimaryContext
from plait.backends.native.partition.plan import Kernel
from plait.ir import Node, located
from plait.ops.checks import Assertion, Require
from plait.ops.indexing import Gather, Scatter, ScatterAdd
from plait.ops.opaque import ElementwiseAten

_LATE = (
    "This happened in an earlier call, which did not wait for the GPU. The floating-point results "
    "that depend on it are NaN. Run the function on the CPU to get the error at once."
)


def _error(node: Node | None) -> tuple[type[Exception], str] | None:
    """Return the error for a failure at `node`, or None if ATen must run to find out."""
    op = node and node.op
    if isinstance(op, Assertion):
        return (RuntimeError if isinstance(op, Require) else IndexError), op.problem
    if isinstance(op, Gather | Scatter | ScatterAdd):
        return IndexError, "index is out of bounds"
    return (RuntimeError, "integer division by zero") if isinstance(op, ElementwiseAten) else None


def _must_wait(node: Node | None, kernel: Kernel) -> bool:
    """Return whether the call itself must learn of a failure at `node`."""
    if node is None or not isinstance(node.op, Assertion):
        return _error(node) is None
    # Where eager code raises for an index, ATen must not get it, or the context would be lost.
    return node.op.waits and (isinstance(node.op, Require) or kernel.protects_aten)


class FailureFlags:
    """The flags of a kernel's `checks`, which are positions among its instructions."""

    def __init__(self, context: PrimaryContext, checks: Sequence[int], kernel: Kernel) -> None:
        self._flags, self.address = context.host_memory(len(checks) + 1)
        self.spare_byte = self.address + len(checks)  # in place of the alarm, if a call waits
        nodes = dict(enumerate(kernel.nodes))
        # In program order, so that a guard comes before the index that it protects.
        self._checks = [(checks.index(i), nodes.get(i)) for i in sorted(checks)]
        self.waits = any(_must_wait(node, kernel) for _, node in self._checks)

    def take(self, is_late: bool) -> bool:
        """Clear the flags. Raise the first failure's error, or return whether ATen must run."""
        if not (failed := [node for flag, node in self._checks if self._flags[flag]]):
            return False
        ctypes.memset(self._flags, 0, len(self._flags))
        if (node := failed[0]) and (error := _error(node)):
            kind, problem = error
            raise kind(located(problem, _LATE * is_late, node.source))
        return True


class Alarm:
    """A flag that any kernel on one GPU sets when it fails in a call that does not wait."""

    def __init__(self, context: PrimaryContext) -> None:
        self.flag, self.address = context.host_memory(1)
        self.watched: list[FailureFlags] = []
        atexit.register(self.warn)

    def raise_failure(self) -> None:
        """Raise the error of one failed kernel. The flag is cleared once there is none left."""
        for each in self.watched:
            each.take(is_late=True)
        self.flag[0] = 0

    def warn(self) -> None:
        """Warn of a failure that no call has seen."""
        try:
            self.raise_failure()
        except (IndexError, RuntimeError) as error:
            warnings.warn(str(error), stacklevel=1)


alarm_of = cache(Alarm)
