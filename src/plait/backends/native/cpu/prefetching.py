"""Dividing among the loop nests the prefetches of the lines that the next block will write.

Each nest issues its share a few at a time, between its instructions. In one burst they would fill
the processor's queue of cache misses, and stall it.
"""

import itertools

from plait.backends.native.kernel_ir import BYTES
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment
from plait.backends.native.llvm.nests import PrefetchRange
from plait.backends.native.schedule.stages import LoopNest, Stage

# For one block's outputs. The hardware prefetches smaller ones, and larger would not stay cached.
_PREFETCHED_BYTES = range(1024, 128 * 1024)


def distribute(
    buffers: BufferAssignment, work: dict[LoopNest, int]
) -> dict[Stage, list[PrefetchRange]]:
    """Return the output lines for each nest to prefetch, in proportion to its `work`."""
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
