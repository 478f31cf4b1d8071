"""Scalarization rules for matrix factorisations and solves, with one matrix in each lane.

Small matrices are unrolled into expressions, and pivot by selects since the lanes cannot branch.
Larger ones become `ROUTINE`s, which `llvm/factorisations.py` writes as loops. Equal expressions are
shared, so a determinant, an inverse and a solve of one matrix factorise it once.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.backends.native.kernel_ir import I32, Instruction
from plait.backends.native.scalarize import elementary
from plait.backends.native.scalarize.accesses import AffineAccess, load
from plait.backends.native.scalarize.buffers import BufferContents
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import EQ, ROUTINE, SQRT, Routine, RoutineData
from plait.backends.native.scalarize.pieces import Piece
from plait.backends.native.scalarize.registry import Function, SizeLimit, scalarizes
from plait.backends.native.scalarize.rules import is_float
from plait.backends.native.scalarize.stacks import run_routine, stacked, unstacked
from plait.backends.native.scalarize.substitution import SubstitutionRoutine
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor, map_elements
from plait.ir import Node
from plait.ir.sizes import hint
from plait.ops import linalg
from plait.ops.base import Primitive
from plait.ops.cofactors import Cofactors

LARGEST_UNROLLED = 8
_LARGEST_LOOPED = 48

ExprMatrix = list[list[Expr]]


class _LuFactors(NamedTuple):
    """`lu` holds both triangular factors. `permute` reorders a matrix's rows as pivoting did."""

    lu: ExprMatrix
    sign: Expr  # of the permutation
    permute: Callable[[ExprMatrix], ExprMatrix]
    swaps: Sequence[tuple[Expr, int, int]] = ()  # (whether swapped, row, row), if unrolled


def _matrix_rule(
    op: type[Primitive], largest: int = _LARGEST_LOOPED
) -> Callable[[Function], Function]:
    """Like `scalarizes`, for floating-point matrices of up to `largest` columns."""

    def columns(node: Node) -> int:
        return max(hint(x.shape[-1]) for x in node.inputs)

    return scalarizes(
        op,
        attributes=lambda op: tuple(op.attributes().values()),
        applies=is_float,
        limit=SizeLimit(columns, largest, "LAPACK is faster on matrices this large"),
    )


def _buffer(a: ExprMatrix) -> Expr:
    """Return a varying buffer that holds the matrix in row-major order."""
    exprs = [x for row in a for x in row]
    first = exprs[0]
    pieces = [Piece(x, AffineAccess(i)) for i, x in enumerate(exprs)]
    return BufferContents(first.builder, first.dtype, len(exprs), pieces).buffer(varying=True)


def _routine(routine: RoutineData | SubstitutionRoutine, *buffers: Expr) -> Expr:
    return buffers[0].builder.intern(ROUTINE, buffers, buffers[0].dtype, routine, 0)


def _matrix(buffer: Expr, rows: int, columns: int) -> ExprMatrix:
    return [
        [load(buffer, AffineAccess(i * columns + j)) for j in range(columns)] for i in range(rows)
    ]


def _is_looped(*matrices: ExprMatrix) -> bool:
    """Return whether to use a routine: the matrices are large, varying, and in no loop."""
    exprs = [x for a in matrices for row in a for x in row]
    is_large = len(matrices[0]) > LARGEST_UNROLLED
    return is_large and any(x.varying for x in exprs) and not any(x.axes for x in exprs)


def _exchanged(test: Expr, a: list[Expr], b: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Return the two rows, swapped where `test` is true."""
    return [test.where(y, x) for x, y in zip(a, b)], [test.where(x, y) for x, y in zip(a, b)]


def _factorise(a: ExprMatrix) -> _LuFactors:
    """Return the LU factorisation with partial pivoting."""
    n = len(a)
    if _is_looped(a):
        # The result holds the factors, each step's pivot row, and the permutation's sign.
        lu = _routine(RoutineData(Routine.LU, n * n + n + 1, n), _buffer(a))

        def permute_looped(b: ExprMatrix) -> ExprMatrix:
            m = len(b[0])
            return _matrix(
                _routine(RoutineData(Routine.PERMUTE, n * m, n, m), lu, _buffer(b)), n, m
            )

        return _LuFactors(_matrix(lu, n, n), load(lu, AffineAccess(n * n + n)), permute_looped)

    a, sign, swaps = list(a), a[0][0].like(1), []
    for k in range(n - 1):
        for i in range(k + 1, n):
            is_larger = abs(a[i][k]) > abs(a[k][k])
            a[k], a[i] = _exchanged(is_larger, a[k], a[i])
            sign = is_larger.where(-sign, sign)
            swaps.append((is_larger, k, i))
        # The column below a zero pivot is zero too. Dividing would turn a determinant of 0 to NaN.
        pivot = a[k][k].apply(EQ, 0).where(1, a[k][k])
        for i in range(k + 1, n):
            factor = a[i][k] / pivot
            rest = [x - factor * y for x, y in zip(a[i][k + 1 :], a[k][k + 1 :])]
            a[i] = [*a[i][:k], factor, *rest]

    return _LuFactors(a, sign, functools.partial(_swapped, swaps), swaps)


def _swapped(swaps: Sequence[tuple[Expr, int, int]], b: ExprMatrix) -> ExprMatrix:
    b = list(b)
    for test, k, i in swaps:
        b[k], b[i] = _exchanged(test, b[k], b[i])
    return b


def _substitute(a: ExprMatrix, b: ExprMatrix, upper: bool, unit_diagonal: bool) -> ExprMatrix:
    """Solve `a @ x = b` for `x`, using only the upper or the lower triangle of `a`."""
    n, m = len(b), len(b[0])
    if _is_looped(a, b):
        routine = SubstitutionRoutine(1, n, m, upper, unit_diagonal)
        return _matrix(_routine(routine, _buffer(a), _buffer(b)), n, m)
    x, order = list(b), list(range(n))[:: -1 if upper else 1]
    for done, k in enumerate(order, 1):
        if not unit_diagonal:
            x[k] = [y * (1 / a[k][k]) if m > 1 else y / a[k][k] for y in x[k]]
        for i in order[done:]:
            x[i] = [y - a[i][k] * z for y, z in zip(x[i], x[k])]
    return x


def _first_failure(failures: list[Expr]) -> Expr:
    """Return LAPACK's `info`: the position of the first failure, counted from 1, or else 0."""
    info = failures[0].builder.const(0, I32)
    for k in reversed(range(len(failures))):
        info = failures[k].where(k + 1, info)
    return info


def _transposed(a: ExprMatrix) -> ExprMatrix:
    return [list(column) for column in zip(*a)]


def _diagonal(a: ExprMatrix) -> list[Expr]:
    return [row[k] for k, row in enumerate(a)]


def _solve(a: ExprMatrix, b: ExprMatrix) -> tuple[ExprMatrix, Expr]:
    """Return the solution of `a @ x = b`, and LAPACK's `info`."""
    lu, _, permute, _ = _factorise(a)
    x = _substitute(lu, _substitute(lu, permute(b), False, True), True, False)
    return x, _first_failure([pivot.apply(EQ, 0) for pivot in _diagonal(lu)])


def for_each_matrix(
    space: IndexSpace,
    instruction: Instruction,
    operands: tuple[ScalarizedTensor, ...],
    function: Callable[..., tuple[Any, ...]],
) -> tuple[ScalarizedTensor, ...]:
    """Map `function`, from matrices to a tuple of matrices and numbers, over leading axes."""
    rank = len(operands[0].axes)
    is_large = space.extent(operands[0].axes[-1]) > LARGEST_UNROLLED
    operands = tuple(space.unrolled(x, range(0 if is_large else rank - 2, rank)) for x in operands)
    model = operands[-1]
    ranks = [len(result.axes) for result in instruction.results]
    arrays = [np.empty(model.array.shape[:rank], object) for rank in ranks]
    for at in np.ndindex(*model.array.shape[:-2]):
        for array, result in zip(arrays, function(*[x.array[at].tolist() for x in operands])):
            array[at] = result
    return tuple(
        ScalarizedTensor(array, model.axes[: array.ndim], result.dtype)
        for array, result in zip(arrays, instruction.results)
    )


@_matrix_rule(linalg.Slogdet)
def scalarize_slogdet(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    def function(a: ExprMatrix) -> tuple[Expr, Expr]:
        lu, sign, *_ = _factorise(a)
        signs = map(elementary.GENERAL["sign"], _diagonal(lu))
        logs = [elementary.log(abs(pivot)) for pivot in _diagonal(lu)]
        return functools.reduce(operator.mul, signs, sign), functools.reduce(operator.add, logs)

    return for_each_matrix(space, instruction, (a,), function)


@_matrix_rule(linalg.Det)
def scalarize_det(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    def function(a: ExprMatrix) -> tuple[Expr]:
        lu, sign, *_ = _factorise(a)
        return (functools.reduce(operator.mul, _diagonal(lu), sign),)

    return for_each_matrix(space, instruction, (a,), function)


@_matrix_rule(Cofactors, LARGEST_UNROLLED)
def scalarize_cofactors(
    space: IndexSpace, instruction: Instruction, *operands: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    """Return the cofactor matrix, differentiated along each further operand.

    It is found from the minors of the triangular factor. Those have few terms and need no division,
    so singular matrices are no special case.
    """

    def function(a: ExprMatrix, *directions: ExprMatrix) -> tuple[ExprMatrix]:
        (lu, sign, permute, swaps), every = _factorise(a), tuple(range(len(a)))
        eliminated = [_substitute(lu, permute(direction), False, True) for direction in directions]
        builder, dtype = sign.builder, sign.dtype

        @functools.cache
        def minor(rows: tuple[int, ...], columns: tuple[int, ...], pending: frozenset[int]) -> Expr:
            """Return a minor, expanded along its last row and differentiated along `pending`."""
            if len(pending) > len(rows):
                return builder.zero(dtype)
            terms = [] if rows else [sign]
            for position, column in enumerate(columns):
                entries = [(eliminated[i][rows[-1]][column], pending - {i}) for i in pending]
                entries += [(lu[rows[-1]][column], pending)] * (column >= rows[-1])
                rest = rows[:-1], _without(columns, position)
                flip = (-1) ** (len(rows) - 1 + position)
                terms += [entry * minor(*rest, others) * flip for entry, others in entries]
            return builder.add_all(terms, dtype)

        wanted = frozenset(range(len(directions)))
        upper = [
            [minor(_without(every, i), _without(every, j), wanted) * (-1) ** (i + j) for j in every]
            for i in every
        ]
        return (_swapped(swaps[::-1], _substitute(_transposed(lu), upper, True, True)),)

    return for_each_matrix(space, instruction, operands, function)


def _without(numbers: tuple[int, ...], position: int) -> tuple[int, ...]:
    return numbers[:position] + numbers[position + 1 :]


@_matrix_rule(linalg.Inverse)
def scalarize_inverse(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    identity = map_elements(
        lambda x: space.builder.const(x, a.dtype), np.eye(space.extent(a.axes[-1]))
    )
    return for_each_matrix(space, instruction, (a,), lambda a: _solve(a, identity.tolist()))


@_matrix_rule(linalg.Solve)
def scalarize_solve(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor, b: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    return for_each_matrix(space, instruction, (a, b), _solve)


@_matrix_rule(linalg.TriangularSolve)
def scalarize_triangular_solve(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor, b: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    n, columns = map(space.extent, b.axes[-2:])
    if n > LARGEST_UNROLLED:  # no axis is unrolled, so a Jacobian's many systems share their code
        routine = SubstitutionRoutine(space.size(b.axes[:-2]), n, columns, *instruction.attributes)
        x = run_routine(routine, stacked(space, [a], 2), stacked(space, [b], 2))
        return (unstacked(space, x, b.axes, 2),)
    return for_each_matrix(
        space, instruction, (a, b), lambda a, b: (_substitute(a, b, *instruction.attributes),)
    )


@_matrix_rule(linalg.Cholesky)
def scalarize_cholesky(
    space: IndexSpace, instruction: Instruction, a: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    def function(a: ExprMatrix) -> tuple[ExprMatrix, Expr]:
        n = len(a)
        if _is_looped(a):
            a = _matrix(_routine(RoutineData(Routine.CHOLESKY, n * n, n), _buffer(a)), n, n)
        else:
            for k in range(n):
                root = a[k][k] = a[k][k].apply(SQRT)
                for i in range(k + 1, n):
                    a[i][k] /= root
                    for j in range(k + 1, i + 1):
                        a[i][j] -= a[i][k] * a[j][k]
        lower = [[x if j <= i else x.like(0) for j, x in enumerate(row)] for i, row in enumerate(a)]
        return lower, _first_failure([~(root > 0) for root in _diagonal(a)])

    return for_each_matrix(space, instruction, (a,), function)


@_matrix_rule(linalg.CholeskySolve)
def scalarize_cholesky_solve(
    space: IndexSpace, instruction: Instruction, factor: ScalarizedTensor, b: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    def function(lower: ExprMatrix, b: ExprMatrix) -> tuple[ExprMatrix]:
        return (_substitute(_transposed(lower), _substitute(lower, b, False, False), True, False),)

    return for_each_matrix(space, instruction, (factor, b), function)
