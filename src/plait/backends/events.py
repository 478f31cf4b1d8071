"""Reporting slow steps, such as tracing and compiling, to the `plait` logger and the profiler."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from plait._torch import profiler
from plait.ir import Graph, user_source
from plait.ir.threads import Local

logger = logging.getLogger("plait")


@dataclass
class Timing:
    """How long a block took. It is set when the block ends."""

    seconds: float = 0.0


@contextlib.contextmanager
def timed(event: str) -> Iterator[Timing]:
    """Time the block, and show it as `event` if a profiler is running."""
    timing, start = Timing(), time.perf_counter()
    try:
        with profiler.profiler_event(event):
            yield timing
    finally:
        timing.seconds = time.perf_counter() - start


class _Totals(Local):
    compile_seconds = 0.0


totals = _Totals()


@contextlib.contextmanager
def compiling(graph: Graph, backend: object, detail: str = "") -> Iterator[None]:
    """Log and time the compilation of `graph`. With no `backend`, nothing is compiled."""
    if backend is None:
        yield
        return
    with timed("plait: compile") as timing:
        yield
    totals.compile_seconds += timing.seconds
    what = f"{len(graph.nodes)} ops {detail}".strip()
    logger.info("Compiled %s in %s, for %s", what, duration(timing.seconds), user_source())


def duration(seconds: float) -> str:
    """Format a time with about three digits, and a unit that suits it."""
    for unit, scale in ("s", 1), ("ms", 1e3):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.{max(3 - len(str(round(seconds * scale))), 0)}f} {unit}"
    return f"{seconds * 1e6:.3g} us"
