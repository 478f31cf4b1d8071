"""Writing each `Routine` as loops, for matrices too large to unroll. Each lane has one matrix."""

from plait.backends.native.llvm.arithmetic import compare
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.iteration import write_iteration
from plait.backends.native.llvm.stacks import write_stack_routine
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, constant, vector_type
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.iteration import IterationData
from plait.backends.native.scalarize.opcodes import EQ, LT, Opcode, Routine
from plait.backends.native.scalarize.stacks import StackRoutine


class _LaneMatrix:
    """A row-major matrix of vectors in scratch. Indexing it emits a load or a store."""

    def __init__(
        self, code: FunctionBody, buffers: BufferAssignment, buffer: Expr, columns: int
    ) -> None:
        self.code, self.dtype, self.width, self.columns = code, buffer.dtype, buffers.width, columns
        self.pointer, self.size = buffers.address(code, buffer), buffers.element_bytes(buffer)

    def _at(self, at: tuple[LlvmValue, LlvmValue]) -> str:
        row = self.code.gep(self.pointer, at[0], self.columns * self.size)
        return self.code.gep(row, at[1], self.size)

    def __getitem__(self, at: tuple[LlvmValue, LlvmValue]) -> str:
        return self.code.load(self._at(at), self.dtype, self.width, aligned=True)

    def __setitem__(self, at: tuple[LlvmValue, LlvmValue], value: str) -> None:
        self.code.store(value, self._at(at), self.dtype, self.width, aligned=True)


class _RoutineWriter:
    """Writes one routine, which works in place on `x`, a copy of its last operand."""

    def __init__(self, code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
        self.code, self.dtype, self.width, self.data = code, x.dtype, buffers.width, x.data
        self.kind, self.n = vector_type(x.dtype, buffers.width), x.data.rows
        self.columns = x.data.columns or self.n
        self.first_operand = _LaneMatrix(code, buffers, x.args[0], self.n)
        source, self.x = (_LaneMatrix(code, buffers, m, self.columns) for m in (x.args[-1], x))
        with code.for_range(self.n * self.columns) as i:
            self.x[0, i] = source[0, i]

    def lu(self) -> None:
        """Factorise with partial pivoting. Row `n` gets the pivot rows, and then comes the sign."""
        code, a, n = self.code, self.x, self.n
        a[n + 1, 0] = self._constant(1)
        with code.for_range(n) as k:
            carried = [(self.kind, self._abs(a[k, k])), (self.kind, self._as_float(k))]
            with code.loop(n, k, carried=carried) as search:
                largest, row = search.values
                size = self._abs(a[search.index, k])
                is_larger = self._compare(LT, largest, size)
                search.values = [
                    self._select(is_larger, size, largest),
                    self._select(is_larger, self._as_float(search.index), row),
                ]
            row = a[n, k] = search.values[1]
            sign = a[n + 1, 0]
            stays = self._compare(EQ, row, self._as_float(k))
            a[n + 1, 0] = self._select(stays, sign, code.assign(f"fneg {self.kind} {sign}"))
            self._exchange(k, row)
            # The column below a zero pivot is zero too. Dividing would make the determinant NaN.
            pivot = a[k, k]
            pivot = self._select(
                self._compare(EQ, pivot, self._constant(0)), self._constant(1), pivot
            )
            with code.for_range(n, code.add(k, 1)) as i:
                factor = a[i, k] = self._divided(a[i, k], pivot)
                self._eliminate(i, k, factor, code.add(k, 1))

    def permute(self) -> None:
        with self.code.for_range(self.n) as k:
            self._exchange(k, self.first_operand[self.n, k])

    def cholesky(self) -> None:
        code, a, n = self.code, self.x, self.n
        with code.for_range(n) as k:
            root = a[k, k] = code.intrinsic("sqrt", self.dtype, self.width, a[k, k])
            with code.for_range(n, code.add(k, 1)) as i:
                factor = a[i, k] = self._divided(a[i, k], root)
                with code.for_range(code.add(i, 1), code.add(k, 1)) as j:
                    a[i, j] = self._minus_product(a[i, j], factor, a[j, k])

    def _exchange(self, k: LlvmValue, row: str) -> None:
        """Swap row `k` with the row whose number, as a float, each lane has in `row`."""
        code, x = self.code, self.x
        with code.for_range(self.n, code.add(k, 1)) as i:
            is_chosen = self._compare(EQ, row, self._as_float(i))
            with code.if_then(code.any(is_chosen, self.width)), code.for_range(self.columns) as j:
                upper, lower = x[k, j], x[i, j]
                x[k, j] = self._select(is_chosen, lower, upper)
                x[i, j] = self._select(is_chosen, upper, lower)

    def _eliminate(self, i: LlvmValue, k: LlvmValue, factor: str, start: LlvmValue) -> None:
        """Subtract `factor` times row `k` from row `i`, from column `start` on."""
        with self.code.for_range(self.columns, start) as j:
            self.x[i, j] = self._minus_product(self.x[i, j], factor, self.x[k, j])

    def _minus_product(self, total: str, a: str, b: str) -> str:
        negated = self.code.assign(f"fneg {self.kind} {a}")
        return self.code.intrinsic("fmuladd", self.dtype, self.width, negated, b, total)

    def _divided(self, a: str, b: str) -> str:
        return self.code.assign(f"fdiv {self.kind} {a}, {b}")

    def _abs(self, x: str) -> str:
        return self.code.intrinsic("fabs", self.dtype, self.width, x)

    def _constant(self, value: float) -> str:
        return constant(value, self.dtype, self.width)

    def _as_float(self, index: LlvmValue) -> str:
        number = self.code.assign(f"sitofp i64 {index} to {self.dtype}")
        return self.code.splat(number, self.dtype, self.width)

    def _compare(self, op: Opcode, a: str, b: str) -> str:
        return compare(self.code, op, a, b, self.dtype, self.width)

    def _select(self, test: str, a: str, b: str) -> str:
        return self.code.select(test, a, b, self.dtype, self.width)


_WRITERS = {
    Routine.LU: _RoutineWriter.lu,
    Routine.PERMUTE: _RoutineWriter.permute,
    Routine.CHOLESKY: _RoutineWriter.cholesky,
}


def write_routine(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that computes `x`, a `ROUTINE`."""
    if isinstance(x.data, IterationData):
        write_iteration(code, buffers, x)
    elif isinstance(x.data, StackRoutine):
        write_stack_routine(code, buffers, x)
    else:
        _WRITERS[x.data.routine](_RoutineWriter(code, buffers, x))
