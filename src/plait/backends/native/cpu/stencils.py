"""The LLVM module for a `StencilIR`. It has the calling convention of any kernel.

Threads claim slices of the grid's rows. Vectors lie along a row, and a shifted operand is an
unaligned load. What depends only on the other axes, such as the address of a neighbouring row, is
computed once for each row. A vector in which a load wraps around or leaves its tensor gets code of
its own, with masked loads, so the loops between such vectors test nothing.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from plait.backends.native.cpu.codegen import KernelInfo
from plait.backends.native.cpu.driver import ENTRY, TEAM_PARAMETERS, claiming, run_team, share_of
from plait.backends.native.kernel_ir import BOOL, BYTES, FLOATS, I64, ElementType
from plait.backends.native.llvm.abi import TableEntry, load_entry
from plait.backends.native.llvm.arithmetic import (
    reduction_identity,
    reduction_step,
    write_pointwise,
)
from plait.backends.native.llvm.masked import load_lanes, mask_of, store_lanes
from plait.backends.native.llvm.text import (
    FunctionBody,
    LlvmValue,
    Module,
    constant,
    storage_type,
    vector_type,
)
from plait.backends.native.llvm.zeros import with_positive_zeros
from plait.backends.native.scalarize import elementary
from plait.backends.native.scalarize.expr import Expr, ExprBuilder, TooLarge, reachable
from plait.backends.native.scalarize.opcodes import (
    LOAD,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_SUM,
)
from plait.backends.native.stencil_ir import PIECE, Element, Operation, Positions, Run, StencilIR
from plait.backends.native.target import Target

_FUNCTIONS = elementary.GENERAL | elementary.FLOATING
_REDUCTIONS = {"sum": REDUCE_SUM, "maximum": REDUCE_MAX, "minimum": REDUCE_MIN}
_WORKER_BYTES = 128  # for its claim counter, in cache lines of its own
_MOST_EXPRESSIONS = 20_000  # in the code for all spans of a row
_MOST_UNROLLED = 256  # expressions that unrolling a span may add. It saves address arithmetic.
_SMALLEST_STREAM = 2**21  # bytes
_PREFETCH_DISTANCE = 4096  # bytes. The hardware's prefetcher stops at the end of a page.
_ALONG_ROW = 1  # the `axes` of an expression that differs within a row


def generate_stencil(stencil: StencilIR, target: Target) -> tuple[str, KernelInfo]:
    """Return the LLVM IR and the `KernelInfo`. Raise `TooLarge` if the code is too long."""
    module = Module()
    rows, code = _RowWriter(FunctionBody(module), stencil, target), FunctionBody(module)
    worker = rows.code
    pieces = load_entry(worker, TableEntry.SLICES), load_entry(worker, TableEntry.BATCH)
    with claiming(worker, functools.partial(_variables_of, worker), pieces[0]) as number:
        partial = worker.gep(_partials(worker), number, rows.partial_bytes)
        rows.write_start(partial)
        start, stop = share_of(worker, number, *pieces, 1)
        with worker.for_range(stop, start) as piece:
            rows.write(piece, partial)
    worker.emit("ret void")
    function, threads = module.define(worker, TEAM_PARAMETERS), load_entry(code, TableEntry.THREADS)
    run_team(code, functools.partial(_variables_of, code), function, threads)
    rows.write_totals(code)
    code.emit("ret i64 0")
    module.define(code, "ptr %table", ENTRY, I64)
    work = rows.instructions // stencil.pieces + 1
    return module.text(), KernelInfo(1, 0, _WORKER_BYTES, rows.partial_bytes, work, 0)


def _variables_of(code: FunctionBody, worker: LlvmValue) -> str:
    return code.gep(load_entry(code, TableEntry.MEMORY, "ptr"), code.add(worker, 1), _WORKER_BYTES)


def _partials(code: FunctionBody) -> str:
    """Emit the address of the slices' partial sums, which follow the workers' variables."""
    memory = load_entry(code, TableEntry.MEMORY, "ptr")
    return code.gep(memory, load_entry(code, TableEntry.THREADS), _WORKER_BYTES)


class _RowWriter:
    """Writes the code for one piece of a row."""

    def __init__(self, code: FunctionBody, stencil: StencilIR, target: Target) -> None:
        self.code, self.stencil, self.target = code, stencil, target
        self.axis, self.length = len(stencil.shape) - 1, stencil.shape[-1]
        widest = max([4, *[BYTES[x.dtype] for x in stencil.operations if x.dtype in FLOATS]])
        self.width = target.vector_bytes // widest if self.length > 1 else 1
        self.sums = [write for write in stencil.writes if write.reduction]
        self.sum_types = [stencil.operations[write.operation].dtype for write in self.sums]
        self.reductions = [_REDUCTIONS[write.reduction] for write in self.sums]
        self.identities = [
            reduction_identity(*x, self.width) for x in zip(self.reductions, self.sum_types)
        ]
        self.sum_bytes = max(64, 8 * self.width)
        self.partial_bytes = len(self.sums) * self.sum_bytes
        # For each input that is too large for the cache, the last load of a whole grid from it.
        loads = [(x.data, x.dtype) for x in stencil.operations if x.kind == "load"]
        is_large = math.prod(stencil.shape) * widest >= _SMALLEST_STREAM
        self.streams = {x[0].tensor: x for x in loads if is_large and len(x[0].terms) > self.axis}
        self.builder = ExprBuilder([], _MOST_EXPRESSIONS)
        self.indices: list[LlvmValue] = []  # along the other axes
        self.row: dict[Any, Any] = {}  # the addresses and values that hold for the whole row
        self.instructions = 0  # for a row

    def _spans(self) -> Iterator[tuple[int, int]]:
        """Yield ranges of a row, in each of which all vectors take the same instructions."""
        used = [x.data for x in self.stencil.operations if x.kind in ("position", "covers")]
        used += [at for x in self.stencil.operations if x.kind == "load" for at in x.data.terms]
        runs = [run for at in used if at.axis == self.axis for run in at.runs]
        edges = {0, self.length, *[edge for run in runs for edge in run[:2]]}
        cuts = {cut for n in edges for cut in (n - n % self.width, n + -n % self.width)}
        return itertools.pairwise(sorted(cuts))

    def _step(self, code: FunctionBody, number: int, total: str, x: str, width: int) -> str:
        """Emit the running result of reduction `number` after `x`."""
        return reduction_step(
            code, self.reductions[number], total, x, self.sum_types[number], width
        )

    def write_start(self, partial: str) -> None:
        """Write the code that starts a slice's partial results."""
        for i, (identity, dtype) in enumerate(zip(self.identities, self.sum_types)):
            self.code.store(identity, self.code.gep(partial, i * self.sum_bytes), dtype, self.width)

    def write(self, piece: LlvmValue, partial: str) -> None:
        """Write the code for piece number `piece`, which adds its sums to those at `partial`."""
        code, stencil = self.code, self.stencil
        for length in (stencil.pieces, *stencil.shape[-2:0:-1]):
            self.indices.insert(0, code.assign(f"urem i64 {piece}, {length}"))
            piece = code.assign(f"udiv i64 {piece}, {length}")
        self.indices.insert(0, piece)
        low = code.mul(self.indices[-1], PIECE)
        spans = {span: self._expressions(span[0]) for span in self._spans()}
        bodies = {span: reachable(roots) for span, roots in spans.items()}
        if sum(map(len, bodies.values())) > _MOST_EXPRESSIONS:
            raise TooLarge
        for operation in stencil.operations:
            if operation.kind == "load":
                self._row_address(operation.data, operation.dtype, 0)
        for x in reachable([x for roots in spans.values() for x in roots]):
            if not x.axes:
                self.row[x] = self._compute(x, self.row, 0, 0)
        for write in stencil.writes:
            self._row_address(
                write.element, stencil.operations[write.operation].dtype, stencil.inputs
            )
        self.instructions = len(code.lines) // 2
        totals = self.identities
        for (start, stop), roots in spans.items():
            body, before = bodies[start, stop], len(code.lines)
            columns = range(start, stop, self.width)
            is_unrolled = stencil.pieces == 1 and len(body) * len(columns[1:]) <= _MOST_UNROLLED
            if is_unrolled:
                for column in columns:
                    totals = self._write_vector(body, roots, start, column, totals)
            else:
                totals = self._write_loop(body, roots, columns, low, totals)
            work = [x for x in code.lines[before:] if "getelementptr" not in x and x[-1] != ":"]
            count = sum(2 * self.width if "gather" in x or "scatter" in x else 1 for x in work)
            self.instructions += count * (1 if is_unrolled else len(columns))
        for i, (total, dtype) in enumerate(zip(totals, self.sum_types)):
            address = code.gep(partial, i * self.sum_bytes)
            total = self._step(code, i, code.load(address, dtype, self.width), total, self.width)
            code.store(total, address, dtype, self.width)

    def _write_loop(
        self, body: list[Expr], roots: list[Expr], span: range, low: LlvmValue, totals: list[str]
    ) -> list[str]:
        """Write the loop over those columns of a span that are in the piece starting at `low`."""
        code, kinds = self.code, [vector_type(dtype, self.width) for dtype in self.sum_types]
        first: LlvmValue = span.start
        end: LlvmValue = span.stop
        if self.stencil.pieces > 1:
            first = code.select(code.compare("slt", low, first), str(first), str(low), I64, 1)
            end = code.smin(code.add(low, PIECE), end)
        before = code.block
        with code.if_then(code.compare("slt", first, end)):
            with code.loop(end, first, self.width, list(zip(kinds, totals))) as loop:
                loop.values = self._write_vector(body, roots, span.start, loop.index, loop.values)
            after = code.block
        return [
            code.assign(f"phi {kind} [{old}, %{before}], [{new}, %{after}]")
            for kind, old, new in zip(kinds, totals, loop.values)
        ]

    def _write_vector(
        self, body: list[Expr], roots: list[Expr], start: int, column: LlvmValue, totals: list[str]
    ) -> list[str]:
        """Write the code for the vector at `column` of the span at `start`, and return the sums.

        All its loads precede its stores, so an output may overwrite what only that point reads.
        """
        code, width, stencil = self.code, self.width, self.stencil
        lanes, values = range(min(width, self.length - start)), dict(self.row)
        for x in body:
            if x.axes:
                values[x] = self._compute(x, values, start, column)
        for element, dtype in self.streams.values():
            row = self._row_address(element, dtype, 0)
            code.prefetch(code.gep(code.gep(row, column, BYTES[dtype]), _PREFETCH_DISTANCE))
        sums: list[str] = []
        for write, x in zip(stencil.writes, roots):
            value, kind = values[x], storage_type(x.dtype)
            if write.reduction:
                if len(lanes) < width:
                    value = code.select(
                        mask_of(lanes, width), value, self.identities[len(sums)], kind, width
                    )
                sums.append(self._step(code, len(sums), totals[len(sums)], value, width))
                continue
            if x.dtype == BOOL:
                bools, octets = vector_type(BOOL, width), vector_type(kind, width)
                value = code.assign(f"zext {bools} {value} to {octets}")
            step = sum(at.runs[0].step for at in write.element.terms if at.axis == self.axis)
            row = self._row_address(write.element, x.dtype, stencil.inputs)
            address = code.gep(row, column, step * BYTES[x.dtype])
            store_lanes(code, value, address, step, lanes, kind, width)
        return sums

    def write_totals(self, code: FunctionBody) -> None:
        """Write the code that adds up the slices' partial sums, in order, and then their lanes."""
        width = self.width
        for i, (write, dtype) in enumerate(zip(self.sums, self.sum_types)):
            tensor = load_entry(
                code, len(TableEntry) + self.stencil.inputs + write.element.tensor, "ptr"
            )
            pointers = [
                code.gep(_partials(code), i * self.sum_bytes),
                code.gep(tensor, write.element.offset, BYTES[dtype]),
            ]
            slices, kind = [load_entry(code, TableEntry.SLICES)], vector_type(dtype, width)
            with code.shared(pointers, slices) as (body, (source, result), (count,)):
                with body.loop(count, carried=[(kind, self.identities[i])]) as loop:
                    term = body.load(body.gep(source, loop.index, self.partial_bytes), dtype, width)
                    loop.values = [self._step(body, i, loop.values[0], term, width)]
                terms = loop.values
                if width > 1:
                    terms = [
                        body.assign(f"extractelement {kind} {terms[0]}, i64 {n}")
                        for n in range(width)
                    ]
                while len(terms) > 1:
                    terms = [self._step(body, i, a, b, 1) for a, b in zip(terms[::2], terms[1::2])]
                body.store(terms[0], result, dtype)

    # Expressions. Each `LOAD` has no arguments, and holds the kind and the data of its operation.

    def _expressions(self, start: int) -> list[Expr]:
        """Return the value of each write, simplified for the span that begins at `start`."""
        values: list[Expr] = []
        for operation in self.stencil.operations:
            values.append(
                self._expression(operation, [values[i] for i in operation.operands], start)
            )
        return [values[write.operation] for write in self.stencil.writes]

    def _expression(self, operation: Operation, operands: list[Expr], start: int) -> Expr:
        builder, (kind, data, _, dtype) = self.builder, operation
        match kind:
            case "function":
                return _FUNCTIONS[data](*operands)
            case "sum":
                return builder.add_all(operands, dtype)
            case "power":
                return elementary.power(operands[0], data)
            case "cast":
                return builder.cast(operands[0], dtype)
            case "zero":
                return builder.zero(dtype)
            case "literal":
                return builder.const(
                    data == "True" if dtype == BOOL else (float if dtype in FLOATS else int)(data),
                    dtype,
                )
        along = self._along_row(data.terms if kind == "load" else [data])
        if along and kind == "covers":
            count = sum(len(lanes) for lanes, _ in self._runs(along, start))
            if count in (0, min(self.width, self.length - start)):
                return builder.const(count, BOOL)
        return builder.intern(LOAD, (), dtype, (kind, data), _ALONG_ROW * bool(along))

    def _along_row(self, terms: Iterable[Positions]) -> Positions | None:
        return next((at for at in terms if at.axis == self.axis), None)

    def _runs(self, at: Positions, start: int) -> list[tuple[range, Run]]:
        """Return the runs that meet the vector at `start`, each with its lanes, longest first."""
        runs = [
            (range(max(x.start - start, 0), min(x.stop - start, self.width)), x) for x in at.runs
        ]
        return sorted([pair for pair in runs if pair[0]], key=lambda pair: -len(pair[0]))

    def _compute(self, x: Expr, values: dict[Any, Any], start: int, column: LlvmValue) -> str:
        """Emit `x` for the vector at `column`, which is in the span that begins at `start`."""
        code, width = self.code, self.width
        if x.is_constant:
            return constant(x.data, x.dtype, width)
        if x.op is LOAD:
            kind, data = x.data
            if kind == "load":
                return self._load(data, x.dtype, start, column)
            if not x.axes:
                value = self._position(data) if kind == "position" else self._covers(data)
                return code.splat(value, x.dtype, width)
            runs = self._runs(data, start)
            if kind == "covers":
                return mask_of([lane for lanes, _ in runs for lane in lanes], width)
            numbers = {i: run.base + run.step * (start + i) for lanes, run in runs for i in lanes}
            moved = code.mul(code.sub(column, start), runs[0][1].step if runs else 0)
            listed = ", ".join(f"i64 {numbers.get(i, 0)}" for i in range(width))
            return code.add_elements(code.splat(moved, I64, width), f"<{listed}>", I64, width)
        args = with_positive_zeros(code, x, [values[arg] for arg in x.args], width)
        return write_pointwise(code, x, args, width, self.target)

    def _load(self, element: Element, dtype: ElementType, start: int, column: LlvmValue) -> str:
        code, width, kind = self.code, self.width, storage_type(dtype)
        row, value = self._row_address(element, dtype, 0), "zeroinitializer"
        along = self._along_row(element.terms)
        for lanes, run in self._runs(along, start) if along else [(range(width), Run(0, 0, 0, 0))]:
            address = code.gep(
                code.gep(row, column, run.step * BYTES[dtype]), run.base, BYTES[dtype]
            )
            value = load_lanes(code, address, run.step, lanes, value, kind, width)
        if dtype == BOOL:
            return code.assign(f"icmp ne {vector_type(kind, width)} {value}, zeroinitializer")
        return value

    # Scalars that hold for the whole row.

    def _row_address(self, element: Element, dtype: ElementType, first: int) -> str:
        """Return the address of an element but for its term along the row.

        `first` is the position among the kernel's tensors of the one numbered 0.
        """
        code, tensor = self.code, first + element.tensor
        terms = tuple(at for at in element.terms if at.axis != self.axis)
        if (key := (tensor, element.offset, terms)) not in self.row:
            offset: LlvmValue = element.offset
            for at in terms:
                offset = code.add(offset, self._position(at))
            base = load_entry(code, len(TableEntry) + tensor, "ptr")
            self.row[key] = code.gep(base, offset, BYTES[dtype])
        return self.row[key]

    def _position(self, at: Positions) -> Any:
        """Emit the position along another axis. Where there is none, it is one that is valid."""
        code, index = self.code, self.indices[at.axis]
        if at not in self.row:
            *runs, last = at.runs
            result = str(last.base + last.step * last.start)
            if sum(run.stop - run.start for run in at.runs) == self.stencil.shape[at.axis]:
                result = str(code.add(code.mul(index, last.step), last.base))
            else:
                runs.append(last)
            for run in runs:
                position = str(code.add(code.mul(index, run.step), run.base))
                result = code.select(self._is_in(at.axis, run), position, result, I64, 1)
            self.row[at] = result
        return self.row[at]

    def _covers(self, at: Positions) -> str:
        tests = [self._is_in(at.axis, run) for run in at.runs]
        return functools.reduce(lambda a, b: self.code.add_elements(a, b, BOOL, 1), tests)

    def _is_in(self, axis: int, run: Run) -> str:
        code = self.code
        return code.compare("ult", code.sub(self.indices[axis], run.start), run.stop - run.start)
