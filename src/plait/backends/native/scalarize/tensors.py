"""Per-example tensors: an array of expressions over the unrolled axes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.backends.native.kernel_ir import I64, LANES, Axes, ElementType
from plait.backends.native.scalarize.accesses import AffineAccess, merged_strides
from plait.backends.native.scalarize.buffers import BufferContents
from plait.backends.native.scalarize.expr import Expr, ExprBuilder
from plait.backends.native.scalarize.opcodes import BATCH_INDEX, LOOP_INDEX
from plait.backends.native.scalarize.pieces import Piece

Reader = Callable[[AffineAccess], Expr]


class ScalarizedTensor(NamedTuple):
    """The array has length 1 along lanes, looped axes, and any axis along which it repeats."""

    array: np.ndarray
    axes: Axes
    dtype: ElementType


def map_elements(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """`function` applied to the elements of arrays that broadcast together."""
    operands = [x if isinstance(x, np.ndarray) else boxed(x, 0) for x in arrays]
    result = np.empty(np.broadcast_shapes(*[x.shape for x in operands]), object)
    with np.errstate(all="ignore"):  # folding constants may set the floating-point flags
        np.frompyfunc(function, len(operands), 1)(*operands, out=result)
    return result


def boxed(x: Any, rank: int) -> np.ndarray:
    array = np.empty((1,) * rank, object)
    array[(0,) * rank] = x
    return array


class IndexSpace:
    """The axes of one kernel, and which of them are loops."""

    def __init__(self, builder: ExprBuilder, looped: int) -> None:
        self.builder = builder
        self.looped = looped

    def extent(self, axis: int) -> int:
        """The length of `axis` within one example."""
        return max(self.builder.lengths[axis], 1)

    def is_looped(self, axis: int) -> bool:
        return bool(self.looped >> axis & 1)

    def loops_among(self, axes: Iterable[int]) -> int:
        return sum(1 << axis for axis in set(axes)) & self.looped

    def shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(1 if self.is_looped(axis) else self.extent(axis) for axis in axes)

    def size(self, axes: Axes) -> int:
        return math.prod(map(self.extent, axes))

    def dense_strides(self, axes: Axes) -> list[int]:
        return [self.size(axes[dim + 1 :]) for dim in range(len(axes))]

    def full(self, x: ScalarizedTensor) -> np.ndarray:
        """The array of `x`, with its repeats spelled out."""
        return np.broadcast_to(x.array, self.shape(x.axes))

    def aligned(self, x: ScalarizedTensor, axes: Axes) -> np.ndarray:
        """The array of `x`, with one dimension for each of `axes`, which include its own."""
        order = sorted(range(len(x.axes)), key=lambda dim: axes.index(x.axes[dim]))
        lengths = dict(zip(x.axes, x.array.shape))
        return x.array.transpose(order).reshape([lengths.get(axis, 1) for axis in axes])

    def positions(self, axis: int, axes: Axes) -> np.ndarray:
        """Each element's index along `axis`, aligned with `axes`."""
        builder = self.builder
        if builder.lengths[axis] == LANES:
            array = boxed(builder.intern(BATCH_INDEX, (), I64, varying=True), 1)
        elif self.is_looped(axis):
            array = boxed(builder.intern(LOOP_INDEX, (), I64, axis, 1 << axis), 1)
        else:
            array = map_elements(lambda i: builder.const(i, I64), np.arange(self.extent(axis)))
        return self.aligned(ScalarizedTensor(array, (axis,), I64), axes)

    def accesses(self, axes: Axes, strides: Sequence[int], offset: int = 0) -> np.ndarray:
        """Where each cell lies in a buffer with these strides."""
        along = merged_strides(pair for pair in zip(axes, strides) if self.is_looped(pair[0]))
        offsets = np.array(offset)
        for length, stride in zip(self.shape(axes), strides):
            offsets = offsets[..., None] + stride * np.arange(length)
        return map_elements(lambda start: AffineAccess(start, along), offsets)

    def pieces(self, x: ScalarizedTensor, strides: Sequence[int], offset: int = 0) -> list[Piece]:
        return list(map(Piece, self.full(x).flat, self.accesses(x.axes, strides, offset).flat))

    def contents(self, x: ScalarizedTensor) -> BufferContents:
        """`x` laid out densely."""
        pieces = self.pieces(x, self.dense_strides(x.axes))
        return BufferContents(self.builder, x.dtype, self.size(x.axes), pieces)

    def read(
        self,
        reader: Reader,
        axes: Axes,
        dtype: ElementType,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> ScalarizedTensor:
        strides = self.dense_strides(axes) if strides is None else strides
        return ScalarizedTensor(
            map_elements(reader, self.accesses(axes, strides, offset)), axes, dtype
        )

    def reshaped(self, x: ScalarizedTensor, axes: Axes) -> ScalarizedTensor:
        """The elements of `x`, in order, along other axes."""
        if axes == x.axes:
            return x
        old, new = self._looped_strides(x.axes), self._looped_strides(axes)
        if old == new:
            return ScalarizedTensor(self.full(x).reshape(self.shape(axes)), axes, x.dtype)
        return self.read(self.contents(x).read, axes, x.dtype)

    def unrolled(self, x: ScalarizedTensor, dims: Iterable[int]) -> ScalarizedTensor:
        """`x` with one cell for each position along `dims`."""
        axes = list(x.axes)
        for dim in dims:
            if self.is_looped(axes[dim]):
                axes[dim] = self.builder.new_axis(like=axes[dim])
        x = self.reshaped(x, tuple(axes))
        return x._replace(array=self.full(x))

    def _looped_strides(self, axes: Axes) -> list[tuple[int, int]]:
        """The looped axes, each with its stride."""
        return [pair for pair in zip(axes, self.dense_strides(axes)) if self.is_looped(pair[0])]
