"""Finding out that a kernel's check has failed, if possible without waiting for the device.

A thread that fails sets a flag in the host's memory, goes on with a harmless index or divisor, and
writes NaN for its results. Where eager code leaves the check to the device too, the error is raised
by the first call that sees the flag. For any other check, the call waits for its kernel.
"""

import atexit
import ctypes
import warnings
from collections.abc import Sequence

from plait.backends.native.cuda.driver import Context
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
        kind = RuntimeError if isinstance(op, Require) else IndexError
        return None if op.waits else (kind, op.problem)
    if isinstance(op, Gather | Scatter | ScatterAdd):
        return IndexError, "index is out of bounds"
    return (RuntimeError, "integer division by zero") if isinstance(op, ElementwiseAten) else None


class FailureFlags:
    """The flags of one kernel's `checks`, which are positions among its `nodes`."""

    def __init__(self, context: Context, checks: Sequence[int], nodes: Sequence[Node]) -> None:
        self.flags, self.address = context.host_memory(len(checks) + 1)
        # In program order, so that a guard comes before the index that it protects.
        self._checks = [
            (checks.index(i) + 1, nodes[i] if i < len(nodes) else None) for i in sorted(checks)
        ]
        self.waits = not all(_error(node) for _, node in self._checks)
        _ALL.append(self)

    def take(self, is_late: bool) -> bool:
        """Clear the flags. Raise the first failure's error, or return whether ATen must run."""
        failed = [node for flag, node in self._checks if self.flags[flag]]
        ctypes.memset(self.flags, 0, len(self.flags))
        if failed and (node := failed[0]) and (error := _error(node)):
            kind, problem = error
            raise kind(located(problem, _LATE * is_late, node.source))
        return bool(failed)


_ALL: list[FailureFlags] = []


@atexit.register
def _warn_of_unseen_failures() -> None:
    for each in _ALL:
        try:
            each.take(is_late=True)
        except (IndexError, RuntimeError) as error:
            warnings.warn(str(error), stacklevel=1)
