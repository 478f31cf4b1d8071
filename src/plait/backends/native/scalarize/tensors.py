"""One example's tensors, as arrays of scalar expressions.

Each axis of a kernel is either unrolled or looped. A tensor is a NumPy object array over its
unrolled axes, and each entry is an expression in its looped axes. A `[batch, 3, 64]` tensor whose
last axis is looped is an array of shape `(1, 3, 1)`: three expressions, each for 64 numbers.
Rearranging unrolled axes is then a NumPy call, and emits no code.
"""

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
    """An array of expressions, with the axis that labels each of its dimensions.

    The array has length 1 along the lanes and along looped axes. It may also have length 1 along an
    unrolled axis, over which it is then broadcast.
    """

    array: np.ndarray
    axes: Axes
    dtype: ElementType


def map_elements(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """Apply `function` to the elements of arrays, or single objects, that broadcast together."""
    operands = [x if isinstance(x, np.ndarray) else boxed(x, 0) for x in arrays]
    result = np.empty(np.broadcast_shapes(*[x.shape for x in operands]), object)
    with np.errstate(all="ignore"):  # folding constants may set the floating-point flags
        np.frompyfunc(function, len(operands), 1)(*operands, out=result)
    return result


def boxed(x: Any, rank: int) -> np.ndarray:
    """Return an object array of `rank` dimensions whose only element is `x`."""
    array = np.empty((1,) * rank, object)
    array[(0,) * rank] = x
    return array


class IndexSpace:
    """A kernel's axes, of which the bit set `looped` are loops, and the layout of its tensors."""

    def __init__(self, builder: ExprBuilder, looped: int) -> None:
        self.builder = builder
        self.looped = looped

    def extent(self, axis: int) -> int:
        """Return the length of `axis` within one example, which for the lanes is 1."""
        return max(self.builder.lengths[axis], 1)

    def is_looped(self, axis: int) -> bool:
        return bool(self.looped >> axis & 1)

    def loops_among(self, axes: Iterable[int]) -> int:
        """Return the bit set of those `axes` that are looped."""
        return sum(1 << axis for axis in set(axes)) & self.looped

    def shape(self, axes: Axes) -> tuple[int, ...]:
        """Return the shape of the array of expressions for a tensor with these axes."""
        return tuple(1 if self.is_looped(axis) else self.extent(axis) for axis in axes)

    def size(self, axes: Axes) -> int:
        """Return how many numbers one example has in a tensor with these axes."""
        return math.prod(map(self.extent, axes))

    def dense_strides(self, axes: Axes) -> list[int]:
        """Return the row-major strides of one example's tensor."""
        return [self.size(axes[dim + 1 :]) for dim in range(len(axes))]

    def full(self, x: ScalarizedTensor) -> np.ndarray:
        """Return the array of `x`, broadcast to its whole shape."""
        return np.broadcast_to(x.array, self.shape(x.axes))

    def aligned(self, x: ScalarizedTensor, axes: Axes) -> np.ndarray:
        """Return the array of `x` with one dimension for each of `axes`, which include its own."""
        order = sorted(range(len(x.axes)), key=lambda dim: axes.index(x.axes[dim]))
        lengths = dict(zip(x.axes, x.array.shape))
        return x.array.transpose(order).reshape([lengths.get(axis, 1) for axis in axes])

    def positions(self, axis: int, axes: Axes) -> np.ndarray:
        """Return each element's index along `axis`, as int64 expressions aligned with `axes`."""
        builder = self.builder
        if builder.lengths[axis] == LANES:
            array = boxed(builder.intern(BATCH_INDEX, (), I64, varying=True), 1)
        elif self.is_looped(axis):
            array = boxed(builder.intern(LOOP_INDEX, (), I64, axis, 1 << axis), 1)
        else:
            array = map_elements(lambda i: builder.const(i, I64), np.arange(self.extent(axis)))
        return self.aligned(ScalarizedTensor(array, (axis,), I64), axes)

    def accesses(self, axes: Axes, strides: Sequence[int], offset: int = 0) -> np.ndarray:
        """Return an array with the access of each expression, in a buffer with these strides."""
        along = merged_strides(pair for pair in zip(axes, strides) if self.is_looped(pair[0]))
        offsets = np.array(offset)
        for length, stride in zip(self.shape(axes), strides):
            offsets = offsets[..., None] + stride * np.arange(length)
        return map_elements(lambda start: AffineAccess(start, along), offsets)

    def pieces(self, x: ScalarizedTensor, strides: Sequence[int], offset: int = 0) -> list[Piece]:
        """Return the pieces that put `x` in a buffer with these strides."""
        return list(map(Piece, self.full(x).flat, self.accesses(x.axes, strides, offset).flat))

    def contents(self, x: ScalarizedTensor) -> BufferContents:
        """Return the contents of a buffer that holds `x` in row-major order."""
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
        """Return the tensor that `reader` gives for these strides, which default to row-major."""
        strides = self.dense_strides(axes) if strides is None else strides
        return ScalarizedTensor(
            map_elements(reader, self.accesses(axes, strides, offset)), axes, dtype
        )

    def reshaped(self, x: ScalarizedTensor, axes: Axes) -> ScalarizedTensor:
        """Return the elements of `x`, in row-major order, along other axes."""
        if axes == x.axes:
            return x
        old, new = self._looped_strides(x.axes), self._looped_strides(axes)
        if old == new:
            return ScalarizedTensor(self.full(x).reshape(self.shape(axes)), axes, x.dtype)
        return self.read(self.contents(x).read, axes, x.dtype)

    def unrolled(self, x: ScalarizedTensor, dims: Iterable[int]) -> ScalarizedTensor:
        """Return `x` with its own expression for each position along `dims`."""
        axes = list(x.axes)
        for dim in dims:
            if self.is_looped(axes[dim]):
                axes[dim] = self.builder.new_axis(like=axes[dim])
        x = self.reshaped(x, tuple(axes))
        return x._replace(array=self.full(x))

    def _looped_strides(self, axes: Axes) -> list[tuple[int, int]]:
        """Return the looped axes, each with its row-major stride."""
        return [pair for pair in zip(axes, self.dense_strides(axes)) if self.is_looped(pair[0])]
