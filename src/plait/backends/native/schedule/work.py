"""Estimating the work of a stage."""

from plait.backends.native.scalarize.opcodes import (
    ALLOCATION,
    BITCAST,
    GATHER,
    INPUT,
    OUTER_OUTPUT,
    POW,
    REDUCE_SUM,
    ROUTINE,
    SCALE,
    SCATTER,
    SCATTER_OUTPUT,
)
from plait.backends.native.schedule.scheduler import Schedule
from plait.backends.native.schedule.stages import LoopNest, Matmul, Stage


def instruction_count(stage: Stage) -> int:
    """Return about how many vector instructions one run of a stage takes."""
    if isinstance(stage, LoopNest):
        count = sum(
            100 if x.op is POW else x.op not in (SCALE, REDUCE_SUM, BITCAST) for x in stage.nodes
        )
        return max(count, 1) * stage.nodes[0].builder.volume(stage.outer | stage.inner)
    if isinstance(stage, Matmul):
        return sum(x.builder.volume(x.axes | x.data) for x in stage.rows)
    if stage.op is OUTER_OUTPUT:
        pairs = zip(stage.args[::2], stage.args[1::2])
        return sum(stage.builder.volume(a.axes | b.axes) for a, b in pairs)
    if stage.op is SCATTER:
        return 4 * (stage.data.size + stage.data.picked)
    if stage.op in (GATHER, SCATTER_OUTPUT):
        return 4 * stage.data.size + 16 * stage.data.size // stage.data.columns
    if stage.op is ROUTINE:
        return stage.data.instructions
    return 2 * stage.data.size if stage.op in (INPUT, ALLOCATION) and stage.varying else 0


def total_instructions(plan: Schedule, stages: list[Stage]) -> int:
    """Return about how many instructions the stages take, with all steps of their loops."""
    return sum(n * instruction_count(x) for group, n in plan.with_bodies(stages) for x in group)
