"""Routines that apply one looped algorithm to each vector or matrix of a stack.

The leading axes of the operands make the stack, whether they are unrolled or looped. Each position
along them is an *item*. Items lie one after another in the operands' buffers and in the result.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from plait.backends.native.kernel_ir import Axes
from plait.backends.native.scalarize.accesses import load
from plait.backends.native.scalarize.buffers import BufferContents
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import ROUTINE
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor


@dataclass(frozen=True)
class StackRoutine:
    """The data of a `ROUTINE` on `items` items. `llvm/stacks.py` has a writer for each subclass.

    The operands are either all varying or all uniform, and the result has the type of the first.
    """

    items: int

    @property
    def operand_sizes(self) -> tuple[int, ...]:
        """The elements of one item, in each operand."""
        raise NotImplementedError

    @property
    def result_size(self) -> int:
        """The elements of one item in the result."""
        raise NotImplementedError

    @property
    def workspace(self) -> int:
        """The elements of temporary memory that one item needs."""
        return 0

    @property
    def item_instructions(self) -> int:
        """About how many vector instructions one item takes."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self.items * self.result_size

    @property
    def instructions(self) -> int:
        return self.items * self.item_instructions


def _strides(space: IndexSpace, axes: Axes, rank: int, item_size: int) -> list[int]:
    """Return the strides of a tensor whose last `rank` axes lie densely within each item."""
    leading = space.dense_strides(axes[:-rank])
    return [*[stride * item_size for stride in leading], *space.dense_strides(axes[-rank:])]


def stacked(space: IndexSpace, tensors: Sequence[ScalarizedTensor], rank: int) -> BufferContents:
    """Return a buffer in which an item holds the last `rank` axes of each tensor in turn."""
    axes, dtype = tensors[0].axes, tensors[0].dtype
    size = space.size(axes[-rank:])
    strides = _strides(space, axes, rank, size * len(tensors))
    pieces = [piece for i, x in enumerate(tensors) for piece in space.pieces(x, strides, i * size)]
    return BufferContents(space.builder, dtype, space.size(axes) * len(tensors), pieces)


def run_routine(routine: StackRoutine, *operands: BufferContents) -> Expr:
    """Return the buffer that holds the routine's result."""
    varying = any(piece.value.varying for x in operands for piece in x.pieces)
    buffers = tuple(x.buffer(varying) for x in operands)
    return buffers[0].builder.intern(ROUTINE, buffers, buffers[0].dtype, routine, 0)


def unstacked(
    space: IndexSpace,
    result: Expr,
    axes: Axes,
    rank: int,
    offset: int = 0,
    inner: Sequence[int] = (),
) -> ScalarizedTensor:
    """Return the tensor whose last `rank` axes lie at `offset` in each item of a `result`.

    They have the strides `inner`, or by default are row-major.
    """
    strides = _strides(space, axes, rank, result.data.result_size)
    strides[-rank:] = inner or strides[-rank:]
    return space.read(functools.partial(load, result), axes, result.dtype, strides, offset)
