"""Restoring the thread's state after Ctrl-C.

A `with` block is not enough, since the interrupt may arrive inside `__enter__` or `__exit__`.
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
    """Decorate `function` to restore the thread's modes and settings on `KeyboardInterrupt`.

    Only a call outside any trace does so, since that covers the calls nested in it.
    """

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if tracing.trace is not None:
            return function(*args, **kwargs)
        torch_state, plait_state = _torch.thread_state(), threads.Local.states()
        hook, handled = sys.gettrace(), sys.exception()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            # The state that an interrupt leaves can make an outer `__exit__` raise in turn.
            interrupt: BaseException | None = error
            while interrupt is not None and interrupt is not handled:
                if isinstance(interrupt, KeyboardInterrupt):
                    break
                interrupt = interrupt.__context__
            else:
                raise
            # A half-open context manager would otherwise exit when it is collected, at some later
            # time. Clearing its frame makes that happen before the state is restored.
            for frame, _ in reversed(list(traceback.walk_tb(interrupt.__traceback__))):
                if frame.f_code.co_name in ("__enter__", "__exit__"):
                    frame.clear()
            sys.settrace(hook)
            threads.Local.restore(plait_state)
            _torch.restore_thread_state(torch_state)
            raise interrupt from None

    return guarded  # type: ignore[return-value]
