"""The scalarization rule for each primitive. Others are in `indexing` and `linalg`.

`registry.scalarizes` says what a rule takes and returns.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from plait.backends.native.kernel_ir import BOOL, FLOATS, I64, Axes, ElementType, Instruction
from plait.backends.native.scalarize import elementary, integers
from plait.backends.native.scalarize.accesses import AffineAccess
from plait.backends.native.scalarize.buffers import BufferContents
from plait.backends.native.scalarize.expr import Expr, split_scale
from plait.backends.native.scalarize.opcodes import (
    EQ,
    LT,
    NE,
    REDUCE_MAX,
    REDUCE_MIN,
    STRUCTURAL_CONST,
    Opcode,
)
from plait.backends.native.scalarize.pieces import Piece
from plait.backends.native.scalarize.registry import SizeLimit, scalarizes
from plait.backends.native.scalarize.sums import loop_sum, sum_of_products
from plait.backends.native.scalarize.tensors import (
    IndexSpace,
    ScalarizedTensor,
    boxed,
    map_elements,
)
from plait.ir import Node, Type
from plait.ops.checks import CheckIndex, CheckInfo, Guard, Require, RequireOfCotangent
from plait.ops.constants import Basis, Constant, Iota, Literal, Zero
from plait.ops.contraction import Contract
from plait.ops.convergence import CheckSolve, Solved
from plait.ops.layout import Broadcast, Copy, Diagonal, Embed, Flip, Reshape, Sum
from plait.ops.opaque import ElementwiseAten
from plait.ops.pointwise import Cast, Pointwise, Power, ToDevice
from plait.ops.reductions import ArgExtremum, Cumsum, Extremum
from plait.ops.slicing import Concat, Pad, Slice, Update

LARGEST_TABLE = 256

_FUNCTIONS = elementary.GENERAL | elementary.FLOATING
# The comparison with 0 that makes each check fail.
_FAILING: dict[type, Opcode] = {CheckInfo: NE, CheckIndex: LT, Guard: EQ}
_FAILING |= {Require: EQ, RequireOfCotangent: EQ, CheckSolve: NE}


def is_float(node: Node) -> bool:
    """Return whether the node's first operand is floating-point."""
    return node.inputs[0].dtype.is_floating_point


def is_host_scalar(x: Type) -> bool:
    return not x.ndim and x.device.type == "cpu"


def scattered_positions(node: Node) -> int:
    """Return at how many positions a `Scatter` writes in each table."""
    return math.prod(node.inputs[-1].shape[node.op.batch_rank :])


def _texts(*numbers: Any) -> tuple[str, ...]:
    """Return numbers as text. As numbers, 0.0 would equal -0.0, and NaN would not equal itself."""
    return tuple(repr(x if isinstance(x, float) else int(x)) for x in numbers)


def _window(op: Slice | Pad | Update) -> tuple[int, int, int]:
    return op.dim, op.start, op.step


def _number(space: IndexSpace, text: str, dtype: ElementType) -> Expr:
    return space.builder.const((float if dtype in FLOATS else int)(text), dtype)


@scalarizes(Literal, attributes=lambda op: _texts(op.value))
def scalarize_literal(space: IndexSpace, instruction: Instruction) -> np.ndarray:
    return boxed(_number(space, instruction.attributes[0], instruction.results[0].dtype), 0)


@scalarizes(
    Constant,
    attributes=lambda op: _texts(*op.tensor.flatten().tolist()),
    applies=lambda node: node.op.tensor.numel() <= LARGEST_TABLE,
)
def scalarize_table(space: IndexSpace, instruction: Instruction) -> ScalarizedTensor:
    """Return a small constant tensor, whose elements are the attributes."""
    _, axes, dtype = instruction.results[0]
    pieces = [
        Piece(_number(space, x, dtype), AffineAccess(i))
        for i, x in enumerate(instruction.attributes)
    ]
    return space.read(BufferContents(space.builder, dtype, len(pieces), pieces).read, axes, dtype)


@scalarizes(Zero)
def scalarize_zero(space: IndexSpace, instruction: Instruction) -> np.ndarray:
    return boxed(space.builder.zero(instruction.results[0].dtype), 0)


@scalarizes(Basis)
def scalarize_basis(space: IndexSpace, instruction: Instruction) -> np.ndarray:
    """Return an identity matrix of structural constants, which seeds a Jacobian."""
    _, axes, dtype = instruction.results[0]
    one, zero_element = space.builder.const(1, dtype, STRUCTURAL_CONST), space.builder.zero(dtype)
    rows, columns = (space.positions(axis, axes) for axis in axes)
    return map_elements(lambda i, j: i.apply(EQ, j).where(one, zero_element), rows, columns)


@scalarizes(Iota)
def scalarize_iota(space: IndexSpace, instruction: Instruction) -> np.ndarray:
    axes = instruction.results[0].axes
    return space.positions(axes[0], axes)


def _has_function(node: Node) -> bool:
    """Return whether `elementary` has the node's function for its dtypes."""
    if node.op.name in elementary.GENERAL:
        return True
    # An ATen operator may promote its operands, which the functions do not.
    dtypes = {value.dtype for value in node.inputs + node.outputs}
    promotes = isinstance(node.op, ElementwiseAten) and len(dtypes) > 1
    if dtypes in ({torch.int32}, {torch.int64}):
        return node.op.name in integers.FUNCTIONS and len(node.inputs) == 2
    return node.op.name in elementary.FLOATING and is_float(node) and not promotes


@scalarizes(Pointwise, ElementwiseAten, attributes=lambda op: (op.name,), applies=_has_function)
def scalarize_pointwise(
    space: IndexSpace, instruction: Instruction, *operands: ScalarizedTensor
) -> np.ndarray:
    (name,) = instruction.attributes
    is_integer = name in integers.FUNCTIONS and operands[0].dtype not in FLOATS
    function = (integers.FUNCTIONS if is_integer else _FUNCTIONS)[name]
    return map_elements(function, *[x.array for x in operands])


def fusing_sum(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor, b: ScalarizedTensor
) -> np.ndarray:
    """Return `a + b` or `a - b`, which may become an FMA even where its terms could cancel."""
    is_sum = instruction.attributes == ("add",)
    return map_elements(Expr.__add__ if is_sum else Expr.__sub__, a.array, b.array)


def shared_division(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor, b: ScalarizedTensor
) -> np.ndarray:
    """Return `a / b`, by way of the reciprocal wherever a divisor serves several quotients."""

    def quotient(x: Expr, y: Expr) -> Expr:
        is_repeated = b.array.size < a.array.size or x.axes & ~y.axes or not y.varying
        return x * (1 / y) if is_repeated else x / y

    return map_elements(quotient, a.array, b.array)


@scalarizes(
    Power,
    attributes=lambda op: (op.exponent,),
    applies=lambda node: is_float(node) or node.op.exponent in range(64),
)
def scalarize_power(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> np.ndarray:
    return map_elements(lambda expr: elementary.power(expr, *instruction.attributes), x.array)


@scalarizes(ToDevice, applies=lambda node: is_host_scalar(node.inputs[0].type))
def scalarize_upload(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor
) -> np.ndarray:
    """A kernel gets such a scalar as an argument of its launch, so nothing is copied."""
    return x.array


@scalarizes(Cast)
def scalarize_cast(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> np.ndarray:
    return map_elements(
        lambda expr: space.builder.cast(expr, instruction.results[0].dtype), x.array
    )


@scalarizes(Broadcast)
def scalarize_broadcast(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor
) -> np.ndarray:
    return space.aligned(x, instruction.results[0].axes)


@scalarizes(Reshape, Copy)
def scalarize_reshape(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor
) -> ScalarizedTensor:
    return x


@scalarizes(Slice, attributes=_window)
def scalarize_slice(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> Any:
    (dim, start, stride), axes = instruction.attributes, instruction.results[0].axes
    if not space.loops_among((x.axes[dim], axes[dim])):
        return space.full(x).take(start + stride * np.arange(space.extent(axes[dim])), dim)
    strides = space.dense_strides(x.axes)
    offset = start * strides[dim]
    strides[dim] *= stride
    return space.read(space.contents(x).read, axes, x.dtype, strides, offset)


@scalarizes(Flip, attributes=lambda op: op.dims)
def scalarize_flip(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor
) -> ScalarizedTensor:
    strides, offset = space.dense_strides(x.axes), 0
    for dim in instruction.attributes:
        offset += (space.extent(x.axes[dim]) - 1) * strides[dim]
        strides[dim] *= -1
    return space.read(space.contents(x).read, instruction.results[0].axes, x.dtype, strides, offset)


@scalarizes(Diagonal)
def scalarize_diagonal(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor
) -> ScalarizedTensor:
    *strides, row, column = space.dense_strides(x.axes)
    axes = instruction.results[0].axes
    return space.read(space.contents(x).read, axes, x.dtype, [*strides, row + column])


@scalarizes(Embed)
def scalarize_embed(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> np.ndarray:
    """Return diagonal matrices, with the last axis of `x` on the diagonal."""
    axes, zero_element = instruction.results[0].axes, space.builder.zero(x.dtype)
    rows, columns = (space.positions(axis, axes) for axis in axes[-2:])
    return map_elements(
        lambda i, j, expr: i.apply(EQ, j).where(expr, zero_element),
        rows,
        columns,
        x.array[..., None],
    )


def _joined(
    space: IndexSpace, axes: Axes, dim: int, parts: list[tuple[ScalarizedTensor, int, int]]
) -> np.ndarray:
    """Return a tensor made of `(tensor, start, stride)` parts along `dim`, and structural zeros."""
    dtype = parts[0][0].dtype
    if not space.loops_among([axes[dim], *[x.axes[dim] for x, _, _ in parts]]):
        array = np.tile(boxed(space.builder.zero(dtype), len(axes)), space.shape(axes))
        for x, start, stride in parts:
            window = slice(start, start + stride * space.extent(x.axes[dim]), stride)
            array[(*[slice(None)] * dim, window)] = x.array
        return array
    # Each position of the other unrolled axes gets a buffer of its own, so equal ones are shared.
    others = [d for d, axis in enumerate(axes) if d != dim and not space.is_looped(axis)]
    own = [d for d in range(len(axes)) if d not in others]
    own_axes, inner = tuple(axes[d] for d in own), own.index(dim)
    dense = space.dense_strides(own_axes)
    array = np.empty(space.shape(axes), object)
    for position in np.ndindex(*[array.shape[d] for d in others]):
        at = dict(zip(others, position))
        index = tuple(at.get(d, slice(None)) for d in range(len(axes)))
        pieces = []
        for x, start, stride in parts:
            part = ScalarizedTensor(space.full(x)[index], tuple(x.axes[d] for d in own), dtype)
            strides = [*dense[:inner], dense[inner] * stride, *dense[inner + 1 :]]
            pieces += space.pieces(part, strides, start * dense[inner])
        contents = BufferContents(space.builder, dtype, space.size(own_axes), pieces)
        array[index] = space.read(contents.read, own_axes, dtype).array
    return array


@scalarizes(Pad, attributes=_window)
def scalarize_pad(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> np.ndarray:
    dim, start, stride = instruction.attributes
    return _joined(space, instruction.results[0].axes, dim, [(x, start, stride)])


@scalarizes(Concat, attributes=lambda op: (op.dim,))
def scalarize_concat(
    space: IndexSpace, instruction: Instruction, *operands: ScalarizedTensor
) -> np.ndarray:
    (dim,) = instruction.attributes
    starts = np.cumsum([0, *[space.extent(x.axes[dim]) for x in operands]]).tolist()
    return _joined(
        space, instruction.results[0].axes, dim, [(x, at, 1) for x, at in zip(operands, starts)]
    )


@scalarizes(Update, attributes=_window)
def scalarize_update(
    space: IndexSpace, instruction: Instruction, base: ScalarizedTensor, new: ScalarizedTensor
) -> np.ndarray:
    """Return `base` with a slice of it replaced by `new`."""
    mask = ScalarizedTensor(boxed(space.builder.const(True, BOOL), len(new.axes)), new.axes, BOOL)
    return map_elements(
        Expr.where,
        scalarize_pad(space, instruction, mask),
        scalarize_pad(space, instruction, new),
        base.array,
    )


def _reduced(
    space: IndexSpace, operands: list[ScalarizedTensor], axes: Axes, combine: Callable[..., Expr]
) -> np.ndarray:
    """Reduce the operands over all their axes that are not in `axes`.

    Each entry of the result is `combine(loops, *exprs)`. `loops` is the bit set of looped axes to
    reduce, and each operand gives a list of its expressions along the unrolled ones.
    """
    reduced = tuple(dict.fromkeys(axis for x in operands for axis in x.axes if axis not in axes))
    arrays = [space.aligned(x, axes + reduced) for x in operands]
    shape = np.broadcast_shapes(*[array.shape[: len(axes)] for array in arrays])
    rows = [
        np.broadcast_to(array, shape + space.shape(reduced)).reshape(np.prod(shape, dtype=int), -1)
        for array in arrays
    ]
    loops, result = space.loops_among(reduced), np.empty(len(rows[0]), object)
    for i, exprs in enumerate(zip(*[row.tolist() for row in rows])):
        result[i] = combine(loops, *exprs)
    return result.reshape(shape)


@scalarizes(Sum)
def scalarize_sum(space: IndexSpace, instruction: Instruction, x: ScalarizedTensor) -> np.ndarray:
    def combine(loops: int, exprs: list[Expr]) -> Expr:
        return loop_sum(space.builder.add_all(exprs, x.dtype), loops)

    return _reduced(space, [x], instruction.results[0].axes, combine)


@scalarizes(Contract)
def scalarize_contract(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor, b: ScalarizedTensor
) -> np.ndarray:
    builder = space.builder

    def combine(loops: int, left: list[Expr], right: list[Expr]) -> Expr:
        pairs = [(x, y) for x, y in zip(left, right) if not (x.is_zero or y.is_zero)]
        return sum_of_products(builder, _with_common_factors(pairs), loops, a.dtype)

    return _reduced(space, [a, b], instruction.results[0].axes, combine)


def _with_common_factors(pairs: list[tuple[Expr, Expr]]) -> list[tuple[Expr, Expr]]:
    """Return pairs with the same sum of products, with each repeated factor taken out."""
    for _ in range(2):  # each pass merges on one side, and swaps the sides
        partners: dict[Expr, list[Expr]] = {}
        for x, y in pairs:
            factor, base = split_scale(x)
            partners.setdefault(base, []).append(y.builder.scale(factor, y))
        pairs = [
            (ys[0] if len(ys) == 1 else x.builder.add_all(ys, x.dtype), x)
            for x, ys in partners.items()
        ]
    return pairs


def _extreme(largest: bool, loops: int, exprs: list[Expr]) -> Expr:
    x = functools.reduce(elementary.maximum if largest else elementary.minimum, exprs)
    if loops := loops & x.axes:
        return x.builder.intern(
            REDUCE_MAX if largest else REDUCE_MIN, (x,), x.dtype, loops, x.axes & ~loops
        )
    return x


@scalarizes(Extremum, attributes=lambda op: (op.largest,))
def scalarize_extremum(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor
) -> np.ndarray:
    return _reduced(
        space,
        [x],
        instruction.results[0].axes,
        functools.partial(_extreme, *instruction.attributes),
    )


@scalarizes(ArgExtremum, attributes=lambda op: (op.dim, op.largest))
def scalarize_arg_extremum(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor
) -> np.ndarray:
    """Return the first position that holds the extremum or a NaN."""
    (dim, largest), axes = instruction.attributes, instruction.results[0].axes
    best = np.expand_dims(_reduced(space, [x], axes, functools.partial(_extreme, largest)), dim)

    def candidate(expr: Expr, winner: Expr, position: Expr) -> Expr:
        wins = expr.apply(EQ, winner) | expr.apply(NE, expr)
        return wins.where(position, space.extent(x.axes[dim]))

    candidates = map_elements(candidate, x.array, best, space.positions(x.axes[dim], x.axes))
    return _reduced(
        space, [ScalarizedTensor(candidates, x.axes, I64)], axes, functools.partial(_extreme, False)
    )


@scalarizes(
    Cumsum,
    attributes=lambda op: (op.dim, op.reverse),
    limit=SizeLimit(
        lambda node: node.inputs[0].shape[node.op.dim], 128, "the running sum is too long to unroll"
    ),
)
def scalarize_cumsum(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor
) -> ScalarizedTensor:
    dim, reverse = instruction.attributes
    x = space.unrolled(x, [dim])
    flipped = (dim,) if reverse else ()
    return x._replace(array=np.flip(np.flip(x.array, flipped).cumsum(dim), flipped))


@scalarizes(*_FAILING)
def scalarize_check(
    space: IndexSpace, instruction: Instruction, x: ScalarizedTensor, *_: ScalarizedTensor
) -> tuple[()]:
    """Bail out if any element fails the check. ATen then runs the graph, and raises."""
    space.builder.bailouts += [expr.apply(_FAILING[instruction.kind], 0) for expr in x.array.flat]
    return ()


@scalarizes(Solved)
def scalarize_solved(
    space: IndexSpace, instruction: Instruction, failure: ScalarizedTensor, _: ScalarizedTensor
) -> np.ndarray:
    space.builder.bailouts += [expr.apply(NE, 0) for expr in failure.array.flat]
    return boxed(space.builder.const(True, instruction.results[0].dtype), len(failure.axes))
