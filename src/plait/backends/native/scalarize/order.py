"""Scalarization rules for sorting and selection, with one vector in each lane.

All of them read ranks from a stable sort, which `llvm/order.py` writes as a sorting network.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.backends.native.kernel_ir import (
    BOOL,
    F32,
    FLOATS,
    I32,
    I64,
    Axes,
    ElementType,
    Instruction,
)
from plait.backends.native.scalarize.accesses import load
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import BITCAST, EQ, LSHR, NE
from plait.backends.native.scalarize.registry import SizeLimit, scalarizes
from plait.backends.native.scalarize.rules import is_float
from plait.backends.native.scalarize.stacks import StackRoutine, run_routine, stacked, unstacked
from plait.backends.native.scalarize.sums import loop_sum
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor, map_elements
from plait.ir import Node
from plait.ops.order import LONGEST_STABLE, KthValue, Median, Put, Sort, Take, Ties, TopK

_LONGEST_SELECTED = 8  # up to this length, selects move elements faster than loads and stores do


@dataclass(frozen=True)
class SortRoutine(StackRoutine):
    """Sort `length` elements stably, as far as the first `kept`. NaN is the largest element.

    With `nan_first` it is the smallest. An item of the result holds the values, and then the bits
    of their indices, which are integers of the same size.
    """

    length: int
    kept: int
    descending: bool
    nan_first: bool

    @property
    def operand_sizes(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def result_size(self) -> int:
        return 2 * self.kept

    @property
    def workspace(self) -> int:
        return 2 * self.length

    @property
    def item_instructions(self) -> int:
        return math.ceil(self.length * (20 + 5 * comparators(self.length, self.kept)))


@dataclass(frozen=True)
class MoveRoutine(StackRoutine):
    """Take `count` of `length` elements, at the int32 indices in the second operand.

    With `is_scatter`, place `count` elements among `length` zeros instead.
    """

    length: int
    count: int
    is_scatter: bool

    @property
    def operand_sizes(self) -> tuple[int, ...]:
        return self.count if self.is_scatter else self.length, self.count

    @property
    def result_size(self) -> int:
        return self.length if self.is_scatter else self.count

    @property
    def item_instructions(self) -> int:
        return 24 * self.count + self.result_size


def comparators(length: int, kept: int) -> float:
    """Return about how many comparators the network has for each element."""
    depth = math.log2(min(length, 2 * kept))
    return depth * (depth + 1) / 4 + 0.5


def _cast(x: ScalarizedTensor, dtype: ElementType) -> ScalarizedTensor:
    array = map_elements(lambda y: y.builder.cast(y, dtype), x.array)
    return ScalarizedTensor(array, x.axes, dtype)


def _last(x: ScalarizedTensor, dim: int) -> ScalarizedTensor:
    """Return `x` with the dimension `dim` moved to the end."""
    axes = (*x.axes[:dim], *x.axes[dim + 1 :], x.axes[dim])
    return ScalarizedTensor(np.moveaxis(x.array, dim, -1), axes, x.dtype)


class _Sorted:
    """The vectors of `x` along `dim` in order, as far as the first `kept` elements of each."""

    def __init__(
        self,
        space: IndexSpace,
        instruction: Instruction,
        x: ScalarizedTensor,
        kept: int,
        descending: bool = False,
        nan_first: bool = False,
    ) -> None:
        (dim, *_), axes = instruction.attributes, instruction.results[0].axes
        self.space, self.x, self.result_axes = space, _last(x, dim), axes
        self.axes = (*axes[:dim], *axes[dim + 1 :], axes[dim])
        numbers = _cast(self.x, I32) if x.dtype == BOOL else self.x
        items, length = space.size(self.axes[:-1]), space.extent(x.axes[dim])
        routine = SortRoutine(items, length, kept, descending, nan_first)
        self.buffer = run_routine(routine, stacked(space, [numbers], 1))

    def read(self, rank: int, further: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the indices from `rank` on, or from `further` places after it."""
        builder, buffer = self.space.builder, self.buffer
        values, indices = (
            unstacked(self.space, buffer, self.axes, 1, rank + start).array
            for start in (0, buffer.data.kept)
        )
        if further is not None:
            values, indices = (
                map_elements(lambda x, n: load(buffer, x.data, n), array, further)
                for array in (values, indices)
            )
        if buffer.dtype in FLOATS:
            integers = I32 if buffer.dtype == F32 else I64
            indices = map_elements(lambda x: builder.intern(BITCAST, (x,), integers), indices)
        return (
            self._aligned(map_elements(builder.cast, values, self.x.dtype)),
            self._aligned(map_elements(builder.cast, indices, I64)),
        )

    def _aligned(self, array: np.ndarray) -> np.ndarray:
        return self.space.aligned(ScalarizedTensor(array, self.axes, I64), self.result_axes)


def _length(node: Node) -> int:
    return node.inputs[0].shape[node.op.dim]


def _selection_rule(op: type, *fields: str) -> Any:
    return scalarizes(
        op,
        attributes=lambda op: tuple(getattr(op, name) for name in ("dim", *fields)),
        applies=lambda node: getattr(node.op, "ties", None) is not Ties.ATEN,
        limit=SizeLimit(_length, LONGEST_STABLE, "the axis is too long for a sorting network"),
    )


@_selection_rule(Sort, "descending")
def scalarize_sort(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> Any:
    dim, descending = instruction.attributes
    return _Sorted(space, instruction, x, space.extent(x.axes[dim]), descending).read(0)


@_selection_rule(TopK, "count", "largest")
def scalarize_topk(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> Any:
    _, count, largest = instruction.attributes
    return _Sorted(space, instruction, x, count, largest).read(0)


@_selection_rule(KthValue, "rank")
def scalarize_kthvalue(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> Any:
    _, rank = instruction.attributes
    return _Sorted(space, instruction, x, rank).read(rank - 1)


@_selection_rule(Median, "skips_nan")
def scalarize_median(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> Any:
    dim, skips_nan = instruction.attributes
    middle = (space.extent(x.axes[dim]) - 1) // 2
    ordered = _Sorted(space, instruction, x, middle + 1, nan_first=not skips_nan)
    if x.dtype not in FLOATS:
        return ordered.read(middle)
    if skips_nan:
        return ordered.read(0, _middle_of_numbers(space, ordered.x))
    first = ordered.read(0)
    has_nan = map_elements(lambda value: value.apply(NE, value), first[0])
    return tuple(map_elements(Expr.where, has_nan, *xs) for xs in zip(first, ordered.read(middle)))


def _middle_of_numbers(space: IndexSpace, x: ScalarizedTensor) -> np.ndarray:
    """Return the rank of the median among the elements along the last axis that are not NaN."""
    builder, loops = space.builder, space.loops_among(x.axes[-1:])
    counted = map_elements(lambda y: builder.cast(y.apply(EQ, y), I64), space.full(x))
    counts = map_elements(loop_sum, counted.sum(-1, keepdims=True), loops)
    return map_elements(lambda count: (count > 0).where(count - 1, 0).apply(LSHR, 1), counts)


@scalarizes(Take, Put, attributes=lambda op: (op.dim,), applies=is_float)
def scalarize_move(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor, indices: ScalarizedTensor
) -> np.ndarray:
    (dim,), axes, is_scatter = (
        instruction.attributes,
        instruction.results[0].axes,
        instruction.kind is Put,
    )
    length, count = (
        space.extent(each[dim]) for each in (axes if is_scatter else x.axes, indices.axes)
    )
    indices = _cast(indices, I32)
    if length <= _LONGEST_SELECTED or (is_scatter and count <= 2):
        return _by_selects(space, x, indices, axes, dim, is_scatter)
    # A backward pass gets the indices as an input, so the kernel cannot trust them with its memory.
    safe = map_elements(lambda i: i & 2**31 - 1, indices.array)
    safe = map_elements(lambda i: (i < length).where(i, length - 1), safe)
    operands = [_last(each, dim) for each in (x, indices._replace(array=safe))]
    stack = operands[0].axes[:-1]
    routine = MoveRoutine(space.size(stack), length, count, is_scatter)
    result = run_routine(routine, *[stacked(space, [each], 1) for each in operands])
    return space.aligned(unstacked(space, result, (*stack, axes[dim]), 1), axes)


def _by_selects(
    space: IndexSpace,
    x: ScalarizedTensor,
    indices: ScalarizedTensor,
    axes: Axes,
    dim: int,
    is_scatter: bool,
) -> np.ndarray:
    """Move each element of `x` in turn to the position of the result that wants it."""
    builder = space.builder
    elements = np.split(space.unrolled(x, [dim]).array, space.extent(x.axes[dim]), dim)
    if is_scatter:
        wanted = map_elements(builder.cast, space.positions(axes[dim], axes), I32)
        labels: Any = np.split(space.unrolled(indices, [dim]).array, len(elements), dim)
    else:
        wanted, labels = indices.array, range(len(elements))
    result: Any = builder.zero(x.dtype)
    for element, label in zip(elements, labels):
        hits = map_elements(lambda a, b: a.apply(EQ, b), wanted, label)
        result = map_elements(Expr.where, hits, element, result)
    return result
