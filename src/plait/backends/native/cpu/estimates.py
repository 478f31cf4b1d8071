"""Estimating the work of a scheduled kernel, and from that the number of examples in a block."""

from collections import Counter

from plait.backends.native.kernel_ir import BYTES, FLOATS
from plait.backends.native.llvm.buffer_assignment import LINE
from plait.backends.native.scalarize.iteration import is_short_loop
from plait.backends.native.scalarize.opcodes import (
    GATHER,
)
from plait.backends.native.schedule.scheduler import Schedule
from plait.backends.native.schedule.stages import LoopNest, Matmul, Stage
from plait.backends.native.schedule.work import instruction_count
from plait.backends.native.target import Target

_TINY = 100  # with fewer instructions per block, the calls of the stages would dominate


def block_work(plan: Schedule) -> dict[Stage, int]:
    """Return each varying stage's instructions for one block, over all fused iterations."""
    return {
        stage: trip_count * instruction_count(stage)
        for stages, trip_count in plan.per_block
        for stage in stages
    }


def native_width(work: dict[Stage, int], target: Target) -> int:
    """Return how many floats fill a register, for the float type that does the most work."""
    counts: Counter[str] = Counter()
    for stage in work:
        if isinstance(stage, LoopNest):
            nodes = stage.nodes
        else:
            nodes = [*stage.rows] if isinstance(stage, Matmul) else [stage]
        for x in nodes:
            counts[x.dtype] += (
                instruction_count(stage) if len(nodes) < 2 else x.builder.volume(x.axes)
            )
    return target.vector_bytes // BYTES[max(FLOATS, key=counts.__getitem__)]


def vectors_per_block(work: dict[Stage, int], target: Target) -> int:
    """Return how many registers wide a block should be: 1, 2 or 4.

    A wider block helps in three cases. A tiny kernel spends less of its time on calls. Long chains
    of straight-line code overlap, as do those of a short `while` loop. A matmul with only one row
    per example uses each loaded weight twice.
    """
    total = sum(work.values())
    if total < _TINY:
        return 4 if total < _TINY // 2 else 2
    if 3 * sum(work[stage] for stage in work if is_short_loop(stage)) > total:
        return 2
    chains = [
        stage for stage in work if isinstance(stage, LoopNest) and not stage.outer | stage.inner
    ]
    if 2 * sum(work[stage] for stage in chains if stage.interleave > 1) > total:
        return 2
    # A round of messages holds many rows at once. They fit in L1 if an element is one cache line.
    gathers = any(not isinstance(stage, LoopNest | Matmul) and stage.op is GATHER for stage in work)
    if gathers and 2 * target.vector_bytes > LINE:
        return 1
    single_row = [
        stage
        for stage in work
        if isinstance(stage, Matmul) and [x.axes.bit_count() for x in stage.rows] == [1]
    ]
    return 2 if 16 * sum(work[stage] for stage in single_row) > total else 1
