"""How each kind of step acts on cells. Matrix factorisations are in `linalg`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.backends.native.kernel_ir import BOOL, FLOATS, I64, Axes, ElementType, Instruction
from plait.backends.native.scalarize import elementary
from plait.backends.native.scalarize.buffers import Contents, Piece, Place
from plait.backends.native.scalarize.expr import Expr, split
from plait.backends.native.scalarize.opcodes import EQ, NE, REDUCE_MAX, REDUCE_MIN, STRUCTURAL_CONST
from plait.backends.native.scalarize.sums import loop_sum, sum_of_products
from plait.backends.native.scalarize.tensors import Cells, Space, each, filled

# A rule returns, for each result, cells of the right shape or an array along the result's axes.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

_FUNCTIONS = elementary.GENERAL | elementary.FLOATING


def rule(function: Rule) -> Rule:
    RULES[function.__name__.rstrip("_")] = function
    return function


def _number(space: Space, text: str, dtype: ElementType) -> Expr:
    return space.algebra.const((float if dtype in FLOATS else int)(text), dtype)


@rule
def literal(space: Space, step: Instruction) -> np.ndarray:
    return filled(_number(space, step.attributes[0], step.results[0].dtype), 0)


@rule
def table(space: Space, step: Instruction) -> Cells:
    _, axes, dtype = step.results[0]
    pieces = [Piece(_number(space, x, dtype), Place(i)) for i, x in enumerate(step.attributes)]
    return space.read(Contents(space.algebra, dtype, len(pieces), pieces).read, axes, dtype)


@rule
def zero(space: Space, step: Instruction) -> np.ndarray:
    return filled(space.algebra.zero(step.results[0].dtype), 0)


@rule
def basis(space: Space, step: Instruction) -> np.ndarray:
    _, axes, dtype = step.results[0]
    one, nothing = space.algebra.const(1, dtype, STRUCTURAL_CONST), space.algebra.zero(dtype)
    rows, columns = (space.positions(axis, axes) for axis in axes)
    return each(lambda i, j: i.apply(EQ, j).where(one, nothing), rows, columns)


@rule
def iota(space: Space, step: Instruction) -> np.ndarray:
    axes = step.results[0].axes
    return space.positions(axes[0], axes)


@rule
def pointwise(space: Space, step: Instruction, *operands: Cells) -> np.ndarray:
    return each(_FUNCTIONS[step.attributes[0]], *[x.array for x in operands])


@rule
def shared_division(space: Space, step: Instruction, a: Cells, b: Cells) -> np.ndarray:
    def quotient(x: Expr, y: Expr) -> Expr:
        is_repeated = b.array.size < a.array.size or x.axes & ~y.axes or not y.varying
        return x * (1 / y) if is_repeated else x / y

    return each(quotient, a.array, b.array)


@rule
def power(space: Space, step: Instruction, x: Cells) -> np.ndarray:
    return each(lambda cell: elementary.power(cell, *step.attributes), x.array)


@rule
def cast(space: Space, step: Instruction, x: Cells) -> np.ndarray:
    return each(lambda cell: space.algebra.cast(cell, step.results[0].dtype), x.array)


@rule
def broadcast(space: Space, step: Instruction, x: Cells) -> np.ndarray:
    return space.aligned(x, step.results[0].axes)


@rule
def reshape(space: Space, step: Instruction, x: Cells) -> Cells:
    return x


RULES["copy"] = reshape


@rule
def slice_(space: Space, step: Instruction, x: Cells) -> Any:
    (dim, start, stride), axes = step.attributes, step.results[0].axes
    if not space.loops_among((x.axes[dim], axes[dim])):
        return space.full(x).take(start + stride * np.arange(space.extent(axes[dim])), dim)
    strides = space.dense_strides(x.axes)
    offset = start * strides[dim]
    strides[dim] *= stride
    return space.read(space.contents(x).read, axes, x.dtype, strides, offset)


@rule
def flip(space: Space, step: Instruction, x: Cells) -> Cells:
    strides, offset = space.dense_strides(x.axes), 0
    for dim in step.attributes:
        offset += (space.extent(x.axes[dim]) - 1) * strides[dim]
        strides[dim] *= -1
    return space.read(space.contents(x).read, step.results[0].axes, x.dtype, strides, offset)


@rule
def diagonal(space: Space, step: Instruction, x: Cells) -> Cells:
    *strides, row, column = space.dense_strides(x.axes)
    axes = step.results[0].axes
    return space.read(space.contents(x).read, axes, x.dtype, [*strides, row + column])


@rule
def embed(space: Space, step: Instruction, x: Cells) -> np.ndarray:
    axes, nothing = step.results[0].axes, space.algebra.zero(x.dtype)
    rows, columns = (space.positions(axis, axes) for axis in axes[-2:])
    return each(
        lambda i, j, cell: i.apply(EQ, j).where(cell, nothing), rows, columns, x.array[..., None]
    )


def _joined(space: Space, axes: Axes, dim: int, parts: list[tuple[Cells, int, int]]) -> np.ndarray:
    """Each part at its start and stride along `dim`, with structural zeros between them."""
    dtype = parts[0][0].dtype
    if not space.loops_among([axes[dim], *[x.axes[dim] for x, _, _ in parts]]):
        array = np.tile(filled(space.algebra.zero(dtype), len(axes)), space.shape(axes))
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
            part = Cells(space.full(x)[index], tuple(x.axes[d] for d in own), dtype)
            strides = [*dense[:inner], dense[inner] * stride, *dense[inner + 1 :]]
            pieces += space.pieces(part, strides, start * dense[inner])
        contents = Contents(space.algebra, dtype, space.size(own_axes), pieces)
        array[index] = space.read(contents.read, own_axes, dtype).array
    return array


@rule
def pad(space: Space, step: Instruction, x: Cells) -> np.ndarray:
    dim, start, stride = step.attributes
    return _joined(space, step.results[0].axes, dim, [(x, start, stride)])


@rule
def concat(space: Space, step: Instruction, *operands: Cells) -> np.ndarray:
    (dim,) = step.attributes
    starts = np.cumsum([0, *[space.extent(x.axes[dim]) for x in operands]]).tolist()
    return _joined(
        space, step.results[0].axes, dim, [(x, at, 1) for x, at in zip(operands, starts)]
    )


@rule
def update(space: Space, step: Instruction, base: Cells, new: Cells) -> np.ndarray:
    marks = Cells(filled(space.algebra.const(True, BOOL), len(new.axes)), new.axes, BOOL)
    return each(Expr.where, pad(space, step, marks), pad(space, step, new), base.array)


def _reduced(
    space: Space, operands: list[Cells], axes: Axes, combine: Callable[..., Expr]
) -> np.ndarray:
    """`combine(loops, *cells)` for each result, given its operands' cells along the other axes."""
    gone = tuple(dict.fromkeys(axis for x in operands for axis in x.axes if axis not in axes))
    arrays = [space.aligned(x, axes + gone) for x in operands]
    shape = np.broadcast_shapes(*[array.shape[: len(axes)] for array in arrays])
    rows = [
        np.broadcast_to(array, shape + space.shape(gone)).reshape(np.prod(shape, dtype=int), -1)
        for array in arrays
    ]
    loops, result = space.loops_among(gone), np.empty(len(rows[0]), object)
    for i, cells in enumerate(zip(*[row.tolist() for row in rows])):
        result[i] = combine(loops, *cells)
    return result.reshape(shape)


@rule
def sum_(space: Space, step: Instruction, x: Cells) -> np.ndarray:
    def combine(loops: int, cells: list[Expr]) -> Expr:
        return loop_sum(space.algebra.add_all(cells, x.dtype), loops)

    return _reduced(space, [x], step.results[0].axes, combine)


@rule
def contract(space: Space, step: Instruction, a: Cells, b: Cells) -> np.ndarray:
    algebra = space.algebra

    def combine(loops: int, left: list[Expr], right: list[Expr]) -> Expr:
        pairs = [(x, y) for x, y in zip(left, right) if not (x.is_zero or y.is_zero)]
        return sum_of_products(algebra, _grouped(pairs), loops, a.dtype)

    return _reduced(space, [a, b], step.results[0].axes, combine)


def _grouped(pairs: list[tuple[Expr, Expr]]) -> list[tuple[Expr, Expr]]:
    """The same sum of products, with each repeated factor taken out."""
    for _ in range(2):
        partners: dict[Expr, list[Expr]] = {}
        for x, y in pairs:
            factor, base = split(x)
            partners.setdefault(base, []).append(y.algebra.scale(factor, y))
        pairs = [
            (ys[0] if len(ys) == 1 else x.algebra.add_all(ys, x.dtype), x)
            for x, ys in partners.items()
        ]
    return pairs


def _extreme(largest: bool, loops: int, cells: list[Expr]) -> Expr:
    x = functools.reduce(elementary.maximum if largest else elementary.minimum, cells)
    if loops := loops & x.axes:
        return x.algebra.make(
            REDUCE_MAX if largest else REDUCE_MIN, (x,), x.dtype, loops, x.axes & ~loops
        )
    return x


@rule
def extremum(space: Space, step: Instruction, x: Cells) -> np.ndarray:
    return _reduced(space, [x], step.results[0].axes, functools.partial(_extreme, *step.attributes))


@rule
def arg_extremum(space: Space, step: Instruction, x: Cells) -> np.ndarray:
    (dim, largest), axes = step.attributes, step.results[0].axes
    best = np.expand_dims(_reduced(space, [x], axes, functools.partial(_extreme, largest)), dim)

    def candidate(cell: Expr, winner: Expr, position: Expr) -> Expr:
        wins = cell.apply(EQ, winner) | cell.apply(NE, cell)
        return wins.where(position, space.extent(x.axes[dim]))

    candidates = each(candidate, x.array, best, space.positions(x.axes[dim], x.axes))
    return _reduced(
        space, [Cells(candidates, x.axes, I64)], axes, functools.partial(_extreme, False)
    )


@rule
def cumsum(space: Space, step: Instruction, x: Cells) -> Cells:
    dim, reverse = step.attributes
    x = space.unrolled(x, [dim])
    flipped = (dim,) if reverse else ()
    return x._replace(array=np.flip(np.flip(x.array, flipped).cumsum(dim), flipped))


def _indexing(
    space: Space, table: Axes, picked: Axes, shared: int, indices: tuple[Cells, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """For each picked cell, its place in the dense table, and how far the indices shift it."""
    dense, picks = space.dense_strides(table), len(indices[0].axes)
    strides = [*dense[:shared], *[0] * (picks - shared), *dense[shared + len(indices) :]]

    def shift(*cells: Expr) -> Expr:
        total = space.algebra.const(0, I64)
        for dim, index in enumerate(cells, shared):
            length = space.extent(table[dim])
            index = (index < 0).where(index + length, index)
            is_outside = (index < 0) | (index > length - 1)
            space.algebra.faults.append(is_outside)
            total += is_outside.where(0, index) * dense[dim]
        return total

    shifts = each(shift, *[index.array for index in indices])
    return space.places(picked, strides), shifts[(..., *[None] * (len(picked) - picks))]


def _moved(place: Place, shift: Expr) -> tuple[Place, Expr | None]:
    if shift.is_constant:
        return place._replace(offset=place.offset + shift.data), None
    return place, shift


@rule
def gather(space: Space, step: Instruction, table: Cells, *indices: Cells) -> np.ndarray:
    contents = space.contents(table)
    places, shifts = _indexing(space, table.axes, step.results[0].axes, step.attributes[0], indices)
    return each(lambda place, shift: contents.read(*_moved(place, shift)), places, shifts)


@rule
def scatter_add(space: Space, step: Instruction, picked: Cells, *indices: Cells) -> Cells:
    (shared,), axes = step.attributes, step.results[0].axes
    places, shifts = _indexing(space, axes, picked.axes, shared, indices)
    picks = space.loops_among(indices[0].axes[shared:])
    cells = zip(*[x.flat for x in np.broadcast_arrays(picked.array, places, shifts)])
    if picks or not all(shift.is_constant for shift in shifts.flat):
        # A store runs over the axes of its place, so the picks are named there, with no stride.
        still = tuple((axis, 0) for axis in picked.axes if picks >> axis & 1)
        pieces = [Piece(x, Place(at.offset, at.strides + still), shift) for x, at, shift in cells]
    else:
        landing: dict[Place, list[Expr]] = {}
        for x, place, shift in cells:
            landing.setdefault(_moved(place, shift)[0], []).append(x)
        pieces = [Piece(space.algebra.add_all(xs, picked.dtype), at) for at, xs in landing.items()]
    contents = Contents(space.algebra, picked.dtype, space.size(axes), pieces)
    return space.read(contents.read, axes, picked.dtype)


@rule
def scatter(
    space: Space, step: Instruction, table: Cells, picked: Cells, *indices: Cells
) -> np.ndarray:
    """One selection over the whole table for each pick, so planning allows only a few."""
    (shared,), picks = step.attributes, range(step.attributes[0], len(indices[0].axes))
    _indexing(space, table.axes, picked.axes, shared, indices)
    values = space.unrolled(picked, picks).array
    wanted = [space.unrolled(index, picks).array for index in indices]
    result, front = table.array, (slice(None),) * shared
    for pick in np.ndindex(*wanted[0].shape[shared:]):
        hit = filled(space.algebra.const(True, BOOL), 0)
        for axis, index in zip(table.axes[shared:], wanted):
            at = index[(*front, *pick, ..., *[None] * (len(table.axes) - shared))]
            hit = each(_also_hits, hit, at, space.positions(axis, table.axes), space.extent(axis))
        new = values[(*front, *pick, *[None] * len(indices), ...)]
        result = each(Expr.where, hit, new, result)
    return result


def _also_hits(so_far: Expr, index: Expr, position: Expr, length: int) -> Expr:
    return so_far & (index < 0).where(index + length, index).apply(EQ, position)


@rule
def check(space: Space, step: Instruction, x: Cells) -> tuple[()]:
    space.algebra.faults += [cell.apply(step.attributes[0], 0) for cell in x.array.flat]
    return ()
