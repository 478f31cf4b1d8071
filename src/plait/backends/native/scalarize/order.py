"""Scalarization rules for sorting and selection, with one vector in each lane.

Each element becomes an integer *key* that orders as the element does, and a *tag* that holds its
index. A sorting network orders the pairs, so no two are equal, and the sort is stable. A key of 32
bits shares one word with its tag. That word is also a positive double, so a comparator is one
minimum and one maximum.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.backends.native.kernel_ir import (
    BYTES,
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    Axes,
    ElementType,
    Instruction,
)
from plait.backends.native.scalarize.accesses import load
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import BITCAST, EQ, LSHR, NE, SHL, XOR
from plait.backends.native.scalarize.registry import SizeLimit, scalarizes
from plait.backends.native.scalarize.rules import is_float
from plait.backends.native.scalarize.stacks import StackRoutine, run_routine, stacked, unstacked
from plait.backends.native.scalarize.sums import loop_sum
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor, map_elements
from plait.ir import Node
from plait.ops.order import LONGEST_STABLE, KthValue, Median, Put, Sort, Take, Ties, TopK

_LONGEST_SELECTED = 8  # up to this length, selects move elements faster than loads and stores do
_TAG_BITS = 16
_EXPONENT = 0x4338 << 48  # of a word that holds a key and a tag. It does not change with the key.
_QUIET_NAN = {F32: 0x7FC << 20, F64: 0x7FF8 << 48}


@dataclass(frozen=True)
class SortRoutine(StackRoutine):
    """Sort `length` elements, of which only the `kept` first are read.

    With one of `words`, the elements are int64s that are also positive doubles. With two, an item
    holds all keys and then all tags.
    """

    length: int
    kept: int
    words: int

    @property
    def operand_sizes(self) -> tuple[int, ...]:
        return (self.result_size,)

    @property
    def result_size(self) -> int:
        return self.length * self.words

    @property
    def item_instructions(self) -> int:
        return math.ceil(self.length * comparators(self.length, self.kept) * 4 * self.words)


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


def _bitcast(x: Expr, dtype: ElementType) -> Expr:
    return x.builder.intern(BITCAST, (x,), dtype)


def _encoded(x: Expr, index: Expr, descending: bool, nan_first: bool) -> tuple[Expr, Expr]:
    """Return the key and the tag. The tag ends in a float's sign, which the key of 0 lacks."""
    builder, bits = x.builder, 8 * max(BYTES[x.dtype], 4)
    integers = I32 if bits == 32 else I64
    if x.dtype in FLOATS:
        word = _bitcast(x, integers)
        size, is_negative = word & 2 ** (bits - 1) - 1, word < 0
        nan = _QUIET_NAN[x.dtype] * (-1 if descending != nan_first else 1)
        signed = is_negative.where(size, -size) if descending else is_negative.where(-size, size)
        key, tag = x.apply(NE, x).where(nan, signed), is_negative.where(2 * index + 1, 2 * index)
    else:
        key, tag = builder.cast(x, integers), 2 * index
        key = ~key if descending else key
    return builder.cast(key, I64), tag


def _decoded(key: Expr, tag: Expr, dtype: ElementType, descending: bool) -> Expr:
    builder = key.builder
    if dtype not in FLOATS:
        return builder.cast(~key if descending else key, dtype)
    sign = builder.cast(tag, key.dtype).apply(SHL, 8 * BYTES[dtype] - 1)
    return _bitcast(abs(key).apply(XOR, sign), dtype)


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
        self.space, self.descending, dim = space, descending, instruction.attributes[0]
        self.x = x = _last(x, dim)
        self.result_axes = axes = instruction.results[0].axes
        self.axes = (*axes[:dim], *axes[dim + 1 :], axes[dim])
        pairs = map_elements(
            functools.partial(_encoded, descending=descending, nan_first=nan_first),
            x.array,
            space.positions(x.axes[-1], x.axes),
        )
        if BYTES[x.dtype] == 8:
            words = [map_elements(lambda pair, i=i: pair[i], pairs) for i in range(2)]
        else:
            words = [map_elements(lambda p: p[0].apply(SHL, _TAG_BITS) + p[1] + _EXPONENT, pairs)]
        length = space.extent(x.axes[-1])
        routine = SortRoutine(space.size(x.axes[:-1]), length, kept, len(words))
        tensors = [ScalarizedTensor(array, x.axes, I64) for array in words]
        self.buffer = run_routine(routine, stacked(space, tensors, 1))

    def read(self, rank: int, further: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the indices from `rank` on, or from `further` places after it."""
        space, dtype, routine = self.space, self.x.dtype, self.buffer.data
        words = [
            unstacked(space, self.buffer, self.axes, 1, rank + i * routine.length).array
            for i in range(routine.words)
        ]
        if further is not None:
            words = [
                map_elements(lambda x, n: load(self.buffer, x.data, n), w, further) for w in words
            ]
        keys, tags = words[0], words[-1]
        if routine.words == 1:
            keys = map_elements(lambda x: x.builder.cast(x.apply(LSHR, _TAG_BITS), I32), keys)
        values = map_elements(_decoded, keys, tags, dtype, self.descending)
        indices = map_elements(lambda tag: (tag & 2**_TAG_BITS - 1).apply(LSHR, 1), tags)
        return self._aligned(values), self._aligned(indices)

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
    indices = ScalarizedTensor(
        map_elements(space.builder.cast, indices.array, I32), indices.axes, I32
    )
    if length <= _LONGEST_SELECTED or (is_scatter and count <= 2):
        return _by_selects(space, x, indices, axes, dim, is_scatter)
    # A backward pass gets the indices as an input, so the kernel cannot trust them with its memory.
    safe = map_elements(lambda i: ((i < 0) | (i > length - 1)).where(0, i), indices.array)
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
