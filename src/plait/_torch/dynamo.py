"""Keeping Dynamo, the tracer of `torch.compile`, away from plait and from what plait traces."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

_frames = _C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def never_compiled(function: _Function) -> _Function:
    """Stop Dynamo from compiling `function`, or what it calls, as a frame of its own.

    Unlike with `hidden_from_dynamo`, Dynamo still inlines it into a function that it is compiling.
    """
    _frames.set_code_exec_strategy(function.__code__, _SKIP)
    return function


def hidden_from_dynamo(function: _Function) -> _Function:
    """Make `torch.compile` run `function`, and all that it calls, as plain Python."""
    reason = "plait runs this between graphs, so leave out fullgraph=True"
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    return never_compiled(function)


class _DynamoPause:
    """Sets Dynamo's stance to `force_eager` for as long as any thread is tracing.

    A function under `torch.compile` that is first called under a dispatch mode would otherwise
    never be compiled.
    """

    def __init__(self) -> None:
        self.lock, self.stance = threading.Lock(), None
        self.holders: set[int] = set()  # thread ids
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_other_threads)

    def _forget_other_threads(self) -> None:
        """Reset the state in a forked child, which has only the thread that forked."""
        self.lock = threading.Lock()
        self.holders &= {threading.get_ident()}
        if not self.holders:
            self.end()

    def is_held(self) -> bool:
        """Return whether this thread has paused Dynamo."""
        return threading.get_ident() in self.holders

    def begin(self) -> bool:
        """Pause Dynamo, if it is loaded and this thread has not. If True, `end` must follow."""
        dynamo: Any = sys.modules.get("torch._dynamo.eval_frame")
        if not hasattr(dynamo, "_stance") or self.is_held():
            return False
        with self.lock:
            self.dynamo: Any = dynamo
            if self.stance is None:
                self.stance = self.dynamo._stance
                self.dynamo._stance = self.dynamo.DynamoStance("force_eager")
            self.holders.add(threading.get_ident())
        return True

    def end(self) -> None:
        """Release this thread's pause. The last thread to do so restores the stance."""
        with self.lock:
            self.holders.discard(threading.get_ident())
            if not self.holders and self.stance is not None:
                self.dynamo._stance, self.stance = self.stance, None


dynamo_pause = _DynamoPause()
