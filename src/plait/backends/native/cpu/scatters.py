"""The LLVM module for a `RowScatter`, which adds rows into a table one after another.

Several examples may add to the same row, so they cannot lie along the lanes. Here the vectors run
along each row. It has the calling convention of any kernel.
"""

from plait.backends.native.cpu.codegen import KernelInfo
from plait.backends.native.cpu.driver import ENTRY
from plait.backends.native.kernel_ir import BYTES, I64, RowScatter
from plait.backends.native.llvm.abi import TableEntry, load_entry
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, Module
from plait.backends.native.target import Target


def generate_scatter(scatter: RowScatter, target: Target) -> tuple[str, KernelInfo]:
    """Return the LLVM IR and the `KernelInfo`, which claims no work so that it gets one thread."""
    (dtype, columns), size = scatter, BYTES[scatter.dtype]
    code, native = FunctionBody(Module()), target.vector_bytes // size
    picked, indices, number, table = (
        load_entry(code, len(TableEntry) + i, "ptr") for i in range(4)
    )
    rows = code.load(number, I64)

    def spans() -> list[tuple[int, int, int]]:
        """Return the start, the stop and the vector width of each part of a row."""
        whole = columns - columns % native
        widths = [1 << bit for bit in range(6, -1, -1) if columns % native >> bit & 1]
        starts = [whole + sum(widths[:i]) for i in range(len(widths))]
        return [(0, whole, native)] * bool(whole) + [(a, a + n, n) for a, n in zip(starts, widths)]

    def at(matrix: str, row: LlvmValue, column: LlvmValue) -> str:
        return code.gep(code.gep(matrix, row, columns * size), column, size)

    with code.for_range(rows) as row:
        for start, stop, width in spans():
            with code.for_range(stop, start, width) as column:
                code.store("zeroinitializer", at(table, row, column), dtype, width)
    with code.for_range(load_entry(code, TableEntry.BATCH)) as i:
        index = code.load(code.gep(indices, i, 8), I64)
        wrapped = code.assign(f"add i64 {index}, {rows}")
        row = code.select(code.compare("slt", index, 0), wrapped, index, I64, 1)
        with code.if_then(code.compare("uge", row, rows)):
            code.emit("ret i64 1")
            code.start_block(code.new_name())
        for start, stop, width in spans():
            with code.for_range(stop, start, width) as column:
                term = code.load(at(picked, i, column), dtype, width)
                old = code.load(address := at(table, row, column), dtype, width)
                code.store(code.add_elements(old, term, dtype, width), address, dtype, width)
    code.emit("ret i64 0")
    code.module.define(code, "ptr %table", ENTRY, I64)
    return code.module.text(), KernelInfo(1, 0, 0, 0, 0, 0)
