"""The stages that a scheduled kernel consists of, and what each reads and writes.

Each stage becomes one LLVM function. Values pass from one stage to another through memory.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.backends.native.kernel_ir import BYTES, FLOATS
from plait.backends.native.scalarize.accesses import AffineAccess, buffer_and_access, dense_access
from plait.backends.native.scalarize.expr import Expr, split_scale
from plait.backends.native.scalarize.opcodes import (
    BUFFERS,
    CONSTANTS,
    LOAD,
    MUL,
    OUTER_OUTPUT,
    REDUCE_SUM,
    REDUCTIONS,
    STANDALONE,
    STORE,
)
from plait.backends.native.target import Target

# With fewer rows or columns, a varying matrix is better multiplied in a loop nest, which can
# compute it on the way.
_LEAST_REUSE = 4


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
        if first.varying or axis < 0 or target.is_gpu:
            return None
        if any(x.op in (LOAD, STORE) and len(x.args) > 1 for x in self.nodes):
            return None
        width = target.vector_bytes // max(4, *[BYTES[x.dtype] for x in self.nodes])
        return (axis, width) if first.builder.lengths[axis] >= width else None


class MatmulWeights(NamedTuple):
    """The matrix of a matmul, and the strides of the rows that go in and come out.

    If `access` has further axes, it is a stack of matrices, and each has rows of its own.
    """

    buffer: Expr
    access: AffineAccess
    summed_axis: int
    column_axis: int
    row_stride: int  # along the summed axis
    result_stride: int  # along the column axis

    @property
    def columns(self) -> int:
        return self.buffer.builder.lengths[self.column_axis]


@dataclass(eq=False)
class Matmul:
    """Sums that each multiply a varying row by the same matrix."""

    weights: MatmulWeights
    rows: dict[Expr, Expr]  # for each sum, its varying factor


# An `Expr` is a stage by itself if its opcode is INPUT, ALLOCATION or one of STANDALONE.
Stage = LoopNest | Matmul | Expr


def is_leaf(x: Expr) -> bool:
    """Return whether `x` is a constant or an affine load, which each user fetches for itself."""
    return x.op in CONSTANTS or (x.op is LOAD and len(x.args) == 1)


def operands(x: Expr) -> tuple[Expr, ...]:
    """Return the arguments of `x`, without the buffer of a load.

    An `OUTER_OUTPUT` applies the scales of its factors itself, so they are left out too.
    """
    if x.op is OUTER_OUTPUT:
        return tuple(split_scale(arg)[1] for arg in x.args)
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
        yield from (buffer_and_access(arg)[0] for arg in operands(stage))


def writes(stage: Stage, allocations: dict[Expr, Expr]) -> Iterable[Expr]:
    """Return what `stage` writes to memory. `allocations` maps each store to its allocation."""
    if isinstance(stage, LoopNest):
        return [
            allocations.get(x, x) for x in stage.nodes if x in stage.live_out or x in allocations
        ]
    if isinstance(stage, Matmul):
        return stage.rows
    return [stage] if stage.op in BUFFERS else []


def _matmul_forms(x: Expr) -> Iterator[tuple[MatmulWeights, Expr]]:
    """Yield each way to read `x` as a varying row times a matrix: the matrix, and the row."""
    if x.op is not REDUCE_SUM or x.data.bit_count() != 1 or x.dtype not in FLOATS:
        return
    factors = x.args[0].args
    if x.args[0].op is not MUL or not factors[0].axes & factors[1].axes & x.data:
        return
    for matrix, row in factors, factors[::-1]:
        if row.varying and (own := matrix.axes & ~row.axes):
            summed, column = x.data.bit_length() - 1, own.bit_length() - 1
            strides = (
                dict(buffer_and_access(row)[1].strides)[summed],
                dict(dense_access(x).strides)[column],
            )
            yield MatmulWeights(*buffer_and_access(matrix), summed, column, *strides), row


def match_matmul(x: Expr) -> tuple[MatmulWeights, Expr] | None:
    """Return the weights and the row if `x` is a varying row times one uniform matrix, or None."""
    for weights, row in _matmul_forms(x):
        if not weights.buffer.varying and weights.access.axes.bit_count() == 2:
            return weights, row
    return None


def matmuls_among(expressions: Iterable[Expr]) -> list[Matmul]:
    """Return the stages that compute those `expressions` that are matrix products.

    Of two varying factors, the matrix is preferably one that is contiguous along the sum, since
    it is streamed from L2, and then the one that more sums share.
    """
    forms = {x: found for x in expressions if (found := list(_matmul_forms(x)))}
    sums: Counter[MatmulWeights] = Counter()
    rows: Counter[MatmulWeights] = Counter()
    for x, found in forms.items():
        for weights, row in found:
            sums[weights] += 1
            rows[weights] += x.builder.volume(row.axes & ~weights.access.axes)

    def is_reused(weights: MatmulWeights) -> bool:
        return not weights.buffer.varying or min(rows[weights], weights.columns) >= _LEAST_REUSE

    def merit(form: tuple[MatmulWeights, Expr]) -> tuple[bool, int, int]:
        weights = form[0]
        is_contiguous = dict(weights.access.strides)[weights.summed_axis] == 1
        return is_contiguous, sums[weights], -weights.result_stride

    matmuls: dict[MatmulWeights, Matmul] = {}
    for x, found in forms.items():
        if suitable := [form for form in found if is_reused(form[0])]:
            weights, row = max(suitable, key=merit)
            matmuls.setdefault(weights, Matmul(weights, {})).rows[x] = row
    return list(matmuls.values())


def iteration_domain(x: Expr) -> int:
    """Return the axes to loop over to compute `x`: its own, and any that it reduces."""
    return x.axes | x.data if x.op in REDUCTIONS else x.axes
