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

    def __init__(self, zero: Vector) -> None:
        self.code, self.zero = zero.code, zero

    def range(self, start: Any, stop: Any) -> Iterator[_Index]:
        with self.code.for_range(_value(stop), _value(start)) as i:
            yield _Index(self.code, i)

    def sum(self, term: Callable[[Any], Any], start: Any, stop: Any) -> Vector:
        code, zero = self.code, self.zero
        with code.loop(_value(stop), _value(start), carried=[(zero.kind, zero.text)]) as loop:
            loop.values = [(zero.holding(loop.values[0]) + term(_Index(code, loop.index))).text]
        return zero.holding(loop.values[0])


class _Indexed:
    """An array in memory that takes an `_Index` for each of its `strides`."""

    def __init__(self, array: LaneArray, *strides: int) -> None:
        self.array, self.strides = array, strides

    def _at(self, at: Any) -> LaneArray:
        array = self.array
        for index, stride in zip(at if isinstance(at, tuple) else (at,), self.strides):
            array = array.advanced(_value(index), stride)
        return array

    def __getitem__(self, at: Any) -> Vector:
        return self._at(at)[0]

    def __setitem__(self, at: Any, value: Vector) -> None:
        self._at(at)[0] = value


def write_qr(
    routine: QrRoutine, target: Target, weights: LaneArray, result: LaneArray, a: LaneArray
) -> None:
    code, m, n, inner = result.code, routine.m, routine.n, routine.inner
    q, zero = result.advanced(m * n), result.constant(0)
    with code.for_range(m * n) as i:
        result[i] = a[i]
    with code.for_range(m * inner) as i:
        q[i] = zero
    with code.for_range(inner) as i:
        q.advanced(i, inner + 1)[0] = zero.like(1)
    arrays = _Indexed(result, n, 1), _Indexed(q, inner, 1), _Indexed(weights, 1)
    factorise(_EmittedLoops(zero), routine, *arrays, result.dtype)
