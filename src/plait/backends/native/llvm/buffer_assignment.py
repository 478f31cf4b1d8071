"""Where a kernel keeps things: its table of arguments, and the slots of its scratch memory."""

from collections.abc import Iterable

from plait.backends.native.kernel_ir import BYTES, KernelIR
from plait.backends.native.llvm.abi import TableEntry, load_entry
from plait.backends.native.llvm.text import FunctionBody
from plait.backends.native.scalarize.accesses import buffer_size
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import INPUT, OUTPUT
from plait.backends.native.schedule.scheduler import Schedule, StageGroup
from plait.backends.native.schedule.stages import Stage, reads, writes
from plait.backends.native.target import Target

LINE = 64  # bytes


def rounded_up(size: int, multiple: int = LINE) -> int:
    return -(-size // multiple) * multiple


class BufferAssignment:
    """Memory is `shared` by the whole call, a worker's own `scratch`, or a slice's `partial` sums.

    A varying element is one vector, so a buffer's strides are the same in every region.
    """

    def __init__(self, kernel_ir: KernelIR, schedule: Schedule, target: Target, width: int) -> None:
        self.kernel_ir, self.target, self.width, self.allocations = (
            kernel_ir,
            target,
            width,
            schedule.allocations,
        )
        self.offsets: dict[Expr, int] = {}
        self.shared_bytes = self.scratch_bytes = self.partial_bytes = self.temporary_bytes = 0
        self.persistent_bytes = LINE

        self.partial_offsets: dict[int, int] = {}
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
        for x in (x for stage in schedule.once for x in writes(stage, self.allocations)):
            if x not in self.offsets and x.op is not INPUT:
                self.offsets[x] = self.shared_bytes
                self.shared_bytes += rounded_up(buffer_size(x) * BYTES[x.dtype], 8)
        self.shared_bytes = rounded_up(self.shared_bytes)
        self._assign_slots(schedule.per_block, [x.args[0] for x in self.summed_outputs])

    @property
    def worker_bytes(self) -> int:
        """Workers' slots must not meet, even through a prefetch of the next line."""
        return rounded_up(self.persistent_bytes + self.scratch_bytes + self.temporary_bytes + 128)

    def element_bytes(self, x: Expr) -> int:
        return BYTES[x.dtype] * (self.width if x.varying else 1)

    def base_and_offset(self, x: Expr) -> tuple[str | int, int]:
        """The parameter or table entry that points to the region of `x`, and its offset there."""
        if x.varying:
            return "%scratch", self.offsets[x]
        if x.op is INPUT:
            return len(TableEntry) + x.data.number, 0
        if output := self._uniform_outputs.get(x):
            return self.output_entry(output.data.number), output.data.start * BYTES[x.dtype]
        return "%shared", self.offsets[x]

    def address(self, code: FunctionBody, x: Expr, elements: int = 0) -> str:
        base, offset = self.base_and_offset(x)
        pointer = base if isinstance(base, str) else load_entry(code, base, "ptr")
        return code.gep(pointer, offset + elements * self.element_bytes(x))

    def output_entry(self, number: int) -> int:
        return len(TableEntry) + len(self.kernel_ir.inputs) + number

    def temporary(self, code: FunctionBody, size: int) -> str:
        """Scratch for the unit being written, and for no other."""
        self.temporary_bytes = max(self.temporary_bytes, rounded_up(size))
        return code.gep("%scratch", self.scratch_bytes)

    def persistent(self, code: FunctionBody, size: int) -> str:
        """Scratch that keeps its contents from one block to the next. It lies below `%scratch`."""
        self.persistent_bytes += rounded_up(size)
        return code.gep("%scratch", -self.persistent_bytes)

    def _assign_slots(self, groups: list[StageGroup], persistent: Iterable[Expr]) -> None:
        """Give each varying value a slot, which is free again after the last unit that uses it."""
        free: dict[int, list[int]] = {}
        last_uses: dict[Expr, int] = {}
        stages: list[Stage] = []
        for group in groups:
            # What a sweep finds in memory, it needs again on its next turn.
            found = set(last_uses) if group.trip_count > 1 else ()
            end = len(stages) + len(group.stages) - 1
            for i, stage in enumerate(group.stages, len(stages)):
                for x in (*reads(stage), *writes(stage, self.allocations)):
                    last_uses[x] = end if x in found else i
            stages += group.stages
        for x in persistent:
            self._assign_slot(x, free)
            del last_uses[x]
        expiring: dict[int, list[Expr]] = {}
        for x, i in last_uses.items():
            if x.varying:
                expiring.setdefault(i, []).append(x)
        for i, stage in enumerate(stages):
            for x in writes(stage, self.allocations):
                if x not in self.offsets:
                    self._assign_slot(x, free)
            for x in expiring.get(i, ()):
                free.setdefault(self._slot_bytes(x), []).append(self.offsets[x])
        self.scratch_bytes = rounded_up(self.scratch_bytes)

    def _assign_slot(self, x: Expr, free: dict[int, list[int]]) -> None:
        size = self._slot_bytes(x)
        if free.get(size):
            self.offsets[x] = free[size].pop()
        else:
            self.offsets[x] = rounded_up(self.scratch_bytes, min(size, LINE))
            self.scratch_bytes = self.offsets[x] + size

    def _slot_bytes(self, x: Expr) -> int:
        size = buffer_size(x) * self.element_bytes(x)
        # An odd number of lines keeps slots of a power of two out of each other's cache sets.
        return size if buffer_size(x) == 1 else rounded_up(size) | LINE


def _is_output(stage: Stage) -> bool:
    return isinstance(stage, Expr) and stage.op is OUTPUT
