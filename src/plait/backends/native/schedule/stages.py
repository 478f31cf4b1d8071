"""The units that a kernel is made of, and what each reads and writes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.backends.native.kernel_ir import BYTES, FLOATS
from plait.backends.native.scalarize.accesses import AffineAccess, buffer_and_access, dense_access
from plait.backends.native.scalarize.expr import Expr, axes_in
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
class LoopNest:
    """Loops over `outer` and, inside them, over `inner`, which the reductions run along."""

    outer: int
    inner: int
    nodes: list[Expr]
    interleave: int  # how many iterations are best interleaved
    live_out: set[Expr] = field(default_factory=set)  # those that later units read

    def vector_axis(self, target: Target) -> tuple[int, int] | None:
        """Uniform work has no examples to fill the lanes: the axis that does, and how many."""
        first, axis = self.nodes[0], self.outer.bit_length() - 1
        if first.varying or axis < 0:
            return None
        if any(x.op in (LOAD, STORE) and len(x.args) > 1 for x in self.nodes):
            return None
        width = target.vector_bytes // max(4, *[BYTES[x.dtype] for x in self.nodes])
        return (axis, width) if first.builder.lengths[axis] >= width else None


class MatmulWeights(NamedTuple):
    """A matrix that all examples share, and the strides of the rows that it meets and makes."""

    buffer: Expr
    access: AffineAccess
    summed_axis: int  # the summed axis
    column_axis: int
    row_stride: int
    result_stride: int


@dataclass(eq=False)
class Matmul:
    """Sums that multiply rows by the same weights."""

    weights: MatmulWeights
    rows: dict[Expr, Expr]  # for each sum, its varying factor


# An input, a pack, a routine, an outer product or an export is a unit by itself.
Stage = LoopNest | Matmul | Expr


def is_leaf(x: Expr) -> bool:
    """Whether `x` is fetched where it is used, and never computed."""
    return x.op in CONSTANTS or (x.op is LOAD and len(x.args) == 1)


def operands(x: Expr) -> tuple[Expr, ...]:
    """The arguments that are values, as opposed to buffers."""
    return x.args[1:] if x.op is LOAD else x.args


def reads(stage: Stage) -> Iterator[Expr]:
    """The buffers and kept values that `unit` takes from memory."""
    if isinstance(stage, Matmul):
        yield stage.weights.buffer
        yield from (buffer_and_access(row)[0] for row in stage.rows.values())
    elif isinstance(stage, LoopNest):
        own = set(stage.nodes)
        for node in stage.nodes:
            if node.op is LOAD:
                yield node.args[0]
            for arg in operands(node):
                if arg not in own and not arg.is_constant:
                    yield buffer_and_access(arg)[0]
    elif stage.op in STANDALONE:
        yield from (buffer_and_access(arg)[0] for arg in stage.args)


def writes(stage: Stage, allocations: dict[Expr, Expr]) -> Iterable[Expr]:
    if isinstance(stage, LoopNest):
        return [
            allocations.get(x, x) for x in stage.nodes if x in stage.live_out or x in allocations
        ]
    if isinstance(stage, Matmul):
        return stage.rows
    return [stage] if stage.op in BUFFERS else []


def match_matmul(x: Expr) -> tuple[MatmulWeights, Expr] | None:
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
    (summed_axis,), (column_axis,) = axes_in(x.data), axes_in(column)
    strides = (
        dict(buffer_and_access(row)[1].strides)[summed_axis],
        dict(dense_access(x).strides)[column_axis],
    )
    return MatmulWeights(*buffer_and_access(matrix), summed_axis, column_axis, *strides), row


def iteration_domain(x: Expr) -> int:
    return x.axes | x.data if x.op in REDUCTIONS else x.axes
