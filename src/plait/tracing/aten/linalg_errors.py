"""Errors of linear algebra that the user's code is ready to catch.

A graph runs after its Python has, so its errors would miss an `except` that adds jitter and tries
again. Inside a `try`, whether a factorisation fails is therefore a value on demand.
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
    if not _may_be_caught(trace):
        return compute(trace, op, args, kwargs)
    return _try_for_real(trace, op, args, kwargs)


@handles("_linalg_svd.default", "_linalg_eigh.default", "linalg_eig.default")
def _iterative(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """These raise from inside their kernels, when they meet a NaN or an infinity."""
    if _may_be_caught(trace):
        with Recording(trace):
            is_finite = bool(args[0].isfinite().all())
        if not is_finite:
            _try_for_real(trace, op, args, kwargs)
    return compute(trace, op, args, kwargs)


def _try_for_real(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    value = concretize(trace, args[0])
    with untraced():
        return op(value, *args[1:], **kwargs)


def _may_be_caught(trace: Trace) -> bool:
    """Whether a `try` stands between here and the start of the outermost trace."""
    if trace.options.is_definition or (
        trace.options.control_flow and trace.options.control_flow.needed_value_at
    ):
        return False
    *_, outermost = trace.lineage()
    frame: FrameType | None = sys._getframe(1)
    is_in_try = False
    while frame is not None:
        if frame is outermost.frame:
            return is_in_try
        if not is_in_try and not is_library_file((code := frame.f_code).co_filename):
            is_in_try = any(frame.f_lasti in span for span in _tried_spans(code))
        frame = frame.f_back
    return False


@lru_cache(maxsize=4096)
def _tried_spans(code: CodeType) -> list[range]:
    """Where `code` has a handler, if any of its handlers is more than a `with` or a `finally`."""
    bytecode: Any = dis.Bytecode(code)
    if not bytecode.exception_entries:
        return []
    names = [instruction.opname for instruction in bytecode]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    if not (has_bare_except or "CHECK_EXC_MATCH" in names or "suppress" in code.co_names):
        return []
    return [range(entry.start, entry.end) for entry in bytecode.exception_entries]
