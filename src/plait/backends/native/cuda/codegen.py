"""Generating a kernel's LLVM module for a GPU. It has up to three entries, launched in this order:

    UNIFORM    one block, whose threads share the work on weights alone
    EXAMPLES   one thread for each example. Spare threads of the last warp repeat the last one.
    SUMS       one block for each element of the outputs that are summed over the batch

All take the same 64-bit parameters: those of `_PARAMETERS`, the inputs, and the outputs. An input
is an address, or if it is `by_value`, the number itself.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import NamedTuple

from plait.backends.native.cuda.buffers import LARGEST_LOCAL, ThreadBuffers
from plait.backends.native.cuda.libm import define_math_function
from plait.backends.native.cuda.outputs import OutputWriter, summed_ranges, write_final_sums
from plait.backends.native.cuda.threads import BLOCK, WARP, special_register, sync_block
from plait.backends.native.kernel_ir import BYTES, FLOATS, I64, KernelIR
from plait.backends.native.llvm.factorisations import write_routine
from plait.backends.native.llvm.loops import write_loop
from plait.backends.native.llvm.nests import write_nest, write_nest_at
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, Module, constant, storage_type
from plait.backends.native.scalarize.accesses import buffer_size
from plait.backends.native.scalarize.expr import Expr, axes_in
from plait.backends.native.scalarize.opcodes import (
    ALLOCATION,
    BAIL_OUT,
    INPUT,
    LOOP,
    OUTER_OUTPUT,
    OUTPUT,
    ROUTINE,
    SCATTER_OUTPUT,
    STORE,
    Opcode,
)
from plait.backends.native.scalarize.scalarizer import scalarize
from plait.backends.native.schedule.loop_fusion import fuse_loops
from plait.backends.native.schedule.scheduler import Schedule, StageGroup, schedule
from plait.backends.native.schedule.stages import LoopNest, Stage
from plait.backends.native.schedule.work import instruction_count, total_instructions
from plait.backends.native.target import Target

UNIFORM, EXAMPLES, SUMS = "plait_uniform", "plait_examples", "plait_sums"
_PARAMETERS = (
    "i64 %start",  # the first example of this launch, a multiple of the warp
    "i64 %batch",
    "ptr %shared",  # the uniform values
    "ptr %scratch",
    "ptr %partial",  # the sums of each warp
    "ptr %flags",  # in the host's memory: a byte for each check
    "ptr %alarm",  # likewise: a byte that any failure sets
)
FIXED_PARAMETERS = len(_PARAMETERS)
_THREADS_PER_CACHE = 256  # about how many share one L1 cache
_THREAD_SLOWDOWN = 8  # of one thread's instructions, against those of a CPU
_OUTPUTS = (OUTPUT, OUTER_OUTPUT, SCATTER_OUTPUT)


class LaunchInfo(NamedTuple):
    """The memory that a kernel needs, its checks, and its estimated work."""

    entries: list[str]
    shared_bytes: int
    scratch_bytes: int  # for each warp
    temporary_bytes: int  # for each thread, on its stack
    summed_elements: int
    checks: list[int]  # as in `ThreadBuffers`
    thread_instructions: int
    uniform_instructions: int  # of the busiest thread


class _DeviceModule(Module):
    """A module that LLVM optimises as a whole, so that values reach registers."""

    volatile = ""
    attributes = "alwaysinline nounwind"
    longest_unrolled_copy = LARGEST_LOCAL

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target
        self._math: dict[str, str] = {}

    def own_math_function(self, name: str) -> str:
        if name not in self._math:
            self._math[name] = define_math_function(self, name, self._target)
        return self._math[name]


def generate(kernel_ir: KernelIR, target: Target) -> tuple[str, LaunchInfo]:
    """Return a kernel's LLVM IR and its `LaunchInfo`. Raise `TooLarge` if it is too long."""
    program = fuse_loops(scalarize(kernel_ir, for_gpu=True), 4 * _THREADS_PER_CACHE)
    plan = schedule(program, target, target.accumulators)
    writer = _KernelWriter(kernel_ir, plan, target)
    if any(map(writer.needs_code, plan.once)):
        writer.write_uniform()
    if plan.per_block:
        writer.write_examples()
    if summed := sum(map(len, summed_ranges(kernel_ir).values())):
        with writer.entry(SUMS) as code:
            write_final_sums(code, writer.buffers)
    buffers = writer.buffers
    info = LaunchInfo(
        writer.entries,
        buffers.shared_bytes,
        buffers.scratch_bytes,
        buffers.temporary_bytes,
        summed,
        buffers.checks,
        sum(n * total_instructions(plan, stages) for stages, n in plan.per_block),
        sum(
            instruction_count(x) // min(BLOCK, _parallel_iterations(x))
            if _parallel_iterations(x)
            else total_instructions(plan, [x])
            for x in plan.once
        ),
    )
    return writer.module.text(), info


def _parallel_iterations(stage: Stage) -> int:
    """Return how many independent iterations a uniform stage has, or 0 if it needs one thread."""
    if not isinstance(stage, LoopNest) or not stage.outer:
        return 0
    adds = any(x.op is STORE and len(x.args) > 1 for x in stage.nodes)
    return 0 if adds else stage.nodes[0].builder.volume(stage.outer)


def _may_fail(plan: Schedule) -> bool:
    stages = [*plan.once, *[stage for group in plan.per_block for stage in group.stages]]
    return any(
        any(x.op is BAIL_OUT for x in stage.nodes)
        if isinstance(stage, LoopNest)
        else isinstance(stage, Expr) and stage.op is LOOP and stage.data.length is None
        for group in plan.with_bodies(stages)
        for stage in group.stages
    )


def _with_outputs_last(plan: Schedule) -> Schedule:
    """Return the schedule with every check before every output, which may then show a failure."""
    stages = (stage for group in plan.per_block for stage in group.stages)
    outputs = dict.fromkeys(x for x in stages if isinstance(x, Expr) and x.op in _OUTPUTS)
    groups = [StageGroup([x for x in xs if x not in outputs], n) for xs, n in plan.per_block]
    return plan._replace(per_block=[*groups, StageGroup([*outputs])] if groups else [])


class _KernelWriter:
    """Writes the entries of one module. Each is one function, with its stages inline."""

    def __init__(self, kernel_ir: KernelIR, plan: Schedule, target: Target) -> None:
        self.kernel_ir, self.may_fail = kernel_ir, _may_fail(plan)
        self.plan = _with_outputs_last(plan) if self.may_fail else plan
        self.buffers = ThreadBuffers(kernel_ir, self.plan, target)
        self.module = _DeviceModule(target)
        self.entries: list[str] = []

    @contextmanager
    def entry(self, name: str) -> Iterator[FunctionBody]:
        """Make the `with` block the body of an entry."""
        code, kernel_ir = FunctionBody(self.module), self.kernel_ir
        parameters = list(_PARAMETERS)
        allocas = ["%loop_index = alloca i64", "%failure = alloca i64"]
        for i in range(len(kernel_ir.inputs) + len(kernel_ir.outputs)):
            if i in kernel_ir.by_value:
                parameters.append(f"i64 %bits{i}")
                allocas.append(f"%tensor{i} = alloca i64")
                code.store(f"%bits{i}", f"%tensor{i}", I64)
            else:
                parameters.append(f"ptr %tensor{i}")
        if name == EXAMPLES:  # none of its threads reads what another wrote to these
            parameters = [each.replace("ptr", "ptr noalias") for each in parameters]
        code.store(0, "%loop_index", I64)
        code.emit(f"%warps = udiv i64 {code.add('%batch', WARP - 1)}, {WARP}")
        yield code
        code.emit("ret void")
        allocas.append(f"%temporary = alloca [{self.buffers.temporary_bytes} x i8]")
        for x, local in self.buffers.locals.items():
            allocas.append(f"{local} = alloca [{buffer_size(x)} x {storage_type(x.dtype)}]")
        code.lines[:0] = [f"{alloca}, align 8" for alloca in allocas]
        self.module.define(code, ", ".join(parameters), name, "ptx_kernel void")
        self.entries.append(name)

    def write_uniform(self) -> None:
        """Write the entry in which the threads of one block share each nest that has a loop."""
        with self.entry(UNIFORM) as code:
            thread = special_register(code, "tid")
            is_first = code.compare("eq", thread, 0)
            if self.may_fail:
                with code.if_then(is_first):
                    code.store(0, self.buffers.failure(False), I64)
                sync_block(code)
            stages = filter(self.needs_code, self.plan.once)
            for is_shared, run in groupby(stages, lambda x: _parallel_iterations(x) > 0):
                if is_shared:
                    for nest in run:
                        self._write_shared_nest(code, nest, thread)
                        sync_block(code)
                else:
                    with code.if_then(is_first):
                        for stage in run:
                            self._write_stage(code, stage)
                    sync_block(code)
            if self.may_fail:
                with code.if_then(self.buffers.has_failed(code, False)):
                    self._poison_uniform_outputs(code, thread)

    def write_examples(self) -> None:
        """Write the entry in which each thread computes one example."""
        with self.entry(EXAMPLES) as code:
            self._define_thread(code)
            has_uniform = self.may_fail and UNIFORM in self.entries
            failure = code.load(self.buffers.failure(False), I64) if has_uniform else 0
            code.store(failure, self.buffers.failure(True), I64)
            for output in self.buffers.summed_outputs:
                self._clear(code, output.args[0])
            for stages, trip_count in self.plan.per_block:
                with code.for_range(trip_count) as position:
                    code.store(position, "%loop_index", I64)
                    for stage in filter(self.needs_code, stages):
                        self._write_stage(code, stage)

    def needs_code(self, stage: Stage) -> bool:
        if not isinstance(stage, Expr):
            return True
        if stage.op is ALLOCATION:
            return stage.data.is_zeroed
        if stage.op is INPUT:
            return stage.varying and not self.buffers.is_in_place(stage)
        return stage.op is not OUTPUT or stage.varying

    def _define_thread(self, code: FunctionBody) -> None:
        """Name the thread's example and its memory, and end the warps that have no example."""
        block, size, thread = (special_register(code, x) for x in ("ctaid", "ntid", "tid"))
        index = code.add(code.mul(block, size), thread)
        position = code.add("%start", index)
        code.emit(f"%lane = and i64 {thread}, {WARP - 1}")
        code.emit(f"%warp = udiv i64 {position}, {WARP}")
        left = code.sub("%batch", code.mul("%warp", WARP))
        with code.if_then(code.compare("sle", left, 0)):
            code.emit("ret void")
            code.start_block(code.new_name())
        named = {
            "%examples": code.smin(left, WARP),  # of this warp
            "%example": code.smin(position, code.sub("%batch", 1)),
            "%first": "%example",  # to a loop nest, the example is a block of one
            "%count": 1,
        }
        for name, value in named.items():
            code.emit(f"{name} = add i64 {value}, 0")
        warp = code.assign(f"udiv i64 {index}, {WARP}")
        scratch = code.gep("%scratch", warp, self.buffers.scratch_bytes)
        pointers = {
            f"%scratch{n}": code.gep(scratch, "%lane", n) for n in sorted({*BYTES.values()})
        }
        for i, ref in enumerate(self.kernel_ir.inputs):
            if self.kernel_ir.has_lanes(ref):
                row_bytes = self.kernel_ir.around_lanes(ref)[1] * BYTES[ref.dtype]
                pointers[f"%row{i}"] = code.gep(f"%tensor{i}", "%example", row_bytes)
        for name, pointer in pointers.items():
            code.emit(f"{name} = getelementptr i8, ptr {pointer}, i64 0")

    def _write_stage(self, code: FunctionBody, stage: Stage) -> None:
        buffers, outputs = self.buffers, OutputWriter(code, self.buffers, self.may_fail)
        if isinstance(stage, LoopNest):
            write_nest(code, buffers, stage, [])
            return
        assert isinstance(stage, Expr)
        writers: dict[Opcode, Callable[[Expr], None]] = {
            ALLOCATION: partial(self._clear, code),
            INPUT: partial(self._copy_input, code),
            LOOP: partial(self._write_loop, code),
            ROUTINE: partial(write_routine, code, buffers),
            OUTPUT: outputs.write_allocation,
            OUTER_OUTPUT: outputs.write_outer_products,
            SCATTER_OUTPUT: outputs.write_scatter,
        }
        writers[stage.op](stage)

    def _write_loop(self, code: FunctionBody, loop: Expr) -> None:
        body = [*filter(self.needs_code, self.plan.bodies[loop])]
        stages = [(partial(self._write_stage, code, x), x in self.plan.bodies) for x in body]
        # A step also takes some instructions of its own.
        work = _THREAD_SLOWDOWN * (total_instructions(self.plan, body) + 20)
        write_loop(code, self.buffers, loop, stages, work)

    def _write_shared_nest(self, code: FunctionBody, nest: Stage, thread: str) -> None:
        assert isinstance(nest, LoopNest)
        axes = [*axes_in(nest.outer)]
        lengths = [nest.nodes[0].builder.lengths[axis] for axis in axes]
        with code.for_range(math.prod(lengths), thread, BLOCK) as index:
            write_nest_at(code, self.buffers, nest, dict(zip(axes, code.unravel(index, lengths))))

    def _elements(self, code: FunctionBody, x: Expr) -> Iterator[tuple[LlvmValue, str]]:
        """Yield the position and the address of each element of a buffer."""
        start, pitch = self.buffers.address(code, x), self.buffers.element_bytes(x)
        if self.buffers.is_local(x):
            yield from ((i, code.gep(start, i, pitch)) for i in range(x.data.size))
        else:
            with code.for_range(x.data.size) as i:
                yield i, code.gep(start, i, pitch)

    def _clear(self, code: FunctionBody, x: Expr) -> None:
        for _, address in self._elements(code, x):
            code.store(constant(0, x.dtype), address, storage_type(x.dtype))

    def _copy_input(self, code: FunctionBody, x: Expr) -> None:
        """Collect an example's elements from a tensor in which other axes precede the batch."""
        planes, columns = self.kernel_ir.around_lanes(self.kernel_ir.inputs[x.data.number])
        dtype, size = storage_type(x.dtype), BYTES[x.dtype]
        for i, address in self._elements(code, x):
            plane, column = code.unravel(i, [planes, columns])
            row = code.gep(f"%row{x.data.number}", code.mul(plane, "%batch"), columns * size)
            code.store(code.load(code.gep(row, column, size), dtype), address, dtype)

    def _poison_uniform_outputs(self, code: FunctionBody, thread: str) -> None:
        kernel_ir = self.kernel_ir
        others = {*summed_ranges(kernel_ir), *dict(kernel_ir.scattered)}
        for number, ref in enumerate(kernel_ir.outputs):
            if ref.dtype in FLOATS and not kernel_ir.has_lanes(ref) and number not in others:
                with code.for_range(kernel_ir.around_lanes(ref)[1], thread, BLOCK) as i:
                    address = code.gep(self.buffers.output(number), i, BYTES[ref.dtype])
                    code.store(constant(math.nan, ref.dtype), address, ref.dtype)
