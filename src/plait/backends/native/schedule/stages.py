"""The units that a kernel is made of, and what each reads and writes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.backends.native.kernel_ir import BYTES, FLOATS
from plait.backends.native.scalarize.buffers import Place, located, natural
from plait.backends.native.scalarize.expr import Expr, members
from plait.backends.native.scalarize.opcodes import (
    BUFFERS,
    CONSTANTS,
    LOAD,
    MUL,
    REDUCE_SUM,
    REDUCTIONS,
    STANDALONE,
    STORE,
)
from plait.backends.native.target import Target


@dataclass(eq=False)
class Nest:
    """Loops over `outer` and, inside them, over `inner`, which the reductions run along."""

    outer: int
    inner: int
    nodes: list[Expr]
    copies: int  # how many iterations are best interleaved
    kept: set[Expr] = field(default_factory=set)  # those that later units read

    def vector_axis(self, target: Target) -> tuple[int, int] | None:
        """Uniform work has no examples to fill the lanes: the axis that does, and how many."""
        first, axis = self.nodes[0], self.outer.bit_length() - 1
        if first.varying or axis < 0:
            return None
        if any(x.op in (LOAD, STORE) and len(x.args) > 1 for x in self.nodes):
            return None
        width = target.vector_bytes // max(4, *[BYTES[x.dtype] for x in self.nodes])
        return (axis, width) if first.algebra.lengths[axis] >= width else None


class Weights(NamedTuple):
    """A matrix that all examples share, and the strides of the rows that it meets and makes."""

    buffer: Expr
    place: Place
    depth: int  # the summed axis
    column: int
    row_stride: int
    result_stride: int


@dataclass(eq=False)
class Product:
    """Sums that multiply rows by the same weights."""

    weights: Weights
    rows: dict[Expr, Expr]  # for each sum, its varying factor


# An input, a pack, a routine, an outer product or an export is a unit by itself.
Unit = Nest | Product | Expr


def is_leaf(x: Expr) -> bool:
    """Whether `x` is fetched where it is used, and never computed."""
    return x.op in CONSTANTS or (x.op is LOAD and len(x.args) == 1)


def operands(x: Expr) -> tuple[Expr, ...]:
    """The arguments that are values, as opposed to buffers."""
    return x.args[1:] if x.op is LOAD else x.args


def reads(unit: Unit) -> Iterator[Expr]:
    """The buffers and kept values that `unit` takes from memory."""
    if isinstance(unit, Product):
        yield unit.weights.buffer
        yield from (located(row)[0] for row in unit.rows.values())
    elif isinstance(unit, Nest):
        own = set(unit.nodes)
        for node in unit.nodes:
            if node.op is LOAD:
                yield node.args[0]
            for arg in operands(node):
                if arg not in own and not arg.is_constant:
                    yield located(arg)[0]
    elif unit.op in STANDALONE:
        yield from (located(arg)[0] for arg in unit.args)


def writes(unit: Unit, packs: dict[Expr, Expr]) -> Iterable[Expr]:
    if isinstance(unit, Nest):
        return [packs.get(x, x) for x in unit.nodes if x in unit.kept or x in packs]
    if isinstance(unit, Product):
        return unit.rows
    return [unit] if unit.op in BUFFERS else []


def as_product(x: Expr) -> tuple[Weights, Expr] | None:
    """The weights and the row, if `x` is a varying row times a uniform matrix."""
    if (
        x.op is not REDUCE_SUM
        or x.data.bit_count() != 1
        or x.args[0].op is not MUL
        or x.dtype not in FLOATS
    ):
        return None
    matrix, row = sorted(x.args[0].args, key=lambda factor: factor.varying)
    column = matrix.axes & ~row.axes
    if matrix.varying or not row.varying or column.bit_count() != 1:
        return None
    if matrix.axes != column | x.data or not row.axes & x.data:
        return None
    (depth,), (across,) = members(x.data), members(column)
    strides = dict(located(row)[1].strides)[depth], dict(natural(x).strides)[across]
    return Weights(*located(matrix), depth, across, *strides), row


def space_of(x: Expr) -> int:
    return x.axes | x.data if x.op in REDUCTIONS else x.axes
