"""Leaving the thread as it was after Ctrl-C.

`with` is not enough: the interrupt may arrive in the middle of `__enter__` or of `__exit__`.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from plait import _torch
from plait.ir import threads
from plait.tracing.core.trace import tracing

F = TypeVar("F", bound=Callable[..., Any])


def undone_if_interrupted(function: F) -> F:
    """Put back the thread's modes and settings if `function` is interrupted outside any trace."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if tracing.trace is not None:
            return function(*args, **kwargs)
        pytorchs, own, hook = _torch.thread_state(), threads.Local.states(), sys.gettrace()
        try:
            return function(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            # A context that was left half open would close when collected, at any later time.
            for frame, _ in reversed(list(traceback.walk_tb(interrupt.__traceback__))):
                if frame.f_code.co_name in ("__enter__", "__exit__"):
                    frame.clear()
            sys.settrace(hook)
            threads.Local.restore(own)
            _torch.restore_thread_state(pytorchs)
            raise

    return guarded  # type: ignore[return-value]
