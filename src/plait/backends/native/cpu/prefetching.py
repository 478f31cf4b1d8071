"""Fetching the lines that the next block will write, a few at a time between instructions.

In one burst they would fill the processor's queue of misses, and it would wait for them.
"""

import itertools

from plait.backends.native.kernel_ir import BYTES
from plait.backends.native.llvm.buffer_assignment import LINE, Frame, Lines
from plait.backends.native.schedule.stages import Nest, Unit

# The processor finds smaller blocks of results by itself, and larger ones would not stay cached.
_PREFETCHED_BYTES = range(1024, 128 * 1024)


def shares(frame: Frame, work: dict[Nest, int]) -> dict[Unit, list[Lines]]:
    """The outputs' lines, end to end, divided among the nests in proportion to their work."""
    form = frame.form
    rows = {
        number: form.around_lanes(slot)[1] * BYTES[slot.dtype]
        for number, slot in enumerate(form.outputs)
        if form.has_lanes(slot) and form.around_lanes(slot)[0] == 1
    }
    if sum(rows.values()) * frame.width not in _PREFETCHED_BYTES:
        return {}
    edges = [0, *itertools.accumulate(-(-row * frame.width // LINE) for row in rows.values())]
    cuts = [edges[-1] * done // sum(work.values()) for done in itertools.accumulate(work.values())]
    return {
        nest: [
            Lines(number, rows[number], max(low, start) - start, count)
            for number, (start, stop) in zip(rows, itertools.pairwise(edges))
            if (count := min(high, stop) - max(low, start)) > 0
        ]
        for nest, (low, high) in zip(work, itertools.pairwise([0, *cuts]))
    }
