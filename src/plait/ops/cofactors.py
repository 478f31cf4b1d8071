"""The derivatives of the determinant, computed so that they are finite for singular matrices too.

The first derivative is the cofactor matrix. `Cofactors` also computes that matrix's directional
derivatives of any order. So its derivative is again a `Cofactors`, and no division by `det` is ever
differentiated.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Groups, Primitive, Tangent, is_linear
from plait.ops.constants import full, positions, zeros
from plait.ops.pointwise import add_all, bitwise_and, conj, eq, where
from plait.ops.precision import at_full_precision
from plait.ops.slicing import concat, narrow

# Up to this size the Laplace expansion is as fast as a factorisation, and needs no separate path
# for singular matrices.
_LARGEST_EXPANDED = 4
# A matrix is treated as singular if cancellation could lose more than this fraction of the digits.
_MOST_DIGITS_LOST = 0.4


def cofactors(a: Value) -> Value:
    """Return the cofactor matrix of each matrix in `a`, which is the gradient of `det`."""
    return _expanded(a) if 0 < a.shape[-1] <= _LARGEST_EXPANDED else Cofactors()(a)


def _expanded(a: Value) -> Value:
    """Return the cofactors by Laplace expansion, computing all minors at once from slices.

    The minor of `(i, j)` is taken over the rows after `i` and the columns after `j`, cyclically.
    """
    size = a.shape[-1]
    tiled = concat([a, a], -1)
    tiled = concat([tiled, tiled], -2)

    def minor(row: int, columns: Sequence[int]) -> Value:
        result = zeros(a.type) if columns else full(a.type, 1)
        for place, column in enumerate(columns):
            entry = narrow(narrow(tiled, -2, row, size), -1, column, size)
            term = entry * minor(row + 1, [other for other in columns if other != column])
            result = result - term if place % 2 else result + term
        return result

    minors = minor(1, range(1, size))
    if size % 2:  # rotating an odd number of rows is an even permutation
        return minors
    parity = bitwise_and(positions(a.type, -2) + positions(a.type, -1), 1)
    return where(eq(parity, 0), minors, -minors)


@dataclass(frozen=True)
class Cofactors(Primitive):
    """The cofactor matrix of `a`, differentiated once along each of the `directions`.

    Contracted with one more direction, it is a derivative of `det`, and so is symmetric in all the
    directions. The transpose rule relies on that. Well-conditioned matrices use a formula with the
    inverse, and the others a slower one that holds at any rank.
    """

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, a: Type, *directions: Type) -> Type:
        assert all(direction == a for direction in directions), (a, directions)
        return a

    def axes(self, *inputs: Type) -> AxisLabels:
        labels = [*range(inputs[0].ndim - 2), "row", "column"]
        return AxisLabels([labels] * len(inputs), [labels], ("row", "column"))

    def linear_in(self, *inputs: Type) -> Groups:
        return tuple((i,) for i in range(1, len(inputs)))

    def may_raise(self, *inputs: Type) -> bool:
        return False

    @at_full_precision
    def run(self, a: Tensor, *directions: Tensor) -> Tensor:
        if a.is_meta or a.numel() == 0 or len(directions) >= a.shape[-1]:
            return torch.zeros_like(a)
        shape, values_hidden = a.shape, _torch.are_values_hidden() or _torch.is_capturing()
        # `vmap` over directions broadcasts the matrix. Undo that, to factorise it only once.
        a, *views = (x if values_hidden else _without_repeats(x) for x in (a, *directions))
        determinant, inverse = _determinant_and_inverse(a)
        result = _by_inverse(determinant, inverse, views)

        limits, largest = torch.finfo(a.dtype), inverse.abs().amax((-2, -1))
        loss = (a.abs().amax((-2, -1)) * largest) ** len(directions)
        is_regular = largest.isfinite() & (loss < limits.eps**-_MOST_DIGITS_LOST)
        is_regular &= (determinant.abs() > limits.tiny) & determinant.isfinite()
        is_singular = ~is_regular & a.isfinite().all(-1).all(-1)
        if values_hidden:  # no branching on data is possible, so compute both formulas and select
            mask, stack = is_singular[..., None, None], (-1, *shape[-2:])
            matrices, *picked = (x.reshape(stack) for x in (a.where(mask, 0), *views))
            exact = _by_pivots(matrices, slice(None), picked)
            result = exact.view(shape).where(mask, result)
        elif is_singular.any():
            chosen = is_singular.expand(result.shape[:-2])
            matrix_index = (
                is_singular.flatten().cumsum(0).view_as(is_singular).expand_as(chosen)[chosen]
            )
            picked = [view.expand_as(result)[chosen] for view in views]
            result[chosen] = _by_pivots(a[is_singular], matrix_index - 1, picked)
        return result.expand(shape).contiguous()

    def batch(self, *inputs: Value) -> Value:
        return self(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        terms = [t and self(*inputs[:i], t, *inputs[i + 1 :]) for i, t in enumerate(tangents) if i]
        return add_all([tangents[0] and self(*inputs, tangents[0]), *terms])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        cotangent = conj(self(*[conj(cotangents[0]) if is_linear(x) else x for x in inputs]))
        return [cotangent if is_linear(x) else None for x in inputs]


def _without_repeats(x: Tensor) -> Tensor:
    """Return `x` with each broadcast (stride 0) batch axis cut to length 1."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride()[:-2])]


def _determinant_and_inverse(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return both from one LU factorisation, so a tiny pivot's error cancels in their product."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    diagonal = factors.diagonal(0, -2, -1)
    is_in_place = pivots == torch.arange(1, a.shape[-1] + 1, device=a.device)
    determinant = torch.where(is_in_place, diagonal, -diagonal).prod(-1)
    return determinant, torch.linalg.lu_solve(factors, pivots, identity.expand_as(a))


def _by_inverse(determinant: Tensor, inverse: Tensor, directions: Sequence[Tensor]) -> Tensor:
    """Compute `Cofactors` for invertible matrices.

    It differentiates `adjugate @ a = det * I` along each subset of the directions, smallest first.
    """
    adjugates: dict[tuple[int, ...], Tensor] = {(): determinant[..., None, None] * inverse}
    ratios = [direction @ inverse for direction in directions]
    for count in range(1, len(directions) + 1):
        for subset in itertools.combinations(range(len(directions)), count):
            change = (adjugates[subset[1:]].mT * directions[subset[0]]).sum((-2, -1), keepdim=True)
            terms = [adjugates[tuple(j for j in subset if j != i)] @ ratios[i] for i in subset]
            adjugates[subset] = change * inverse - functools.reduce(torch.add, terms)
    return adjugates[tuple(range(len(directions)))].mT


def _diagonalised(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Diagonalise a stack of matrices by Gaussian elimination with complete pivoting.

    Returns `left`, the diagonal of `left @ a @ right`, `right`, and `det(left @ right)`. Unlike an
    SVD, this keeps the relative accuracy of a tiny row or column.
    """
    size = a.shape[-1]
    identity = torch.eye(size, dtype=a.dtype, device=a.device).expand_as(a)
    # The two identity blocks accumulate the row operations and the column operations.
    work = torch.cat([torch.cat([a, identity], 2), torch.cat([identity, 0 * identity], 2)], 1)
    places, sign = torch.arange(2 * size, device=a.device), a.new_ones(len(a), 1)
    for k in range(size - 1):
        largest = work[:, k:size, k:size].abs().flatten(1).argmax(1, keepdim=True)
        for dim, chosen in (1, k + largest // (size - k)), (2, k + largest % (size - k)):
            order = torch.where(places == k, chosen, torch.where(places == chosen, k, places))
            work = work.gather(dim, order.unsqueeze(3 - dim).expand_as(work))
            sign = torch.where(chosen == k, sign, -sign)
        pivot, is_later = work[:, k, k, None], (k < places) & (places < size)
        pivot = pivot.where(pivot != 0, 1)  # a zero pivot means that the remaining block is zero
        work = work - (work[:, :, k].where(is_later, 0) / pivot)[:, :, None] * work[:, k, None]
        work = work - work[:, :, k, None] * (work[:, k].where(is_later, 0) / pivot)[:, None]
    return work[:, :size, size:], work.diagonal(0, 1, 2)[:, :size], work[:, size:, :size], sign


def _by_pivots(a: Tensor, matrix_index: Tensor | slice, directions: Sequence[Tensor]) -> Tensor:
    """Compute `Cofactors` at any rank, as a polynomial in the bases where `a` is diagonal.

    `a[matrix_index]` has a matrix for each row of the directions. In those bases, a term of the
    derivative picks a distinct row for each direction and one for the result, permutes their
    columns, and multiplies by the pivots of the remaining rows.
    """
    left, values, right, signs = _diagonalised(a)
    size, count = a.shape[-1], len(directions) + 1
    rows = torch.stack(torch.meshgrid([torch.arange(size, device=a.device)] * count, indexing="ij"))
    weights = signs.view(-1, *[1] * count)
    for i, value in enumerate(values.mT):
        uses = (rows == i).sum(0)
        weights = weights * torch.where(uses == 0, value.reshape(-1, *[1] * count), uses == 1)
    left, right, weights = left[matrix_index], right[matrix_index], weights[matrix_index]
    transformed = [left @ direction @ right for direction in directions]
    result = left.new_zeros(left.shape)
    for columns in itertools.permutations(range(count)):
        operands: list[Any] = [weights, [..., *range(count)]]
        for row, direction in enumerate(transformed, 1):
            operands += [direction, [..., row, columns[row]]]
        sign = (-1) ** sum(i > j for i, j in itertools.combinations(columns, 2))
        target = result if columns[0] else result.diagonal(0, -2, -1)
        target.add_(torch.einsum(*operands, [..., *sorted({0, columns[0]})]), alpha=sign)
    return left.mT @ result @ right.mT
