"""Writing the matrix exponential and its derivatives, by scaling and squaring in each lane.

The matrix is halved until its 1-norm is small, a Taylor polynomial is evaluated by the method of
Paterson and Stockmeyer, and the result is squared as often as the matrix was halved.

Derivatives come from the same steps on hyper-dual numbers, `a + ε₁ e₁ + ε₂ e₂ + ...` where
`εᵢ² = 0`. Such a matrix has one *component* for each subset of the directions, numbered by its bit
set. With `k` directions a product takes `3^k` products of components, and one of block matrices
would take `8^k`. The directions do not affect the scaling.
"""

import itertools
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plait.backends.native.kernel_ir import F32, F64, I32, I64
from plait.backends.native.llvm.text import LlvmValue
from plait.backends.native.llvm.vectors import LaneArray, Vector
from plait.backends.native.scalarize.exponential import POWERS, ExponentialRoutine
from plait.backends.native.scalarize.opcodes import NE
from plait.backends.native.target import Target

_DEGREES = {F32: 16, F64: 20}
_MANTISSA_BITS = {F32: 23, F64: 52}
_BIASES = {F32: 127, F64: 1023}
_LARGEST_NORM = 2.0  # beyond it, the polynomial's terms could cancel to a much smaller sum
_LONGEST_UNROLLED_SUM = 4

# Given an element of a product and a function that loads that element from any matrix of the
# workspace, it returns what to store.
_Epilogue = Callable[[Vector, Callable[[LaneArray], Vector]], Vector]


def write_exponential(
    routine: ExponentialRoutine,
    target: Target,
    workspace: LaneArray,
    result: LaneArray,
    operands: LaneArray,
) -> None:
    writer = _ExponentialWriter(routine, target, workspace)
    scale, squarings = writer.scaling(operands)
    writer.write_powers(operands, scale)
    last = writer.square(writer.evaluate_polynomial(), squarings)
    derivative = last.advanced(2**routine.directions - 1, routine.result_size)
    with result.code.for_range(routine.result_size) as i:
        result[i] = derivative[i]


class _ExponentialWriter:
    """The steps of one exponential. Its workspace has the powers and two alternating matrices."""

    def __init__(self, routine: ExponentialRoutine, target: Target, workspace: LaneArray) -> None:
        self.routine, self.workspace = routine, workspace
        self.code, self.dtype, self.zero = workspace.code, workspace.dtype, workspace.constant(0)
        self.size = routine.result_size << routine.directions  # of a matrix with all its components
        self.tile = _tile(routine.n, routine.parts, target.registers)

    def _power(self, exponent: LlvmValue) -> LaneArray:
        return self.workspace.advanced(self.code.sub(exponent, 1), self.size)

    def _alternate(self, step: LlvmValue) -> LaneArray:
        parity = step % 2 if isinstance(step, int) else self.code.assign(f"and i64 {step}, 1")
        return self.workspace.advanced(self.code.add(parity, POWERS), self.size)

    def scaling(self, a: LaneArray) -> tuple[Vector, Vector]:
        """Return the power of two to scale by, and how many squarings undo that.

        A norm that is not finite gives the scale NaN, which makes the whole result NaN.
        """
        code, zero, n, parts = self.code, self.zero, self.routine.n, self.routine.parts
        with code.loop(n, carried=[(zero.kind, zero.text)]) as loop:
            column, largest = a.advanced(loop.index), zero.holding(loop.values[0])
            total = sum((abs(column[i * n]) for i in range(1, parts * n)), abs(column[0]))
            loop.values = [((total > largest) | total.apply(NE, total)).where(total, largest).text]
        # Each derivative lowers the polynomial's degree. The first omitted term is below rounding.
        bits, omitted = (
            _MANTISSA_BITS[self.dtype],
            _DEGREES[self.dtype] + 1 - self.routine.directions,
        )
        limit = min(_LARGEST_NORM, (math.factorial(omitted) / 2 ** (bits + 1)) ** (1 / omitted))
        ratio = zero.holding(loop.values[0]) * (1 / limit)
        word = (ratio < 0.5).where(0.5, ratio).bitcast(I32 if self.dtype == F32 else I64)
        exponent, is_finite = word.binary("lshr", bits), ratio < math.inf
        scale = 0.5 / exponent.binary("shl", bits).bitcast(self.dtype)
        squarings = exponent.binary("sub", _BIASES[self.dtype] - 1)
        return is_finite.where(scale, math.nan), is_finite.where(squarings, 0)

    def write_powers(self, operands: LaneArray, scale: Vector) -> None:
        code, first, size = self.code, self._power(1), self.routine.result_size
        if self.routine.directions > 1:
            with code.for_range(self.size) as i:
                first[i] = self.zero
        with code.for_range(size) as i:
            for number in range(1 + self.routine.directions):
                component = 1 << number >> 1
                first.advanced(i)[component * size] = operands.advanced(i)[number * size] * scale
        with code.for_range(POWERS, 1) as k:
            self._multiply(self._power(code.add(k, 1)), self._power(k), first, lambda x, _: x)

    def evaluate_polynomial(self) -> int:
        """Apply Horner's rule in the highest power. Return the step whose matrix has the result."""
        code, degree = self.code, _DEGREES[self.dtype]
        powers = [self._power(k) for k in range(1, POWERS + 1)]
        formats = ("f", "i") if self.dtype == F32 else ("d", "q")
        numbers = [struct.pack(formats[0], 1 / math.factorial(k)) for k in range(degree, -1, -1)]
        table = code.module.table([struct.unpack(formats[1], x)[0] for x in numbers])

        def coefficient(step: LlvmValue, k: int) -> Vector:
            at = code.gep(code.gep(table, step, 8 * POWERS), POWERS - k, 8)
            return self.zero.holding(
                code.splat(code.load(at, self.dtype), self.dtype, self.zero.width)
            )

        def lower_terms(step: LlvmValue) -> _Epilogue:
            terms = [(coefficient(step, k), powers[k - 1]) for k in range(POWERS - 1, 0, -1)]
            return lambda x, element: sum((c * element(power) for c, power in terms), x)

        def add_identity(step: LlvmValue) -> None:
            matrix, c = self._alternate(step), coefficient(step, 0)
            for i in range(0, self.routine.n**2, self.routine.n + 1):
                matrix[i] += c

        highest, add_terms = coefficient(0, POWERS), lower_terms(0)
        with code.for_range(self.size) as i:
            self._alternate(0)[i] = add_terms(highest * powers[-1][i], lambda power: power[i])
        add_identity(0)
        with code.for_range(degree // POWERS, 1) as step:
            previous = self._alternate(code.sub(step, 1))
            self._multiply(self._alternate(step), previous, powers[-1], lower_terms(step))
            add_identity(step)
        return degree // POWERS - 1

    def square(self, start: int, squarings: Vector) -> LaneArray:
        """Square the matrix of step `start` as often as each lane needs, and return the result."""
        code, most, integers = self.code, squarings.text, squarings.dtype
        if squarings.width > 1:
            name = f"@llvm.vector.reduce.smax.v{squarings.width}{integers}"
            code.module.declare(f"{integers} {name}({squarings.kind})")
            most = code.assign(f"call {integers} {name}({squarings.kind} {most})")
        most = most if integers == I64 else code.assign(f"sext i32 {most} to i64")
        with code.for_range(most) as done:
            number = done if integers == I64 else code.assign(f"trunc i64 {done} to i32")
            is_active = squarings > squarings.holding(code.splat(number, integers, squarings.width))
            old, new = (self._alternate(code.add(done, start + i)) for i in range(2))
            self._multiply(new, old, old, lambda x, element: is_active.where(x, element(old)))
        return self._alternate(code.add(most, start))

    def _multiply(self, out: LaneArray, a: LaneArray, b: LaneArray, finish: _Epilogue) -> None:
        """Store `finish` of each element of `a @ b` in `out`, which must be neither of them."""
        code, routine, n, (height, width) = self.code, self.routine, self.routine.n, self.tile
        cells = list(itertools.product(range(routine.parts), range(height), range(width)))
        with (
            code.for_range(2**routine.directions) as component,
            code.for_range(n, step=height) as top,
            code.for_range(n, step=width) as left,
        ):
            # The last tile overlaps the one before it, so no remainder loop is needed.
            row, column = code.mul(code.smin(top, n - height), n), code.smin(left, n - width)
            sums = dict.fromkeys(cells, self.zero)
            with self._subsets(component, sums) as (own, rest):
                rows = a.advanced(own, routine.result_size).advanced(row)
                columns = b.advanced(rest, routine.result_size).advanced(column)
                if n <= _LONGEST_UNROLLED_SUM:
                    for k in range(n):
                        self._add_outer_product(sums, rows.advanced(k), columns.advanced(k, n))
                else:
                    with self._summing(n, sums) as step:
                        self._add_outer_product(
                            sums, rows.advanced(step), columns.advanced(step, n)
                        )
            corner = code.add(code.mul(component, routine.result_size), code.add(row, column))
            tiles: dict[str, LaneArray] = {}

            def tile_of(x: LaneArray) -> LaneArray:
                return tiles.get(x.pointer) or tiles.setdefault(x.pointer, x.advanced(corner))

            for (part, i, j), total in sums.items():
                at = (part * n + i) * n + j
                tile_of(out)[at] = finish(total, lambda x, at=at: tile_of(x)[at])  # type: ignore[misc]

    def _add_outer_product(
        self, sums: dict[tuple[int, int, int], Vector], column: LaneArray, row: LaneArray
    ) -> None:
        n, parts, (height, width) = self.routine.n, range(self.routine.parts), self.tile
        right = {(q, j): row[q * n * n + j] for q in parts for j in range(width)}
        for p, i in itertools.product(parts, range(height)):
            x = column[(p * n + i) * n]
            for (q, j), y in right.items():
                total = sums[p ^ q, i, j]
                sums[p ^ q, i, j] = total - x * y if p & q else total + x * y

    @contextmanager
    def _summing(self, count: LlvmValue, sums: dict[tuple[int, int, int], Vector]) -> Iterator[str]:
        """Make the `with` block a loop that carries `sums`, and yield its index."""
        with self.code.loop(count, carried=[(x.kind, x.text) for x in sums.values()]) as loop:
            sums.update(zip(sums, map(self.zero.holding, loop.values)))
            yield loop.index
            loop.values = [x.text for x in sums.values()]

    @contextmanager
    def _subsets(
        self, component: LlvmValue, sums: dict[tuple[int, int, int], Vector]
    ) -> Iterator[tuple[LlvmValue, LlvmValue]]:
        """Loop over the ways to split the bit set `component` in two, and yield both."""
        code, count = self.code, 2**self.routine.directions
        if count == 1:
            yield 0, 0
            return
        subsets = [[own for own in range(count) if own & whole == own] for whole in range(count)]
        starts = code.module.table([0, *itertools.accumulate(map(len, subsets))])
        listed = code.module.table([own for each in subsets for own in each])
        first, stop = (
            code.load(code.gep(starts, code.add(component, i), 8), I64) for i in range(2)
        )
        with self._summing(code.sub(stop, first), sums) as i:
            own = code.load(code.gep(listed, code.add(first, i), 8), I64)
            yield own, code.sub(component, own)


def _tile(n: int, parts: int, registers: int) -> tuple[int, int]:
    """Return the rows and columns of a product's tile that fit the registers and do least work."""

    def work(tile: tuple[int, int]) -> int:
        height, width = tile
        return -(-n // height) * -(-n // width) * (2 * parts * height * width + height + width)

    tiles = itertools.product(range(1, n + 1), repeat=2)
    return min(((h, w) for h, w in tiles if parts * (h + 1) * w + 2 <= registers), key=work)
