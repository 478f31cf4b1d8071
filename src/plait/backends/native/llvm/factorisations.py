"""Looped LU, Cholesky and substitution, for matrices too large to unroll. One to a lane."""

from plait.backends.native.llvm.arithmetic import compare
from plait.backends.native.llvm.buffer_assignment import Frame
from plait.backends.native.llvm.text import Code, Operand, constant, vector
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import EQ, LT, Opcode, Routine


class _Matrix:
    """Vectors in scratch, row after row."""

    def __init__(self, code: Code, frame: Frame, buffer: Expr, columns: int) -> None:
        self.code, self.dtype, self.width, self.columns = code, buffer.dtype, frame.width, columns
        self.pointer, self.size = frame.address(code, buffer), frame.element_bytes(buffer)

    def _at(self, at: tuple[Operand, Operand]) -> str:
        row = self.code.at(self.pointer, at[0], self.columns * self.size)
        return self.code.at(row, at[1], self.size)

    def __getitem__(self, at: tuple[Operand, Operand]) -> str:
        return self.code.load(self._at(at), self.dtype, self.width, aligned=True)

    def __setitem__(self, at: tuple[Operand, Operand], value: str) -> None:
        self.code.store(value, self._at(at), self.dtype, self.width, aligned=True)


class _Routines:
    def __init__(self, code: Code, frame: Frame, x: Expr) -> None:
        self.code, self.dtype, self.width, self.data = code, x.dtype, frame.width, x.data
        self.kind, self.n = vector(x.dtype, frame.width), x.data.rows
        self.columns = x.data.columns or self.n
        self.given = _Matrix(code, frame, x.args[0], self.n)
        # Each routine works in place, on a copy of its last operand.
        source, self.x = (_Matrix(code, frame, m, self.columns) for m in (x.args[-1], x))
        with code.each(self.n * self.columns) as i:
            self.x[0, i] = source[0, i]

    def lu(self) -> None:
        code, a, n = self.code, self.x, self.n
        a[n + 1, 0] = self._constant(1)
        with code.each(n) as k:
            carried = [(self.kind, self._size(a[k, k])), (self.kind, self._number(k))]
            with code.loop(n, k, carried=carried) as search:
                largest, row = search.values
                size = self._size(a[search.index, k])
                is_larger = self._test(LT, largest, size)
                search.values = [
                    self._select(is_larger, size, largest),
                    self._select(is_larger, self._number(search.index), row),
                ]
            row = a[n, k] = search.values[1]
            sign = a[n + 1, 0]
            stays = self._test(EQ, row, self._number(k))
            a[n + 1, 0] = self._select(stays, sign, code.let(f"fneg {self.kind} {sign}"))
            self._exchange(k, row)
            # Below a zero pivot all is zero. Dividing by it would make a determinant of 0 a NaN.
            pivot = a[k, k]
            pivot = self._select(self._test(EQ, pivot, self._constant(0)), self._constant(1), pivot)
            with code.each(n, code.add(k, 1)) as i:
                factor = a[i, k] = self._divided(a[i, k], pivot)
                self._eliminate(i, k, factor, code.add(k, 1))

    def permute(self) -> None:
        with self.code.each(self.n) as k:
            self._exchange(k, self.given[self.n, k])

    def substitute(self) -> None:
        code, a, x, n = self.code, self.given, self.x, self.n

        def ordered(step: Operand) -> Operand:
            return code.sub(n - 1, step) if self.data.upper else step

        with code.each(n) as step:
            i = ordered(step)
            for left in range(0, self.columns, 8):
                columns = range(left, min(left + 8, self.columns))
                with code.when(code.compare("sgt", step, 0)):
                    with code.loop(step, carried=[(self.kind, x[i, j]) for j in columns]) as loop:
                        k = ordered(loop.index)
                        factor = a[i, k]
                        loop.values = [
                            self._less(total, factor, x[k, j])
                            for total, j in zip(loop.values, columns)
                        ]
                    for total, j in zip(loop.values, columns):
                        x[i, j] = total
            if not self.data.unit_diagonal:
                with code.each(self.columns) as column:
                    x[i, column] = self._divided(x[i, column], a[i, i])

    def cholesky(self) -> None:
        code, a, n = self.code, self.x, self.n
        with code.each(n) as k:
            root = a[k, k] = code.intrinsic("sqrt", self.dtype, self.width, a[k, k])
            with code.each(n, code.add(k, 1)) as i:
                factor = a[i, k] = self._divided(a[i, k], root)
                with code.each(code.add(i, 1), code.add(k, 1)) as j:
                    a[i, j] = self._less(a[i, j], factor, a[j, k])

    def _exchange(self, k: Operand, row: str) -> None:
        """Swap row `k` with each lane's own `row`."""
        code, x = self.code, self.x
        with code.each(self.n, code.add(k, 1)) as i:
            is_chosen = self._test(EQ, row, self._number(i))
            with code.when(code.any(is_chosen, self.width)), code.each(self.columns) as j:
                upper, lower = x[k, j], x[i, j]
                x[k, j] = self._select(is_chosen, lower, upper)
                x[i, j] = self._select(is_chosen, upper, lower)

    def _eliminate(self, i: Operand, k: Operand, factor: str, start: Operand) -> None:
        with self.code.each(self.columns, start) as j:
            self.x[i, j] = self._less(self.x[i, j], factor, self.x[k, j])

    def _less(self, total: str, a: str, b: str) -> str:
        negated = self.code.let(f"fneg {self.kind} {a}")
        return self.code.intrinsic("fmuladd", self.dtype, self.width, negated, b, total)

    def _divided(self, a: str, b: str) -> str:
        return self.code.let(f"fdiv {self.kind} {a}, {b}")

    def _size(self, x: str) -> str:
        return self.code.intrinsic("fabs", self.dtype, self.width, x)

    def _constant(self, value: float) -> str:
        return constant(value, self.dtype, self.width)

    def _number(self, index: Operand) -> str:
        number = self.code.let(f"sitofp i64 {index} to {self.dtype}")
        return self.code.splat(number, self.dtype, self.width)

    def _test(self, op: Opcode, a: str, b: str) -> str:
        return compare(self.code, op, a, b, self.dtype, self.width)

    def _select(self, test: str, a: str, b: str) -> str:
        return self.code.select(test, a, b, self.dtype, self.width)


_WRITERS = {
    Routine.LU: _Routines.lu,
    Routine.PERMUTE: _Routines.permute,
    Routine.SUBSTITUTE: _Routines.substitute,
    Routine.CHOLESKY: _Routines.cholesky,
}


def write_routine(code: Code, frame: Frame, x: Expr) -> None:
    _WRITERS[x.data.routine](_Routines(code, frame, x))
