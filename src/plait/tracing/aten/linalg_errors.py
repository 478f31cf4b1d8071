"""Raising errors of linear algebra during tracing, where the user's code may catch them.

A graph runs after its Python has returned, so its errors would miss an `except` block that, for
example, adds jitter and tries again. Inside a `try`, a factorisation's failure is therefore
concretized.
"""

import dis
import itertools
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from plait.ir.source import is_library_file
from plait.tracing.aten.dispatch import compute
from plait.tracing.core.modes import Recording, handles, untraced
from plait.tracing.core.trace import Trace
from plait.tracing.execute.concretization import concretize


@handles("_linalg_check_errors.default")
def _check_info(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    if not may_be_caught(trace):
        return compute(trace, op, args, kwargs)
    return _run_concretely(trace, op, args, kwargs)


@handles("_linalg_svd.default", "_linalg_eigh.default", "linalg_eig.default")
def _iterative(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Handle the iterative kernels, which raise by themselves if they meet a NaN or an infinity."""
    if may_be_caught(trace):
        with Recording(trace):
            is_finite = bool(args[0].isfinite().all())
        if not is_finite:
            _run_concretely(trace, op, args, kwargs)
    return compute(trace, op, args, kwargs)


def _run_concretely(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Run `op` on the real value of its first argument, so that it raises now if it fails."""
    value = concretize(trace, args[0])
    with untraced():
        return op(value, *args[1:], **kwargs)


def may_be_caught(trace: Trace) -> bool:
    """Return whether a user's `try` is on the stack, inside the outermost trace."""
    body = trace.options.control_flow
    if trace.options.is_definition or (body and body.needed_value_at):
        return False
    *_, outermost = trace.lineage()
    frame: FrameType | None = sys._getframe(1)
    is_in_try = False
    while frame is not None:
        if frame is outermost.frame:
            return is_in_try
        if not is_in_try and not is_library_file((code := frame.f_code).co_filename):
            is_in_try = any(frame.f_lasti in span for span in _handled_ranges(code))
        frame = frame.f_back
    return False


@lru_cache(maxsize=4096)
def _handled_ranges(code: CodeType) -> list[range]:
    """Return the bytecode ranges that have a handler, or none if no handler can catch an error.

    `with` and `finally` have handlers too. They count only in code that also has an `except` or
    an `except*`, or uses `contextlib.suppress`.
    """
    bytecode: Any = dis.Bytecode(code)
    if not bytecode.exception_entries:
        return []
    names = [instruction.opname for instruction in bytecode]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    has_except = has_bare_except or "CHECK_EXC_MATCH" in names or "CHECK_EG_MATCH" in names
    if not (has_except or "suppress" in code.co_names):
        return []
    return [range(entry.start, entry.end) for entry in bytecode.exception_entries]
