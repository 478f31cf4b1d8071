"""Determinants, inverses and solves of small complex matrices, by unrolled Gaussian elimination.

They use only ops that `complexes` can expand. Equal nodes are shared, so a determinant, an inverse
and a solve of one matrix factorise it once.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from plait.ir import Op, Value
from plait.ops import linalg
from plait.ops import pointwise as p
from plait.ops.constants import full, positions
from plait.ops.contraction import matmul
from plait.ops.layout import broadcast_new_dims, expand, reduce_sum, reshape
from plait.ops.reductions import ArgExtremum
from plait.ops.slicing import concat, select, split

LARGEST = 8


class _EliminationStep(NamedTuple):
    """The elimination of one column. The pivot's row is swapped with the first remaining row."""

    chosen: Value  # the pivot's row, counted from the first remaining row
    pivot: Value
    beside: Value  # the rest of its row
    multipliers: Value  # a column


def _pivoted(rows: Value, chosen: Value) -> tuple[Value, Value]:
    """Return the chosen row, and the other rows with the first in the chosen one's place."""
    counts = [1, rows.shape[-2] - 1]
    mask = p.eq(
        positions(rows.type, -2),
        broadcast_new_dims(chosen, rows.shape, (rows.ndim - 2, rows.ndim - 1)),
    )
    first = split(rows, -2, counts)[0]
    row = reshape(reduce_sum(p.keep_where(mask, rows), [-2]), first.shape)
    return row, split(p.where(mask, expand(first, rows.shape), rows), -2, counts)[1]


def _eliminate(a: Value) -> list[_EliminationStep]:
    steps = []
    for rest in reversed(range(a.shape[-1])):
        column = select(a, -1, 0)
        size = p.absolute(p.real(column)) + p.absolute(p.imag_part(column))
        chosen = ArgExtremum(size.ndim - 1, True)(size)
        row, others = _pivoted(a, chosen)
        (pivot, beside), (below, a) = split(row, -1, [1, rest]), split(others, -1, [1, rest])
        # The column below a zero pivot is zero too. Dividing would turn a determinant of 0 to NaN.
        multipliers = below * expand(1 / p.where(p.eq(pivot, 0), 1, pivot), below.shape)
        steps.append(_EliminationStep(chosen, reshape(pivot, chosen.shape), beside, multipliers))
        a = a - matmul(multipliers, beside)
    return steps


def _signed_pivots(a: Value) -> list[Value]:
    return [p.where(p.eq(chosen, 0), pivot, -pivot) for chosen, pivot, *_ in _eliminate(a)]


def _det(a: Value) -> Sequence[Value]:
    return [functools.reduce(operator.mul, _signed_pivots(a))]


def _slogdet(a: Value) -> Sequence[Value]:
    pivots = _signed_pivots(a)
    sign = functools.reduce(operator.mul, map(p.sign, pivots))
    return sign, functools.reduce(operator.add, [p.log(p.absolute(x)) for x in pivots])


def _solve(a: Value, b: Value) -> Sequence[Value]:
    steps, rows = _eliminate(a), []
    for step in steps:
        row, b = _pivoted(b, step.chosen)
        rows.append(row)
        b = b - matmul(step.multipliers, row)
    solved: list[Value] = []
    info = full(steps[0].chosen.type.with_dtype(torch.int32), 0)
    for number, (step, row) in reversed(list(enumerate(zip(steps, rows), 1))):
        row = row - matmul(step.beside, concat(solved, -2)) if solved else row
        solved.insert(
            0, row * broadcast_new_dims(1 / step.pivot, row.shape, (row.ndim - 2, row.ndim - 1))
        )
        info = p.where(p.eq(step.pivot, 0), number, info)
    return concat(solved, -2), info


def _inverse(a: Value) -> Sequence[Value]:
    return _solve(a, p.identity_matrices(a.type))


DEFINITIONS: dict[type[Op], Callable[..., Sequence[Value]]] = {
    linalg.Det: _det,
    linalg.Slogdet: _slogdet,
    linalg.Solve: _solve,
    linalg.Inverse: _inverse,
}
