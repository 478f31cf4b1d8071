"""The stages that a scheduled kernel consists of, and what each reads and writes.

Each stage becomes one LLVM function. Values pass from one stage to another through memory.
"""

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
    """Loops over the axes `outer` and, inside them, over the reduced axes `inner` (bit sets).

    `nodes` is the body, in order. With no axes, it is straight-line code.
    """

    outer: int
    inner: int
    nodes: list[Expr]
    interleave: int  # how many iterations to unroll and interleave
    live_out: set[Expr] = field(default_factory=set)  # the nodes that later stages read

    def vector_axis(self, target: Target) -> tuple[int, int] | None:
        """Return the axis along which to vectorize a uniform nest and the width, or None.

        A varying nest gives None, since its lanes hold examples.
        """
        first, axis = self.nodes[0], self.outer.bit_length() - 1
        if first.varying or axis < 0:
            return None
        if any(x.op in (LOAD, STORE) and len(x.args) > 1 for x in self.nodes):
            return None
        width = target.vector_bytes // max(4, *[BYTES[x.dtype] for x in self.nodes])
        return (axis, width) if first.builder.lengths[axis] >= width else None


class MatmulWeights(NamedTuple):
    """The uniform matrix of a matmul, and the strides of the rows that go in and come out."""

    buffer: Expr
    access: AffineAccess
    summed_axis: int
    column_axis: int
    row_stride: int  # along the summed axis
    result_stride: int  # along the column axis


@dataclass(eq=False)
class Matmul:
    """Sums that each multiply a varying row by the same uniform matrix."""

    weights: MatmulWeights
    rows: dict[Expr, Expr]  # for each sum, its varying factor


# An `Expr` is a stage by itself if its opcode is INPUT, ALLOCATION or one of STANDALONE.
Stage = LoopNest | Matmul | Expr


def is_leaf(x: Expr) -> bool:
    """Return whether `x` is a constant or an affine load, which each user fetches for itself."""
    return x.op in CONSTANTS or (x.op is LOAD and len(x.args) == 1)


def operands(x: Expr) -> tuple[Expr, ...]:
    """Return the arguments of `x`, without the buffer of a load."""
    return x.args[1:] if x.op is LOAD else x.args


def reads(stage: Stage) -> Iterator[Expr]:
    """Yield the buffers, and the values of other stages, that `stage` reads from memory."""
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
    """Return what `stage` writes to memory. `allocations` maps each store to its allocation."""
    if isinstance(stage, LoopNest):
        return [
            allocations.get(x, x) for x in stage.nodes if x in stage.live_out or x in allocations
        ]
    if isinstance(stage, Matmul):
        return stage.rows
    return [stage] if stage.op in BUFFERS else []


def match_matmul(x: Expr) -> tuple[MatmulWeights, Expr] | None:
    """Return the weights and the row if `x` is a varying row times a uniform matrix, else None."""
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
    """Return the axes to loop over to compute `x`: its own, and any that it reduces."""
    return x.axes | x.data if x.op in REDUCTIONS else x.axes
