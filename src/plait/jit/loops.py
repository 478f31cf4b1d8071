"""Finding a function that is compiled anew on each iteration of a loop, and then dropped."""

import dis
import functools
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

from plait.ir import Graph
from plait.ir.source import is_library_file
from plait.jit.reasons import innermost
from plait.transforms.simplify import simplify

# A loop in an installed package, such as a test runner's, calls unrelated code on each iteration.
_INSTALLED = tuple({sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")})
_MOST_FRAMES = 4
_MOST_LOOPS = 256
_MOST_DROPPED = 8
_FEW_CALLS = 10


class CompilingLoop:
    """The latest functions that one loop has compiled from the same code to the same operations."""

    def __init__(self) -> None:
        self.has_warned = False
        self._made: deque[tuple[weakref.ref[Any], Callable[[], int]]] = deque(maxlen=32)
        self._operations = self._graph = 0  # hashes, of the latest trace
        self._repeats = 0  # how many traces in a row have had the same graph, sizes included
        self._skipped = 0  # how many functions have run uncompiled since the latest trace

    @property
    def is_wasteful(self) -> bool:
        """Whether many of the functions have been dropped after a few calls."""
        return (
            sum(not ref() and calls() <= _FEW_CALLS for ref, calls in self._made) >= _MOST_DROPPED
        )

    def note(self, graph: Graph, owner: Any, calls: Callable[[], int]) -> None:
        """Record the first trace of a function, which lives as long as `owner`."""
        operations = hash(tuple([(x.op.name, x.source) for x in simplify(graph).nodes]))
        if operations != self._operations:
            self._made.clear()
        self._repeats = self._repeats + 1 if hash(graph) == self._graph else 0
        self._operations, self._graph, self._skipped = operations, hash(graph), 0
        self._made.append((weakref.ref(owner), calls))

    def skips_next(self) -> bool:
        """Return whether to run the next function uncompiled, since its graph is predictable.

        Ever more rarely one is traced, in case the loop has gone on to another program.
        """
        self._skipped += 1
        is_repeating = self.has_warned and self._repeats >= _MOST_DROPPED
        return is_repeating and self._skipped <= 4 ** min(self._repeats - _MOST_DROPPED + 2, 5)


_loops: dict[Hashable, CompilingLoop] = {}


def running_loop() -> Hashable | None:
    """Return a key for the user's loop that is running, or None if none is."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code.co_filename.startswith(_INSTALLED):
            break
        if any(frame.f_lasti in span for span in _loops_of(frame.f_code)):
            return frame.f_code, frame.f_lineno, id(frame)
        frame = frame.f_back
    return None


def record_of(loop: Hashable, fn: Callable[..., Any]) -> CompilingLoop:
    """Return the record of what `loop` has compiled from the code of `fn`."""
    inner = innermost(fn.func if isinstance(fn, functools.partial) else fn)
    code: Any = getattr(inner, "__code__", None) or getattr(inner, "__name__", type(inner))
    if len(_loops) >= _MOST_LOOPS:
        _loops.clear()
    return _loops.setdefault((loop, code), CompilingLoop())


@functools.lru_cache(maxsize=256)
def _loops_of(code: CodeType) -> list[range]:
    """Return the offsets of the instructions in each loop."""
    bytecode: Any = dis.Bytecode(code)
    spans = [range(x.argval, x.offset) for x in bytecode if "JUMP_BACKWARD" in x.opname]
    # From Python 3.12 a handler lies at the end, and jumps back to the code after its block.
    handlers = bytecode.exception_entries
    return [x for x in spans if not any(y.start < x.start and y.target in x for y in handlers)]
