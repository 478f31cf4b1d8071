"""Large tensors in factored form, which can be scaled, summed and contracted unmaterialized.

A per-example weight gradient is a sum of a few terms. Each is a product of two small tensors, or
for an embedding a few rows scattered into a large table. `reordering` decides when to use them.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from plait.ir import Shape, Value
from plait.ir.sizes import estimate, hint
from plait.ops import pointwise as p
from plait.ops.contraction import contract
from plait.ops.indexing import ScatterAdd
from plait.ops.layout import broadcast_in_dim, broadcast_new_dims, reduce_sum, reshape, without
from plait.ops.precision import FULL, FlagValues, common_precision


class EinsumIndex:
    """An einsum label with its length. Factors that share an axis share the object."""

    def __init__(self, length: int) -> None:
        self.length = length


def _volume(indices: Iterable[EinsumIndex]) -> int:
    return math.prod(index.length for index in indices)


class Factor(NamedTuple):
    """A tensor with an index for each of its axes that is longer than 1."""

    value: Value
    indices: Sequence[EinsumIndex]

    def squeezed(self) -> "Factor":
        return Factor(reshape(self.value, [index.length for index in self.indices]), self.indices)


class _PairContraction(NamedTuple):
    """The contraction of the factors at two positions of a list. Its result is appended to it."""

    first: int
    second: int
    indices: list[EinsumIndex]  # of its result
    multiplications: int


class FactoredProduct(NamedTuple):
    """An unevaluated einsum: the product of `factors`, summed over the indices not in `axes`.

    `axes` lists the indices of each axis of the result. A flattened axis has several, and an axis
    of length 1 has none.
    """

    factors: list[Factor]
    axes: list[list[EinsumIndex]]
    precision: FlagValues

    @staticmethod
    def of(
        operands: Sequence[tuple[Value, Sequence[int]]],
        result: Sequence[int],
        precision: FlagValues = FULL,
    ) -> "FactoredProduct":
        """Return the einsum of `operands`, which are pairs of a tensor and its axis labels."""
        lengths = {label: n for x, labels in operands for label, n in zip(labels, x.shape)}
        indices = {label: EinsumIndex(n) for label, n in lengths.items() if n != 1}
        return FactoredProduct(
            [Factor(x, [indices[k] for k in labels if k in indices]) for x, labels in operands],
            [[indices[label]] if label in indices else [] for label in result],
            precision,
        )

    @property
    def indices(self) -> list[EinsumIndex]:
        return [index for axis in self.axes for index in axis]

    @property
    def shape(self) -> Shape:
        return tuple(map(_volume, self.axes))

    @property
    def stored_size(self) -> int:
        return sum(factor.value.type.size for factor in self.factors)

    @property
    def batch_dims(self) -> list[int]:
        """The axes of the result that all factors have."""
        common = set.intersection(*[set(factor.indices) for factor in self.factors])
        return [dim for dim, axis in enumerate(self.axes) if axis and common.issuperset(axis)]

    @property
    def multiplications(self) -> int:
        """The number of multiplications that `compute` emits."""
        return sum(step.multiplications for step in self._cheapest_order())

    def permuted(self, dims: Sequence[int], ndim: int) -> "FactoredProduct":
        """Return the product with axis `i` moved to `dims[i]`. Any other axes have length 1."""
        moved = dict(zip(dims, self.axes))
        return self._replace(axes=[moved.get(dim, []) for dim in range(ndim)])

    def reshaped(self, shape: Shape) -> "FactoredProduct | None":
        """Return the product with another shape, or None if that would split an index."""
        rest, axes = iter(self.indices), []
        for length in shape:
            axis: list[EinsumIndex] = []
            while _volume(axis) != length and hint(_volume(axis)) <= hint(length):
                if (index := next(rest, None)) is None:
                    return None
                axis.append(index)
            if _volume(axis) != length:
                return None
            axes.append(axis)
        return self._replace(axes=axes)

    def scaled(self, op: p.Pointwise, scale: Value, dims: Sequence[int]) -> "FactoredProduct":
        """Return `op(self, scale)` for `mul` or `div`, by scaling the smallest factor.

        The axes of `scale` correspond to `dims`, which must be among `batch_dims`.
        """
        smallest, *others = sorted(
            self.factors, key=lambda factor: estimate(factor.value.type.size)
        )
        x, indices = smallest.squeezed()
        scale, scale_indices = Factor(scale, [i for dim in dims for i in self.axes[dim]]).squeezed()
        x = op(x, broadcast_in_dim(scale, x.shape, map(indices.index, scale_indices)))
        return self._replace(factors=[Factor(x, indices), *others])

    def sum_over_batch(self) -> Value:
        """Emit the sum over `batch_dims`."""
        batch = self.batch_dims
        return self._replace(axes=[x for d, x in enumerate(self.axes) if d not in batch]).compute()

    def contracted(
        self,
        left: Sequence[int],
        other: "FactoredProduct",
        right: Sequence[int],
        result: Sequence[int],
    ) -> "FactoredProduct | None":
        """Return the unevaluated einsum `left, right -> result` of this product and `other`.

        Returns None if they split a common axis into indices of different lengths.
        """
        ours, theirs = dict(zip(left, self.axes)), dict(zip(right, other.axes))
        # `other` gets fresh indices, since it may be `self`.
        names = {i: EinsumIndex(i.length) for factor in other.factors for i in factor.indices}
        for label in ours.keys() & theirs.keys():
            if [i.length for i in ours[label]] != [i.length for i in theirs[label]]:
                return None
            names.update(zip(theirs[label], ours[label]))
        factors = [Factor(x, [names[i] for i in indices]) for x, indices in other.factors]
        axes = [ours[k] if k in ours else [names[i] for i in theirs[k]] for k in result]
        precision = common_precision([self.precision, other.precision])
        return FactoredProduct(self.factors + factors, axes, precision)

    def batched_dot(self, other: "FactoredTerm") -> Value | None:
        """Emit the dot product with `other` for each position of `batch_dims`.

        Returns None where materializing the product is less work.
        """
        if not isinstance(other, FactoredProduct):
            return None
        labels = range(len(self.axes))
        dot = self.contracted(labels, other, labels, self.batch_dims)
        # Gram matrices may take a few more multiplications, since layers with one input share them.
        is_cheaper = dot and 4 * dot.multiplications <= 5 * self.multiplications
        return dot.compute() if dot and is_cheaper else None

    def compute(self) -> Value:
        """Emit the product, contracting pairs of factors in the cheapest order."""
        factors = [factor.squeezed() for factor in self.factors]
        for first, second, indices, _ in self._cheapest_order():
            product = contract(*factors[first], *factors[second], indices, self.precision)
            factors.append(Factor(product, indices))
        return reshape(factors[-1].value, self.shape)

    def _cheapest_order(self) -> list[_PairContraction]:
        """Return the contraction order with the fewest multiplications.

        The search is exhaustive, since there are at most four factors.
        """

        def orders(left: dict[int, Sequence[EinsumIndex]]) -> Iterator[list[_PairContraction]]:
            if len(left) == 1:
                yield []
            for pair in itertools.combinations(left, 2):
                of_pair = {index for number in pair for index in left[number]}
                others = {number: each for number, each in left.items() if number not in pair}
                needed = dict.fromkeys(itertools.chain(self.indices, *others.values()))
                step = _PairContraction(
                    *pair, [i for i in needed if i in of_pair], _volume(of_pair)
                )
                yield from (
                    [step, *rest] for rest in orders(others | {max(left) + 1: step.indices})
                )

        start = dict(enumerate(factor.indices for factor in self.factors))
        return min(orders(start), key=lambda steps: sum(step.multiplications for step in steps))


class ScatteredRows(NamedTuple):
    """An unevaluated `ScatterAdd` of `rows` at `positions`, into one table for each example.

    Its methods have the same meaning as those of `FactoredProduct`.
    """

    op: ScatterAdd
    rows: Value
    positions: Value

    @property
    def stored_size(self) -> int:
        return self.rows.type.size + self.positions.type.size

    @property
    def batch_dims(self) -> list[int]:
        return list(range(self.op.batch_rank))

    def scaled(self, op: p.Pointwise, scale: Value, dims: Sequence[int]) -> "ScatteredRows":
        return self._replace(rows=op(self.rows, broadcast_in_dim(scale, self.rows.shape, dims)))

    def sum_over_batch(self) -> Value:
        return ScatterAdd(0, without(self.op.shape, self.batch_dims))(self.rows, self.positions)

    def batched_dot(self, other: "FactoredTerm") -> Value | None:
        if not isinstance(other, ScatteredRows):
            return None
        (rows, at), (others, other_at) = self._as_matrix(), other._as_matrix()
        batch = self.batch_dims
        if rows.type.size * others.shape[-2] > 4 * math.prod(self.op.shape):
            return None
        # A pair of rows contributes only if both are scattered to the same position.
        dots = contract(rows, [*batch, "i", "k"], others, [*batch, "j", "k"], [*batch, "i", "j"])
        i, j = len(batch), len(batch) + 1
        collide = p.eq(
            broadcast_new_dims(at, dots.shape, (j,)), broadcast_new_dims(other_at, dots.shape, (i,))
        )
        return reduce_sum(p.keep_where(collide, dots), (i, j))

    def _as_matrix(self) -> tuple[Value, Value]:
        """Emit the rows as `(*batch, count, width)`, and their positions made non-negative."""
        rank = self.op.batch_rank
        shape = (*self.positions.shape[:rank], math.prod(self.positions.shape[rank:]))
        at = reshape(self.positions, shape)
        rows = reshape(self.rows, (*shape, math.prod(self.op.shape[rank + 1 :])))
        return rows, p.where(p.lt(at, 0), at + self.op.shape[rank], at)


FactoredTerm = FactoredProduct | ScatteredRows
