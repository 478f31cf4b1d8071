"""Dividing among the stages the prefetches of the lines that the next block will read and write.

A nest issues its share a few at a time, between its instructions, and any other stage when it
starts. In one burst they would fill the processor's queue of cache misses, and stall it.
"""

import itertools

from plait.backends.native.kernel_ir import BYTES
from plait.backends.native.llvm.abi import TableEntry
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment
from plait.backends.native.llvm.nests import PrefetchRange
from plait.backends.native.llvm.text import FunctionBody
from plait.backends.native.schedule.stages import Stage

# For one block's tensors. The hardware prefetches smaller ones, and larger would not stay cached.
_PREFETCHED_BYTES = range(1024, 128 * 1024)


def distribute(
    buffers: BufferAssignment, work: dict[Stage, int]
) -> dict[Stage, list[PrefetchRange]]:
    """Return the lines for each stage to prefetch, in proportion to its `work`."""
    kernel_ir = buffers.kernel_ir
    rows = {
        entry: kernel_ir.around_lanes(ref)[1] * BYTES[ref.dtype]
        for entry, ref in enumerate(kernel_ir.inputs + kernel_ir.outputs, len(TableEntry))
        if kernel_ir.has_lanes(ref) and kernel_ir.around_lanes(ref)[0] == 1
    }
    work = {stage: count for stage, count in work.items() if count}
    if sum(rows.values()) * buffers.width not in _PREFETCHED_BYTES:
        return {}
    edges = [0, *itertools.accumulate(-(-row * buffers.width // LINE) for row in rows.values())]
    cuts = [edges[-1] * done // sum(work.values()) for done in itertools.accumulate(work.values())]
    return {
        stage: [
            PrefetchRange(entry, rows[entry], max(low, start) - start, count)
            for entry, (start, stop) in zip(rows, itertools.pairwise(edges))
            if (count := min(high, stop) - max(low, start)) > 0
        ]
        for stage, (low, high) in zip(work, itertools.pairwise([0, *cuts]))
    }


def write_burst(code: FunctionBody, buffers: BufferAssignment, ranges: list[PrefetchRange]) -> None:
    """Prefetch all of these lines now."""
    for lines in ranges:
        first = lines.address(code, buffers)
        with code.for_range(lines.length) as line:
            code.prefetch(code.gep(first, line, LINE))
