"""Generating a kernel's LLVM module: a function for each stage, and the driver that calls them."""

from functools import partial
from typing import NamedTuple

from plait.backends.native.cpu import driver, matmuls, outer_products, prefetching, rows, transposes
from plait.backends.native.cpu.estimates import (
    block_work,
    native_width,
    vectors_per_block,
)
from plait.backends.native.kernel_ir import KernelIR
from plait.backends.native.llvm.abi import PARAMETERS
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.factorisations import write_routine
from plait.backends.native.llvm.loops import write_loop
from plait.backends.native.llvm.nests import PrefetchRange, write_nest
from plait.backends.native.llvm.text import FunctionBody, Module
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import (
    ALLOCATION,
    GATHER,
    INPUT,
    LOOP,
    OUTER_OUTPUT,
    OUTPUT,
    ROUTINE,
    SCATTER,
    SCATTER_OUTPUT,
)
from plait.backends.native.scalarize.scalarizer import scalarize
from plait.backends.native.schedule.loop_fusion import fuse_loops
from plait.backends.native.schedule.scheduler import Schedule, schedule
from plait.backends.native.schedule.stages import LoopNest, Matmul, Stage
from plait.backends.native.schedule.work import instruction_count, total_instructions
from plait.backends.native.target import Target

_SHORT_STEPS = {4: 16, 2: 64}  # for each width in registers, the most instructions in a step
# A step of a while loop also waits for the test that ends the one before, so longer ones gain too.
_SHORT_WHILE_STEPS = {4: 16, 2: 640}
_MOST_STACK_BYTES = 2**20
_ARGUMENTS = PARAMETERS.replace(" noalias", "")


class KernelInfo(NamedTuple):
    """The memory that a kernel needs, and its estimated work. All fields are integers."""

    width: int  # examples in a block
    shared_bytes: int  # for the call
    worker_bytes: int  # for each thread
    partial_bytes: int  # for each slice of the batch
    block_instructions: int  # for each block
    uniform_instructions: int  # for each call


def generate(kernel_ir: KernelIR, target: Target) -> tuple[str, KernelInfo]:
    """Return a kernel's LLVM IR and its `KernelInfo`. Raise `TooLarge` if it is too long."""
    program = fuse_loops(scalarize(kernel_ir), target.vector_bytes)
    plan = schedule(program, target, target.accumulators)
    work = _block_work(plan)
    native = native_width(work, target)
    vectors = max(vectors_per_block(work, target), _vectors_for_steps(plan, work, target))
    if vectors > 1:  # each accumulator then takes several registers
        plan = schedule(program, target, target.accumulators // vectors)
    buffers, module = BufferAssignment(kernel_ir, plan, target, native * vectors), Module()
    unfused = [stage for group in plan.per_block if group.trip_count == 1 for stage in group.stages]
    prefetches = prefetching.distribute(
        buffers,
        {stage: instruction_count(stage) for stage in unfused},
    )

    def defined(stages: list[Stage]) -> list[str]:
        return list(_functions(module, buffers, plan, stages, prefetches).values())

    once, per_block = defined(plan.once), [(defined(stages), n) for stages, n in plan.per_block]
    driver.write_driver(module, buffers, once, per_block)
    # A vectorized uniform nest counts as three times as fast as a scalar one.
    info = KernelInfo(
        buffers.width,
        buffers.shared_bytes,
        buffers.worker_bytes,
        buffers.partial_bytes,
        sum(_block_work(plan).values()) * vectors,
        sum(
            repeats
            * instruction_count(stage)
            // (3 if isinstance(stage, LoopNest) and stage.vector_axis(target) else 1)
            for stages, repeats in plan.with_bodies(plan.once)
            for stage in stages
        ),
    )
    return module.text(), info


def _block_work(plan: Schedule) -> dict[Stage, int]:
    """Return each varying stage's instructions for one block, also for those within loops."""
    groups = [each for group in plan.per_block for each in plan.with_bodies(*group)]
    return block_work(plan._replace(per_block=groups))


def _vectors_for_steps(plan: Schedule, work: dict[Stage, int], target: Target) -> int:
    """Return how many registers wide a block must be to hide the latency of short steps.

    A step waits for the one before it. A wider block has larger stacks, which must stay cached.
    """
    loops = [x for x in work if isinstance(x, Expr) and x.op is LOOP]
    inputs = [x for x in work if isinstance(x, Expr) and x.op is INPUT]
    held = sum(x.data.size for x in [*inputs, *[y for loop in loops for y in loop.data.stacks]])
    for vectors in _SHORT_STEPS:
        short = [
            plan.bodies[loop]
            for loop in loops
            if sum(map(instruction_count, plan.bodies[loop]))
            <= (_SHORT_WHILE_STEPS if loop.data.length is None else _SHORT_STEPS)[vectors]
        ]
        is_cached = held * vectors * target.vector_bytes <= _MOST_STACK_BYTES
        if is_cached and 2 * sum(work[x] for body in short for x in body) > sum(work.values()):
            return vectors
    return 1


def _functions(
    module: Module,
    buffers: BufferAssignment,
    plan: Schedule,
    stages: list[Stage],
    prefetches: dict[Stage, list[PrefetchRange]],
) -> dict[Stage, str]:
    """Add the functions for the stages, and return the name of each that needs one."""
    names: dict[Stage, str] = {}
    for stage in stages:
        if isinstance(stage, Expr) and stage.op is LOOP:
            code, body = FunctionBody(module), plan.bodies[stage]
            inner = _functions(module, buffers, plan, body, {})
            calls = [
                (partial(code.emit, f"call void {function}({_ARGUMENTS})"), x in plan.bodies)
                for x, function in inner.items()
            ]
            write_loop(code, buffers, stage, calls, total_instructions(plan, body))
            code.emit("ret void")
            names[stage] = module.define(code, PARAMETERS)
        elif name := _define(module, buffers, stage, prefetches):
            names[stage] = name
    return names


def _define(
    module: Module,
    buffers: BufferAssignment,
    stage: Stage,
    prefetches: dict[Stage, list[PrefetchRange]],
) -> str | None:
    """Add the function for a stage and return its name, or None if the stage needs no code."""
    code = FunctionBody(module)
    if not isinstance(stage, LoopNest):
        prefetching.write_burst(code, buffers, prefetches.get(stage, []))
    if isinstance(stage, LoopNest):
        write_nest(code, buffers, stage, prefetches.get(stage, []))
    elif isinstance(stage, Matmul):
        matmuls.write_matmul(code, buffers, stage)
    elif stage.op is OUTER_OUTPUT:
        outer_products.write_outer_output(code, buffers, stage)
    elif stage.op is GATHER:
        rows.write_gather(code, buffers, stage)
    elif stage.op in (SCATTER, SCATTER_OUTPUT):
        rows.write_scatter(code, buffers, stage)
    elif stage.op is ROUTINE:
        write_routine(code, buffers, stage)
    elif stage.op is ALLOCATION and stage.data.is_zeroed:
        code.clear(buffers.address(code, stage), stage.data.size * buffers.element_bytes(stage))
    elif stage.op is INPUT and stage.varying:
        transposes.write_input(code, buffers, stage)
    elif stage.op is OUTPUT and stage.varying and not stage.data.is_summed:
        transposes.write_output(code, buffers, stage)
    else:
        return None
    code.emit("ret void")
    return module.define(code, PARAMETERS)
