"""The outputs that a kernel scatters to, whose sizes may be known only at run time.

Two slices of the batch may add to the same row at once, so each has tables of its own. The first
slice uses the outputs themselves. The copies of the others follow all partial sums in memory, and
are added to the outputs in slice order.
"""

from plait.backends.native.kernel_ir import BYTES, I64
from plait.backends.native.llvm.abi import TableEntry, WorkerVariable, load_entry, worker_variable
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, vector_type


class ScatteredTables:
    """Emits the layout of one slice's tables at once, and then any code that uses it."""

    def __init__(self, code: FunctionBody, buffers: BufferAssignment) -> None:
        self.code, self.buffers, kernel_ir = code, buffers, buffers.kernel_ir
        self.sizes: dict[int, LlvmValue] = {}  # in elements, by the number of the output
        self.offsets: dict[int, LlvmValue] = {}
        self.slice_bytes: LlvmValue = 0
        for number, lengths in kernel_ir.scattered:
            ref = kernel_ir.outputs[number]
            size: LlvmValue = kernel_ir.around_lanes(ref)[1]
            for position in lengths:
                length = load_entry(code, len(TableEntry) + position, "ptr")
                size = code.mul(size, code.load(length, I64))
            self.sizes[number], self.offsets[number] = size, self.slice_bytes
            end = code.add(self.slice_bytes, code.add(code.mul(size, BYTES[ref.dtype]), LINE - 1))
            self.slice_bytes = code.assign(f"and i64 {end}, {-LINE}")

    def of_this_slice(self, number: int) -> str:
        """Emit the address at which the running slice adds to output `number`."""
        code = self.code
        copies = code.assign(f"load ptr, ptr {worker_variable(code, WorkerVariable.TABLES)}")
        is_first = code.assign(f"icmp eq ptr {copies}, null")
        copy = code.gep(copies, self.offsets[number])
        return code.select(is_first, self._output(number), copy, "ptr", 1)

    def start_slice(self, copies: str, position: LlvmValue) -> None:
        """Choose the tables of the slice at `position`, and zero them."""
        code = self.code
        own = code.gep(copies, code.sub(position, 1), self.slice_bytes)
        own = code.select(code.compare("eq", position, 0), "null", own, "ptr", 1)
        code.emit(f"store ptr {own}, ptr {worker_variable(code, WorkerVariable.TABLES)}")
        for number, size in self.sizes.items():
            dtype = self.buffers.kernel_ir.outputs[number].dtype
            with code.shared([self.of_this_slice(number)], [size]) as (body, (table,), (size,)):
                for start, stop, width in _spans(body, 0, size, LINE // BYTES[dtype]):
                    with body.for_range(stop, start, width) as i:
                        body.store(
                            "zeroinitializer", body.gep(table, i, BYTES[dtype]), dtype, width
                        )

    def add_copies(self, copies: str, part: LlvmValue, parts: LlvmValue) -> None:
        """Add the copies to the outputs, for share `part` of `parts` of each."""
        code = self.code
        count = code.sub(load_entry(code, TableEntry.SLICES), 1)
        for number, size in self.sizes.items():
            dtype = self.buffers.kernel_ir.outputs[number].dtype
            edges = [
                code.assign(f"udiv i64 {code.mul(edge, size)}, {parts}")
                for edge in (part, code.add(part, 1))
            ]
            pointers = [self._output(number), code.gep(copies, self.offsets[number])]
            numbers = [*edges, count, self.slice_bytes]
            with (
                code.if_then(code.compare("sgt", count, 0)),
                code.shared(pointers, numbers) as (body, (table, first), (low, high, n, pitch)),
            ):
                for start, stop, width in _spans(body, low, high, LINE // BYTES[dtype]):
                    with body.for_range(stop, start, width) as i:
                        sums, terms = (body.gep(x, i, BYTES[dtype]) for x in (table, first))
                        carried = [(vector_type(dtype, width), body.load(sums, dtype, width))]
                        with body.loop(n, carried=carried) as loop:
                            term = body.load(body.gep(terms, loop.index, pitch), dtype, width)
                            loop.values = [body.add_elements(loop.values[0], term, dtype, width)]
                        body.store(loop.values[0], sums, dtype, width)

    def _output(self, number: int) -> str:
        return load_entry(self.code, self.buffers.output_entry(number), "ptr")


def _spans(
    code: FunctionBody, start: LlvmValue, stop: LlvmValue, width: int
) -> list[tuple[LlvmValue, LlvmValue, int]]:
    """Return the start, stop and step of a loop over whole vectors, and of one over the rest."""
    middle = code.add(start, code.assign(f"and i64 {code.sub(stop, start)}, {-width}"))
    return [(start, middle, width), (middle, stop, 1)]
