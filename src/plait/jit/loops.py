"""Finding a function that is compiled anew on each iteration of a loop, and then dropped."""

import dis
import functools
import sys
import sysconfig
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

from plait.ir.source import is_library_file
from plait.jit.reasons import innermost

# A loop in an installed package, such as a test runner's, calls unrelated code on each iteration.
_INSTALLED = tuple({sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")})
_MOST_FRAMES = 4


def loop_around(fn: Callable[..., Any]) -> Hashable | None:
    """Return a key for the code of `fn` and the user's loop that is running, or None if none is."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code.co_filename.startswith(_INSTALLED):
            break
        if any(frame.f_lasti in span for span in _loops_of(frame.f_code)):
            inner = innermost(getattr(fn, "func", fn) if type(fn) is functools.partial else fn)
            code: Any = getattr(inner, "__code__", None) or getattr(inner, "__name__", type(inner))
            return code, frame.f_code, frame.f_lineno, id(frame)
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=256)
def _loops_of(code: CodeType) -> list[range]:
    """Return the offsets of the instructions in each loop."""
    jumps = [x for x in dis.get_instructions(code) if "JUMP_BACKWARD" in x.opname]
    return [range(x.argval, x.offset) for x in jumps]
