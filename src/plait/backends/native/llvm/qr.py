"""Writing the QR factorisation of `scalarize/qr.py` as loops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from plait.backends.native.llvm.text import FunctionBody, LlvmValue
from plait.backends.native.llvm.vectors import LaneArray, Vector
from plait.backends.native.scalarize.qr import Loops, QrRoutine, factorise
from plait.backends.native.target import Target


@dataclass(frozen=True)
class _Index:
    """A loop's index, whose operators emit instructions."""

    code: FunctionBody
    value: LlvmValue

    def __add__(self, other: int) -> "_Index":
        return _Index(self.code, self.code.add(self.value, other))

    def __rsub__(self, other: int) -> "_Index":
        return _Index(self.code, self.code.sub(other, self.value))


def _value(index: _Index | int) -> LlvmValue:
    return index if isinstance(index, int) else index.value


class _EmittedLoops(Loops):
    """Loops whose Python bodies run once, and emit the code for every iteration."""

    def __init__(self, zero: Vector, accumulators: int) -> None:
        self.code, self.zero, self.accumulators = zero.code, zero, accumulators

    def range(self, start: Any, stop: Any) -> Iterator[_Index]:
        with self.code.for_range(_value(stop), _value(start)) as i:
            yield _Index(self.code, i)

    def sum(self, term: Callable[[Any], Any], start: Any, stop: Any) -> Vector:
        code, zero, step = self.code, self.zero, self.accumulators
        with code.loop(_value(stop), _value(start), step, [(zero.kind, zero.text)] * step) as loop:
            first = _Index(code, loop.index)
            totals = [zero.holding(x) + term(first + i) for i, x in enumerate(loop.values)]
            loop.values = [total.text for total in totals]
        return sum(totals[1:], totals[0])


class _Indexed:
    """An array in memory that takes an `_Index` for each of its `strides`."""

    def __init__(self, array: LaneArray, *strides: int) -> None:
        self.array, self.strides = array, strides

    def _at(self, at: Any) -> LaneArray:
        array = self.array
        # The row comes last, so that an inner loop's addresses share the column's.
        for index, stride in [*zip(at if isinstance(at, tuple) else (at,), self.strides)][::-1]:
            array = array.advanced(_value(index), stride)
        return array

    def __getitem__(self, at: Any) -> Vector:
        return self._at(at)[0]

    def __setitem__(self, at: Any, value: Vector) -> None:
        self._at(at)[0] = value


def write_qr(
    routine: QrRoutine, target: Target, weights: LaneArray, result: LaneArray, a: LaneArray
) -> None:
    code, pitch, zero = result.code, routine.pitch, result.constant(0)
    loops, given = _EmittedLoops(zero, routine.accumulators), _Indexed(a, routine.n, 1)
    r, q = (_Indexed(result.advanced(column, pitch), 1, pitch) for column in (0, routine.n))
    with code.for_range(routine.result_size) as at:
        result[at] = zero
    for i in loops.range(0, routine.m):
        for j in loops.range(0, routine.n):
            r[i, j] = given[i, j]
    for i in loops.range(0, routine.inner):
        q[i, i] = zero.like(1)
    factorise(loops, routine, r, q, _Indexed(weights, 1), result.dtype)
