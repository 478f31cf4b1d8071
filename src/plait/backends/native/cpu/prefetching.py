"""Fetching the lines that the next block will write, a few at a time between instructions.

In one burst they would fill the processor's queue of misses, and it would wait for them.
"""

import itertools

from plait.backends.native.kernel_ir import BYTES
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment
from plait.backends.native.llvm.nests import PrefetchRange
from plait.backends.native.schedule.stages import LoopNest, Stage

# The processor finds smaller blocks of results by itself, and larger ones would not stay cached.
_PREFETCHED_BYTES = range(1024, 128 * 1024)


def distribute(
    buffers: BufferAssignment, work: dict[LoopNest, int]
) -> dict[Stage, list[PrefetchRange]]:
    """The outputs' lines, end to end, divided among the nests in proportion to their work."""
    kernel_ir = buffers.kernel_ir
    rows = {
        number: kernel_ir.around_lanes(ref)[1] * BYTES[ref.dtype]
        for number, ref in enumerate(kernel_ir.outputs)
        if kernel_ir.has_lanes(ref) and kernel_ir.around_lanes(ref)[0] == 1
    }
    if sum(rows.values()) * buffers.width not in _PREFETCHED_BYTES:
        return {}
    edges = [0, *itertools.accumulate(-(-row * buffers.width // LINE) for row in rows.values())]
    cuts = [edges[-1] * done // sum(work.values()) for done in itertools.accumulate(work.values())]
    return {
        nest: [
            PrefetchRange(number, rows[number], max(low, start) - start, count)
            for number, (start, stop) in zip(rows, itertools.pairwise(edges))
            if (count := min(high, stop) - max(low, start)) > 0
        ]
        for nest, (low, high) in zip(work, itertools.pairwise([0, *cuts]))
    }
