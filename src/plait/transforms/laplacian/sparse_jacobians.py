"""Sparse Jacobians, as sums of terms whose Kronecker deltas are not stored.

If `h[i, c]` depends only on `x[i, :]`, its Jacobian with respect to `x[n, k]` is
`δ(n, i) data[k, i, c]`. The input axis `n` has a *delta* with the value's axis `i`, and takes no
memory. The input axis `k` is *dense*. A feature of the particle pair `(i, j)` has two such terms,
one with `δ(n, i)` and one with `δ(n, j)`.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from plait.ir import Shape, Value
from plait.ir.sizes import hint
from plait.ops.constants import positions, zeros
from plait.ops.contraction import contract
from plait.ops.layout import Diagonal, Embed, broadcast_in_dim, move_axis, permute, reduce_sum
from plait.ops.pointwise import add_all, eq, keep_where
from plait.ops.precision import FULL, FlagValues
from plait.ops.slicing import Pad, narrow, resized
from plait.transforms.rewrites.matching import is_zero, unbroadcast

# If a term is dense along an input axis of at most this length, it is cheaper to add a sparse term
# into it than to propagate both.
_MAX_ABSORBED_ROWS = 12
# An input axis with this many distinct deltas is made dense, because the size of the graph grows
# with the square of the number of terms.
_MAX_DELTAS = 16


class Delta(NamedTuple):
    """A Kronecker delta between an input axis and the value's `axis`.

    Position `i` of `axis` depends only on position `i + offset` of the input axis.
    """

    axis: int
    offset: int = 0


@dataclass(frozen=True)
class JacobianTerm:
    """One term of a value's Jacobian with respect to input number `leaf`, of shape `input_shape`.

    `deltas` has an entry for each input axis, which is None for a dense one. The axes of `data` are
    the dense input axes in order, then the value's axes. `data` is zero wherever a delta's offset
    points outside the input.
    """

    leaf: int
    input_shape: Shape
    deltas: tuple[Delta | None, ...]
    data: Value

    @property
    def dense_axes(self) -> list[int]:
        return [input_axis for input_axis, delta in enumerate(self.deltas) if delta is None]

    def data_axis(self, input_axis: int) -> int:
        """Return the axis of `data` that `input_axis` has, or would have if it were dense."""
        return self.deltas[:input_axis].count(None)

    def without_delta(self, input_axis: int, data: Value) -> "JacobianTerm":
        """Return this term with new `data`, and with no delta on `input_axis`.

        `data` must have an axis for `input_axis`. The delta's offset is applied to it here.
        """
        delta = self.deltas[input_axis]
        assert delta is not None
        data = _shift(data, self.data_axis(input_axis), delta.offset, self.input_shape[input_axis])
        deltas = tuple(None if i == input_axis else delta for i, delta in enumerate(self.deltas))
        return replace(self, deltas=deltas, data=data)

    def densified(self, input_axes: Iterable[int]) -> "JacobianTerm":
        """Return the same term with the deltas of `input_axes` materialized."""
        term = self
        for input_axis in input_axes:
            if (delta := term.deltas[input_axis]) is not None:
                axis = len(term.dense_axes) + delta.axis
                data = move_axis(Embed()(move_axis(term.data, axis, -1)), -1, axis)
                term = term.without_delta(
                    input_axis, move_axis(data, -1, term.data_axis(input_axis))
                )
        return term

    def dense(self) -> "JacobianTerm":
        return self.densified(range(len(self.deltas)))


def _shift(x: Value, dim: int, offset: int, length: int) -> Value:
    """Emit `x` with position `i` of `dim` moved to `i + offset`, and cut or padded to `length`."""
    start, stop = max(offset, 0), min(x.shape[dim] + offset, length)
    if start >= stop:
        return zeros(resized(x.type, dim, length))
    return Pad(dim, start, stop, 1, length)(narrow(x, dim, start - offset, stop - start))


def combine_terms(terms: Iterable[JacobianTerm]) -> list[JacobianTerm]:
    """Return the same sum with fewer terms, by adding terms wherever that saves work."""
    terms = _like_terms_added(terms)
    terms = _like_terms_added(term.densified(_axes_with_many_deltas(term, terms)) for term in terms)
    return _like_terms_added(term.densified(_axes_to_absorb(term, terms)) for term in terms)


def _like_terms_added(terms: Iterable[JacobianTerm]) -> list[JacobianTerm]:
    """Add up the terms that have the same leaf and deltas, and drop those that are zero."""
    found: dict[Any, JacobianTerm] = {}
    for term in terms:
        if (like := found.get((term.leaf, term.deltas))) is not None:
            term = replace(term, data=like.data + term.data)
        if not is_zero(term.data):
            found[term.leaf, term.deltas] = term
    return list(found.values())


def _axes_with_many_deltas(term: JacobianTerm, terms: list[JacobianTerm]) -> list[int]:
    """Return the input axes with so many distinct deltas that a dense axis is no larger.

    Axes that reach `_MAX_DELTAS` are included too.
    """
    columns = zip(*[other.deltas for other in terms if other.leaf == term.leaf])
    counts = [len(set(column) - {None}) for column in columns]
    limits = [min(hint(length), _MAX_DELTAS) for length in term.input_shape]
    return [i for i, count in enumerate(counts) if count >= limits[i]]


def _axes_to_absorb(term: JacobianTerm, terms: list[JacobianTerm]) -> list[int]:
    """Return the input axes to densify so that `term` can be added to a small, denser term."""
    for other in sorted(terms, key=lambda other: -len(other.dense_axes)):
        if other.leaf != term.leaf:
            continue
        differing = [i for i, delta in enumerate(term.deltas) if delta != other.deltas[i]]
        stored = unbroadcast(other.data)[1]
        if all(
            other.deltas[i] is None
            and other.data_axis(i) in stored
            and term.input_shape[i] <= _MAX_ABSORBED_ROWS
            for i in differing
        ):
            return differing
    return []


def contract_term(
    term: JacobianTerm,
    labels: Sequence[int],
    other: Value,
    other_labels: Sequence[int],
    result: Any,
    precision: FlagValues = FULL,
) -> JacobianTerm:
    """Return the term of the einsum `labels, other_labels -> result` of a value and `other`.

    `term` belongs to that value, and `other` is held constant. Contracting an axis that has a delta
    needs no sum: that axis of `data` becomes the dense input axis.
    """
    densified_labels = {
        i: labels[delta.axis]
        for i, delta in enumerate(term.deltas)
        if delta is not None and labels[delta.axis] not in result
    }
    dense_labels = [~i for i in term.dense_axes]
    leading = [densified_labels.get(i, ~i) for i in sorted([*term.dense_axes, *densified_labels])]
    own, kept = [*dense_labels, *labels], [*leading, *result]
    data = _einsum(term.data, own, other, other_labels, kept, precision)
    for input_axis in densified_labels:
        term = term.without_delta(input_axis, data)
        data = term.data
    deltas = [
        delta and Delta(result.index(labels[delta.axis]), delta.offset) for delta in term.deltas
    ]
    return replace(term, deltas=tuple(deltas), data=data)


def inner(
    a: list[JacobianTerm],
    left: Sequence[int],
    b: list[JacobianTerm],
    right: Sequence[int],
    result: Sequence[int],
    precision: FlagValues = FULL,
) -> Value | None:
    """Emit the einsum `left, right -> result` of two Jacobians, also summed over the input axes.

    Returns None if it is zero. Labels must not be negative, since `~i` labels input axis `i`.
    """

    def product(s: JacobianTerm, t: JacobianTerm) -> Value | None:
        return _inner(s, left, t, right, result, precision)

    if a is not b or list(left) != list(right):
        return add_all(product(s, t) for s in a for t in b)
    mixed = add_all(product(s, t) for s, t in itertools.combinations(a, 2))
    return add_all([*map(product, a, a), mixed and mixed * 2])


def _inner(
    a: JacobianTerm,
    left: Sequence[int],
    b: JacobianTerm,
    right: Sequence[int],
    result: Sequence[int],
    precision: FlagValues,
) -> Value | None:
    """Like `inner`, for one pair of terms."""
    if a.leaf != b.leaf:
        return None
    # Two deltas on one input axis give a constraint `(first, second, gap)`: the position along the
    # label `second` must be that along `first` plus `gap`.
    constraints = []
    for input_axis, (s, t) in enumerate(zip(a.deltas, b.deltas)):
        if s is None or t is None:
            continue
        first, second = left[s.axis], right[t.axis]
        if first == second:
            if s.offset != t.offset:
                return None
        elif any(first in side and second in side for side in (result, left, right)):
            constraints.append((first, second, s.offset - t.offset))
        else:
            b = b.densified([input_axis])
    on_result = [constraint for constraint in constraints if {*constraint[:2]} <= {*result}]
    x, left_labels = _aligned_with(a, left, b, right)
    y, right_labels = _aligned_with(b, right, a, left)
    for constraint in constraints:
        if constraint not in on_result and {*constraint[:2]} <= {*left}:
            x = _keep_diagonal(x, left_labels, *constraint)
        elif constraint not in on_result:
            y = _keep_diagonal(y, right_labels, *constraint)
    summed = _einsum(x, left_labels, y, right_labels, result, precision)
    for constraint in on_result:
        summed = _keep_diagonal(summed, result, *constraint)
    return summed


def _aligned_with(
    term: JacobianTerm, labels: Sequence[int], other: JacobianTerm, other_labels: Sequence[int]
) -> tuple[Value, list[int]]:
    """Return the term's data and its einsum labels, for a product with `other`.

    A dense input axis on which `other` has a delta is shifted by that delta's offset, and takes the
    label of that delta's axis.
    """
    data, leading = term.data, []
    for dim, input_axis in enumerate(term.dense_axes):
        if (delta := other.deltas[input_axis]) is None:
            leading.append(~input_axis)
        else:
            data = _shift(
                data, dim, -delta.offset, other.data.shape[len(other.dense_axes) + delta.axis]
            )
            leading.append(other_labels[delta.axis])
    return data, [*leading, *labels]


def _keep_diagonal(x: Value, labels: Sequence[int], first: int, second: int, gap: int) -> Value:
    """Emit `x` with zeros except where the position along `second` is `first`'s plus `gap`."""
    # Search from the end: the value's axes come last, and an input axis may have the same label.
    rows, columns = (positions(x.type, ~labels[::-1].index(label)) for label in (first, second))
    return keep_where(eq(rows + gap, columns), x)


def _einsum(
    a: Value,
    left: Sequence[int],
    b: Value,
    right: Sequence[int],
    result: Sequence[int],
    precision: FlagValues,
) -> Value:
    """Emit an einsum that does not repeat work along broadcast axes.

    An operand may have the same label twice, which takes its diagonal.
    """
    lengths = dict(zip([*left, *right], [*a.shape, *b.shape]))
    (a, left), (b, right) = _compact(a, left), _compact(b, right)
    repeats = [n for label, n in lengths.items() if label not in (*left, *right, *result)]
    a, left = _summed_out(a, left, [*right, *result])
    b, right = _summed_out(b, right, [*left, *result])
    stored = [label for label in result if label in left or label in right]
    value = contract(a, left, b, right, stored, precision)
    for length in repeats:
        value = value * length
    return broadcast_in_dim(value, [lengths[label] for label in result], map(result.index, stored))


def _compact(x: Value, labels: Sequence[int]) -> tuple[Value, list[int]]:
    """Emit `x` without its broadcast axes, and with the diagonal taken of any repeated label.

    Returns the value and its labels.
    """
    x, dims = unbroadcast(x)
    labels = [labels[d] for d in dims]
    while twice := [label for label in labels if labels.count(label) > 1]:
        pair = [d for d, label in enumerate(labels) if label == twice[0]][:2]
        others = [d for d in range(x.ndim) if d not in pair]
        x = Diagonal()(permute(x, others + pair))
        labels = [*(labels[d] for d in others), twice[0]]
    return x, labels


def _summed_out(x: Value, labels: Sequence[int], kept: Sequence[int]) -> tuple[Value, list[int]]:
    """Emit the sum of `x` over the labels that are not `kept`. Also return the labels left."""
    lone = [d for d, label in enumerate(labels) if label not in kept]
    return reduce_sum(x, lone), [label for label in labels if label in kept]
