"""The derivatives of the determinant, which are finite at every rank and every order.

The first derivative is the matrix of cofactors. `Cofactors` also gives each of that matrix's own
derivatives, so the family is closed, and no derivative is ever taken of a division by `det`.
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
from plait.ops.slicing import concat, narrow

# Up to this size a polynomial is as quick as a factorisation, and needs no second path.
_LARGEST_EXPANDED = 4
# The share of the digits that cancellation may cost before a matrix counts as singular.
_MOST_DIGITS_LOST = 0.4


def cofactors(a: Value) -> Value:
    """The gradient of `det`."""
    return _expanded(a) if 0 < a.shape[-1] <= _LARGEST_EXPANDED else Cofactors()(a)


def _expanded(a: Value) -> Value:
    """All the minors at once. That of `(i, j)` is made of the rows and columns that follow it."""
    size = a.shape[-1]
    twice = concat([a, a], -1)
    twice = concat([twice, twice], -2)

    def minor(row: int, columns: Sequence[int]) -> Value:
        result = zeros(a.type) if columns else full(a.type, 1)
        for place, column in enumerate(columns):
            entry = narrow(narrow(twice, -2, row, size), -1, column, size)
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
    """The cofactors of `a`, differentiated along each of the `directions`.

    Contracted with one more direction, it is symmetric in all of them.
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

    def run(self, a: Tensor, *directions: Tensor) -> Tensor:
        if a.is_meta or a.numel() == 0 or len(directions) >= a.shape[-1]:
            return torch.zeros_like(a)
        shape, is_blind = a.shape, _torch.are_values_hidden()
        # Mapping over directions repeats the matrix, and one factorisation will do for all.
        a, *views = (x if is_blind else _without_repeats(x) for x in (a, *directions))
        determinant, inverse = _determinant_and_inverse(a)
        result = _by_inverse(determinant, inverse, views)

        limits, largest = torch.finfo(a.dtype), inverse.abs().amax((-2, -1))
        loss = (a.abs().amax((-2, -1)) * largest) ** len(directions)
        is_regular = largest.isfinite() & (loss < limits.eps**-_MOST_DIGITS_LOST)
        is_regular &= (determinant.abs() > limits.tiny) & determinant.isfinite()
        is_singular = ~is_regular & a.isfinite().all(-1).all(-1)
        if is_blind:  # every matrix takes both ways
            mask, stack = is_singular[..., None, None], (-1, *shape[-2:])
            matrices, *picked = (x.reshape(stack) for x in (a.where(mask, 0), *views))
            exact = _by_pivots(matrices, slice(None), picked)
            result = exact.view(shape).where(mask, result)
        elif is_singular.any():
            chosen = is_singular.expand(result.shape[:-2])
            owner = is_singular.flatten().cumsum(0).view_as(is_singular).expand_as(chosen)[chosen]
            picked = [view.expand_as(result)[chosen] for view in views]
            result[chosen] = _by_pivots(a[is_singular], owner - 1, picked)
        return result.expand(shape).contiguous()

    def batch(self, *inputs: Value) -> Value:
        return self(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        shares = [t and self(*inputs[:i], t, *inputs[i + 1 :]) for i, t in enumerate(tangents) if i]
        return add_all([tangents[0] and self(*inputs, tangents[0]), *shares])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        share = conj(self(*[conj(cotangents[0]) if is_linear(x) else x for x in inputs]))
        return [share if is_linear(x) else None for x in inputs]


def _without_repeats(x: Tensor) -> Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride()[:-2])]


def _determinant_and_inverse(a: Tensor) -> tuple[Tensor, Tensor]:
    """From one factorisation, so that the error in a tiny pivot cancels from their product."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    diagonal = factors.diagonal(0, -2, -1)
    is_in_place = pivots == torch.arange(1, a.shape[-1] + 1, device=a.device)
    determinant = torch.where(is_in_place, diagonal, -diagonal).prod(-1)
    return determinant, torch.linalg.lu_solve(factors, pivots, identity.expand_as(a))


def _by_inverse(determinant: Tensor, inverse: Tensor, directions: Sequence[Tensor]) -> Tensor:
    """Differentiate `adjugate @ a = det * I` along each subset of the directions in turn."""
    adjugates: dict[tuple[int, ...], Tensor] = {(): determinant[..., None, None] * inverse}
    ratios = [direction @ inverse for direction in directions]
    for count in range(1, len(directions) + 1):
        for subset in itertools.combinations(range(len(directions)), count):
            change = (adjugates[subset[1:]].mT * directions[subset[0]]).sum((-2, -1), keepdim=True)
            terms = [adjugates[tuple(j for j in subset if j != i)] @ ratios[i] for i in subset]
            adjugates[subset] = change * inverse - functools.reduce(torch.add, terms)
    return adjugates[tuple(range(len(directions)))].mT


def _diagonalised(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For a stack: `left`, the diagonal of `left @ a @ right`, `right`, and `det(left @ right)`.

    Elimination with complete pivoting keeps the digits of a tiny row or column. An SVD does not.
    """
    size = a.shape[-1]
    identity = torch.eye(size, dtype=a.dtype, device=a.device).expand_as(a)
    # The identities collect what is done to the rows and to the columns of `a`.
    work = torch.cat([torch.cat([a, identity], 2), torch.cat([identity, 0 * identity], 2)], 1)
    places, sign = torch.arange(2 * size, device=a.device), a.new_ones(len(a), 1)
    for k in range(size - 1):
        largest = work[:, k:size, k:size].abs().flatten(1).argmax(1, keepdim=True)
        for dim, chosen in (1, k + largest // (size - k)), (2, k + largest % (size - k)):
            order = torch.where(places == k, chosen, torch.where(places == chosen, k, places))
            work = work.gather(dim, order.unsqueeze(3 - dim).expand_as(work))
            sign = torch.where(chosen == k, sign, -sign)
        pivot, is_later = work[:, k, k, None], (k < places) & (places < size)
        pivot = pivot.where(pivot != 0, 1)  # all that is left is then zero too
        work = work - (work[:, :, k].where(is_later, 0) / pivot)[:, :, None] * work[:, k, None]
        work = work - work[:, :, k, None] * (work[:, k].where(is_later, 0) / pivot)[:, None]
    return work[:, :size, size:], work.diagonal(0, 1, 2)[:, :size], work[:, size:, :size], sign


def _by_pivots(a: Tensor, owner: Tensor | slice, directions: Sequence[Tensor]) -> Tensor:
    """As a polynomial, in the bases where `a` is diagonal. `a[owner]` goes with the directions.

    There a derivative picks a distinct row for each direction and one for the result, permutes
    their columns, and multiplies by the pivots of the rows that are left.
    """
    left, values, right, signs = _diagonalised(a)
    size, count = a.shape[-1], len(directions) + 1
    rows = torch.stack(torch.meshgrid([torch.arange(size, device=a.device)] * count, indexing="ij"))
    weights = signs.view(-1, *[1] * count)
    for i, value in enumerate(values.mT):
        uses = (rows == i).sum(0)
        weights = weights * torch.where(uses == 0, value.reshape(-1, *[1] * count), uses == 1)
    left, right, weights = left[owner], right[owner], weights[owner]
    turned = [left @ direction @ right for direction in directions]
    result = left.new_zeros(left.shape)
    for columns in itertools.permutations(range(count)):
        operands: list[Any] = [weights, [..., *range(count)]]
        for row, direction in enumerate(turned, 1):
            operands += [direction, [..., row, columns[row]]]
        sign = (-1) ** sum(i > j for i, j in itertools.combinations(columns, 2))
        target = result if columns[0] else result.diagonal(0, -2, -1)
        target.add_(torch.einsum(*operands, [..., *sorted({0, columns[0]})]), alpha=sign)
    return left.mT @ result @ right.mT
