"""Buffer assignment: the address of every value that a kernel holds in memory.

There are three regions. *Shared* memory holds the uniform values of one call, though uniform inputs
and outputs are used in place. Each slice of the batch has *partial* sums for the outputs that are
summed over the batch. Each worker has *scratch* for the varying values of its current block:

    | persistent | worker variables | slots ... | temporary |
                                    ^ %scratch

A slot is reused once its value is dead. A varying element is one vector with a lane for each
example, so strides counted in elements are the same in every region.
"""

from collections.abc import Hashable, Iterable, Iterator

from plait.backends.native.kernel_ir import BYTES, I64, KernelIR
from plait.backends.native.llvm.abi import TableEntry, WorkerVariable, load_entry, worker_variable
from plait.backends.native.llvm.text import FunctionBody
from plait.backends.native.scalarize.accesses import buffer_size
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import INPUT, LOOP, OUTPUT
from plait.backends.native.schedule.carries import storage
from plait.backends.native.schedule.overwriting import overwritten
from plait.backends.native.schedule.scheduler import Schedule, StageGroup
from plait.backends.native.schedule.stages import LoopNest, Stage, reads, writes
from plait.backends.native.target import Target

LINE = 64  # bytes in a cache line


def rounded_up(size: int, multiple: int = LINE) -> int:
    """Return the least multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


class BufferAssignment:
    """The offsets of a scheduled kernel's buffers, for blocks of `width` examples.

    The sizes of the scratch are final only after all stages are written, since those may ask for
    `temporary` or `persistent` memory.
    """

    def __init__(self, kernel_ir: KernelIR, schedule: Schedule, target: Target, width: int) -> None:
        self.kernel_ir, self.target, self.width = kernel_ir, target, width
        self.allocations = schedule.allocations
        self._schedule = schedule
        # The stores that overwrite what their own nest may read, so no iteration may run twice.
        self.in_place = {x for update in schedule.in_place for x in update.args}
        self.offsets: dict[Expr, int] = {}
        self.scratch_bytes = self.partial_bytes = self.temporary_bytes = 0
        self.shared_bytes = 8  # the index of the uniform loop that is running
        self.persistent_bytes = LINE  # the first line holds the worker variables

        self.partial_offsets: dict[int, int] = {}  # by the number of the output
        for number, ref in enumerate(kernel_ir.outputs):
            if ref.value in kernel_ir.summed:
                self.partial_offsets[number] = self.partial_bytes
                self.partial_bytes += rounded_up(kernel_ir.around_lanes(ref)[1] * BYTES[ref.dtype])

        stages = [stage for group in schedule.per_block for stage in group.stages]
        outputs = [stage for stage in schedule.once + stages if _is_output(stage)]
        self.summed_outputs = [x for x in outputs if isinstance(x, Expr) and x.data.is_summed]
        self._uniform_outputs = {
            x.args[0]: x for x in outputs if isinstance(x, Expr) and not x.varying
        }
        for x in (x for *_, written in self._accesses(schedule.once) for x in written):
            if x not in self.offsets and x.op is not INPUT:
                self.offsets[x] = self.shared_bytes
                self.shared_bytes += rounded_up(buffer_size(x) * BYTES[x.dtype], 8)
        self.shared_bytes = rounded_up(self.shared_bytes)
        self._assign_slots(schedule.per_block, [x.args[0] for x in self.summed_outputs])

    @property
    def worker_bytes(self) -> int:
        """The size of a worker's scratch, padded so that no prefetch reaches the next one's."""
        return rounded_up(self.persistent_bytes + self.scratch_bytes + self.temporary_bytes + 128)

    def element_bytes(self, x: Expr) -> int:
        return BYTES[x.dtype] * (self.width if x.varying else 1)

    def alignment(self, x: Expr) -> int:
        return min(LINE, BYTES[x.dtype] * (self.width if x.varying else 1))

    def base_and_offset(self, x: Expr) -> tuple[str | int, int]:
        """Return the parameter or table entry that points to `x`'s region, and a byte offset."""
        x = self._memory(x)
        if x.varying:
            return "%scratch", self.offsets[x]
        if x.op is INPUT:
            return len(TableEntry) + x.data.number, 0
        if output := self._uniform_outputs.get(x):
            return self.output_entry(output.data.number), output.data.start * BYTES[x.dtype]
        return "%shared", self.offsets[x]

    def address(self, code: FunctionBody, x: Expr, elements: int = 0) -> str:
        """Emit the address of `x`, advanced by a number of `elements`."""
        base, offset = self.base_and_offset(x)
        pointer = base if isinstance(base, str) else load_entry(code, base, "ptr")
        return code.gep(pointer, offset + elements * self.element_bytes(x))

    def loop_index(self, code: FunctionBody, varying: bool) -> str:
        """Emit the address of the index of the innermost fused loop or `LOOP` that is running."""
        return worker_variable(code, WorkerVariable.FUSED_INDEX) if varying else "%shared"

    def has_failed(self, code: FunctionBody, varying: bool) -> str:
        """Emit whether the kernel has bailed out."""
        return code.compare("ne", load_entry(code, TableEntry.BAILOUT), 0)

    def bail_out(self, code: FunctionBody, varying: bool, instruction: int | None) -> None:
        """Emit the failure of an instruction's check, or with None, of a loop that does not end."""
        code.store(1, code.gep("%table", int(TableEntry.BAILOUT), 8), I64)

    def output_entry(self, number: int) -> int:
        """Return the table entry that holds the address of output `number`."""
        return len(TableEntry) + len(self.kernel_ir.inputs) + number

    def temporary(self, code: FunctionBody, size: int) -> str:
        """Emit the address of `size` bytes that are valid only during the current stage."""
        self.temporary_bytes = max(self.temporary_bytes, rounded_up(size))
        return code.gep("%scratch", self.scratch_bytes)

    def workspace(self, code: FunctionBody, size: int, varying: bool) -> str:
        """Emit the address of `size` bytes for a routine. A uniform stage has no scratch."""
        if varying:
            return self.temporary(code, size)
        start = self.shared_bytes
        self.shared_bytes += rounded_up(size)
        return code.gep("%shared", start)

    def persistent(self, code: FunctionBody, size: int) -> str:
        """Emit the address of `size` bytes that keep their contents from block to block."""
        self.persistent_bytes += rounded_up(size)
        return code.gep("%scratch", -self.persistent_bytes)

    def _memory(self, x: Expr) -> Expr:
        """Return the value or the allocation that owns the memory of `x`."""
        x = storage(x)
        while x in self._schedule.in_place:
            x = self._schedule.in_place[x]
        return x

    def _accesses(self, stages: list[Stage]) -> Iterator[tuple[Stage, list[Expr], list[Expr]]]:
        """Yield each stage with the memory that it reads and writes, also within loops.

        A loop comes both before and after its body, since what it uses must outlive every step.
        """
        for stage in stages:
            read, written = [*reads(stage)], [*writes(stage, self.allocations)]
            if isinstance(stage, Expr) and stage.op is LOOP:
                written += [*stage.data.updates.values(), *stage.data.stacks]
            own = stage, [*map(self._memory, read)], [*map(self._memory, written)]
            yield own
            if stage in self._schedule.bodies:
                yield from self._accesses(self._schedule.bodies[stage])
                yield own

    def _assign_slots(self, groups: list[StageGroup], persistent: Iterable[Expr]) -> None:
        """Give each varying value a slot, which is free after the last stage that uses it.

        The `persistent` ones keep their slots throughout.
        """
        free: dict[Hashable, list[int]] = {}
        last_uses: dict[Expr, int] = {}
        stages: list[tuple[Stage, list[Expr], list[Expr]]] = []
        repeated: set[Expr] = set()
        for group in groups:
            accesses = list(self._accesses(group.stages))
            # A value from before a fused loop is read again in each iteration, so it outlives it.
            live_in = set(last_uses) if group.trip_count > 1 else ()
            end = len(stages) + len(accesses) - 1
            repeated.update(live_in)
            for i, (_, read, written) in enumerate(accesses, len(stages)):
                for x in read + written:
                    last_uses[x] = end if x in live_in else i
            stages += accesses
        for x in filter(self._has_slot, persistent):
            self._assign_slot(x, free)
            del last_uses[x]
        expiring: dict[int, list[Expr]] = {}
        for x, i in last_uses.items():
            if self._has_slot(x):
                expiring.setdefault(i, []).append(x)
        for i, (stage, read, written) in enumerate(stages):
            if isinstance(stage, LoopNest) and i in expiring and read == [*reads(stage)]:
                for x, old in overwritten(stage, {*expiring[i]} - repeated).items():
                    if x not in self.offsets and x in written:
                        self.offsets[x] = self.offsets[old]
                        self.in_place.add(x)
                        expiring[i].remove(old)
            for x in written:
                if x not in self.offsets and self._has_slot(x):
                    self._assign_slot(x, free)
            for x in expiring.get(i, ()):
                free.setdefault(self._slot_kind(x), []).append(self.offsets[x])
        self.scratch_bytes = rounded_up(self.scratch_bytes)

    def _has_slot(self, x: Expr) -> bool:
        return x.varying

    def _slot_kind(self, x: Expr) -> Hashable:
        """Return a key that is equal for values that can take each other's slots."""
        return self._slot_bytes(x)

    def _assign_slot(self, x: Expr, free: dict[Hashable, list[int]]) -> None:
        size = self._slot_bytes(x)
        if spare := free.get(self._slot_kind(x)):
            self.offsets[x] = spare.pop()
        else:
            self.offsets[x] = rounded_up(self.scratch_bytes, min(size, LINE))
            self.scratch_bytes = self.offsets[x] + size

    def _slot_bytes(self, x: Expr) -> int:
        size = buffer_size(x) * self.element_bytes(x)
        # With an odd number of lines, slots whose size is a power of two do not share cache sets.
        return size if buffer_size(x) == 1 else rounded_up(size) | LINE


def _is_output(stage: Stage) -> bool:
    return isinstance(stage, Expr) and stage.op is OUTPUT
