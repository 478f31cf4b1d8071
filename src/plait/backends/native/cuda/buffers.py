"""Where the values of one thread lie.

A value whose elements are all addressed by constants is an `alloca`, which LLVM turns into
registers. An input is read in place. Any other varying value has a slot in *scratch*: global memory
in which the same element of a warp's threads is adjacent, so that their accesses coalesce.

Scratch comes from PyTorch's allocator, for the threads of one launch. For an `alloca` that stays in
memory, the driver would reserve room for as many threads as the GPU can hold, and keep it.
"""

from collections.abc import Hashable, Iterable, Iterator

from plait.backends.native.cuda.threads import WARP
from plait.backends.native.kernel_ir import BYTES, I64, KernelIR
from plait.backends.native.llvm.abi import TableEntry
from plait.backends.native.llvm.buffer_assignment import BufferAssignment, rounded_up
from plait.backends.native.llvm.text import FunctionBody
from plait.backends.native.scalarize.accesses import buffer_size
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.iteration import IterationData
from plait.backends.native.scalarize.opcodes import (
    INPUT,
    LOAD,
    LOOP,
    OUTPUT,
    SCATTER_OUTPUT,
    STANDALONE,
    STORES,
)
from plait.backends.native.schedule.scheduler import Schedule, StageGroup
from plait.backends.native.schedule.stages import LoopNest, Stage, reads, writes
from plait.backends.native.target import Target

LARGEST_LOCAL = 512  # elements of a value that may be held in registers
ENDLESS_LOOP = 2**31  # stands for the instruction whose check fails, if a loop does not end


class ThreadBuffers(BufferAssignment):
    """The addresses of a kernel's values, and its checks, which are collected as it is written.

    `checks` lists the instructions that can fail. Each has the byte of `%flags` at its position.
    """

    def __init__(self, kernel_ir: KernelIR, schedule: Schedule, target: Target) -> None:
        self.locals: dict[Expr, str] = {}  # the name of each `alloca` that is in use
        self.checks: list[int] = []
        super().__init__(kernel_ir, schedule, target, 1)

    def is_in_place(self, x: Expr) -> bool:
        """Return whether `x` is a varying input whose elements are adjacent for each example."""
        if x.op is not INPUT or not x.varying:
            return False
        return self.kernel_ir.around_lanes(self.kernel_ir.inputs[x.data.number])[0] == 1

    def is_local(self, x: Expr) -> bool:
        x = self._memory(x)
        is_fit = x.varying and x not in self._indexed and buffer_size(x) <= LARGEST_LOCAL
        return is_fit and not self.is_in_place(x)

    def element_bytes(self, x: Expr) -> int:
        return BYTES[x.dtype] * (WARP if self._has_slot(self._memory(x)) else 1)

    def base_and_offset(self, x: Expr) -> tuple[str, int]:
        x = self._memory(x)
        if self.is_in_place(x):
            return f"%row{x.data.number}", 0
        if self.is_local(x):
            return self.locals.setdefault(x, f"%local{len(self.locals)}"), 0
        if x.varying:
            return f"%scratch{BYTES[x.dtype]}", self.offsets[x]
        base, offset = super().base_and_offset(x)
        return base if isinstance(base, str) else f"%tensor{base - len(TableEntry)}", offset

    def output(self, number: int) -> str:
        """Return the address of output `number`."""
        return f"%tensor{len(self.kernel_ir.inputs) + number}"

    def loop_index(self, code: FunctionBody, varying: bool) -> str:
        return "%loop_index"

    def temporary(self, code: FunctionBody, size: int) -> str:
        self.temporary_bytes = max(self.temporary_bytes, size)
        return "%temporary"

    def has_failed(self, code: FunctionBody, varying: bool) -> str:
        """Emit whether a check has failed, in this thread or in the uniform stages."""
        return code.compare("ne", code.load(self.failure(varying), I64), 0)

    def bail_out(self, code: FunctionBody, varying: bool, instruction: int | None) -> None:
        instruction = ENDLESS_LOOP if instruction is None else instruction
        if instruction not in self.checks:
            self.checks.append(instruction)
        code.store(1, self.failure(varying), I64)
        for flag in code.gep("%flags", self.checks.index(instruction)), "%alarm":
            code.store(1, flag, "i8")

    @staticmethod
    def failure(varying: bool) -> str:
        """Return the address of the int64 that `has_failed` reads."""
        return "%failure" if varying else "%shared"

    def _assign_slots(self, groups: list[StageGroup], persistent: Iterable[Expr]) -> None:
        stages = (stage for group in groups for stage, _, _ in self._accesses(group.stages))
        found = (x for stage in stages for x in _indexed(stage, self.allocations))
        self._indexed = set(map(self._memory, found))
        super()._assign_slots(groups, persistent)

    def _has_slot(self, x: Expr) -> bool:
        return x.varying and not self.is_local(x) and not self.is_in_place(x)

    def _slot_kind(self, x: Expr) -> Hashable:
        # With elements of another size, a thread would take over the bytes of its neighbours.
        return buffer_size(x), BYTES[x.dtype]

    def _slot_bytes(self, x: Expr) -> int:
        return rounded_up(buffer_size(x) * self.element_bytes(x), 4 * WARP)


def _indexed(stage: Stage, allocations: dict[Expr, Expr]) -> Iterator[Expr]:
    """Yield the memory that a stage addresses by indices that are known only at run time."""
    if isinstance(stage, LoopNest):
        for x in (x for node in stage.nodes for x in (node, *node.args)):
            if x.axes:
                yield x
            if (x.op is LOAD or x.op in STORES) and (x.data.strides or len(x.args) > 1):
                yield x.args[0] if x.op is LOAD else allocations[x]
    elif isinstance(stage, Expr) and stage.op in STANDALONE and not _is_unrolled(stage):
        yield from (*reads(stage), *writes(stage, allocations))


def _is_unrolled(x: Expr) -> bool:
    """Return whether a standalone stage is written out element by element, if it is short."""
    if isinstance(x.data, IterationData):
        return x.data.copies == 1
    return x.op in (LOOP, OUTPUT, SCATTER_OUTPUT)
