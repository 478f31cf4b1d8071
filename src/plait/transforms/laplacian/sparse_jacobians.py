"""Sparse Jacobians, as sums of terms that leave out their Kronecker deltas.

The input's axes are called directions. If `h[i, c]` depends only on `x[i, :]`, then its Jacobian is
`δ(n, i) core[k, i, c]`: the direction `n` is *tied* to the axis `i`, and takes no memory. A
feature of the pair `(i, j)` has two such terms, one tied to each particle.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from plait.ir import Shape, Value
from plait.ops.constants import positions, zeros
from plait.ops.contraction import contract
from plait.ops.layout import Diagonal, Embed, broadcast_in_dim, move_axis, permute, reduce_sum
from plait.ops.pointwise import add_all, eq, keep_where
from plait.ops.slicing import Pad, narrow, resized
from plait.transforms.rewrites.matching import is_zero, unbroadcast

# Beside a dense term with this few rows, a sparse one costs more to carry than to add in.
_MOST_ABSORBED_ROWS = 12
# The square of the number of terms bounds the size of the graph.
_MOST_TIES = 16


class Tie(NamedTuple):
    """Position `i` of `axis` depends only on position `i + offset` of the direction."""

    axis: int
    offset: int = 0


@dataclass(frozen=True)
class Term:
    """A part of a value's Jacobian with respect to the input `leaf`, whose shape is `lengths`.

    The axes of `core` are the free directions in order, then the value's own. It is zero wherever
    a tie points past the input's ends.
    """

    leaf: int
    lengths: Shape
    ties: tuple[Tie | None, ...]
    core: Value

    @property
    def free(self) -> list[int]:
        return [direction for direction, tie in enumerate(self.ties) if tie is None]

    def place(self, direction: int) -> int:
        """The axis of `core` that `direction` has, or would have if it were free."""
        return self.ties[:direction].count(None)

    def with_free(self, direction: int, core: Value) -> "Term":
        """This term with no tie on `direction`. `core` has an axis for it, not yet offset."""
        tie = self.ties[direction]
        assert tie is not None
        core = _shift(core, self.place(direction), tie.offset, self.lengths[direction])
        ties = tuple(None if i == direction else tie for i, tie in enumerate(self.ties))
        return replace(self, ties=ties, core=core)

    def untied(self, directions: Iterable[int]) -> "Term":
        """The same term, with the deltas of `directions` written out."""
        term = self
        for direction in directions:
            if (tie := term.ties[direction]) is not None:
                axis = len(term.free) + tie.axis
                core = move_axis(Embed()(move_axis(term.core, axis, -1)), -1, axis)
                term = term.with_free(direction, move_axis(core, -1, term.place(direction)))
        return term

    def dense(self) -> "Term":
        return self.untied(range(len(self.ties)))


def _shift(x: Value, dim: int, offset: int, length: int) -> Value:
    """`x` with position `i` of `dim` moved to `i + offset`, cut or padded to `length`."""
    start, stop = max(offset, 0), min(x.shape[dim] + offset, length)
    if start >= stop:
        return zeros(resized(x.type, dim, length))
    return Pad(dim, start, stop, 1, length)(narrow(x, dim, start - offset, stop - start))


def gathered(terms: Iterable[Term]) -> list[Term]:
    """The same sum, with terms added together wherever that saves work."""
    terms = _like_terms_added(terms)
    terms = _like_terms_added(term.untied(_crowded(term, terms)) for term in terms)
    return _like_terms_added(term.untied(_absorbed(term, terms)) for term in terms)


def _like_terms_added(terms: Iterable[Term]) -> list[Term]:
    found: dict[Any, Term] = {}
    for term in terms:
        if (like := found.get((term.leaf, term.ties))) is not None:
            term = replace(term, core=like.core + term.core)
        if not is_zero(term.core):
            found[term.leaf, term.ties] = term
    return list(found.values())


def _crowded(term: Term, terms: list[Term]) -> list[int]:
    """The directions that are tied in so many ways that a dense axis would be no larger."""
    columns = zip(*[other.ties for other in terms if other.leaf == term.leaf])
    counts = [len(set(column) - {None}) for column in columns]
    return [i for i, count in enumerate(counts) if count >= min(term.lengths[i], _MOST_TIES)]


def _absorbed(term: Term, terms: list[Term]) -> list[int]:
    """The directions to untie so that `term` joins a denser one, if there is a small one."""
    for other in sorted(terms, key=lambda other: -len(other.free)):
        if other.leaf != term.leaf:
            continue
        differing = [i for i, tie in enumerate(term.ties) if tie != other.ties[i]]
        stored = unbroadcast(other.core)[1]
        if all(
            other.ties[i] is None
            and other.place(i) in stored
            and term.lengths[i] <= _MOST_ABSORBED_ROWS
            for i in differing
        ):
            return differing
    return []


def contract_term(
    term: Term, labels: Sequence[int], other: Value, other_labels: Sequence[int], result: Any
) -> Term:
    """`einsum(term, other)`. A sum along a tied axis adds nothing up: it frees the direction."""
    freed = {
        i: labels[tie.axis]
        for i, tie in enumerate(term.ties)
        if tie is not None and labels[tie.axis] not in result
    }
    own = [~i for i in term.free]
    leading = [freed.get(i, ~i) for i in sorted([*term.free, *freed])]
    core = _einsum(term.core, [*own, *labels], other, other_labels, [*leading, *result])
    for direction in freed:
        term = term.with_free(direction, core)
        core = term.core
    ties = [tie and Tie(result.index(labels[tie.axis]), tie.offset) for tie in term.ties]
    return replace(term, ties=tuple(ties), core=core)


def inner(
    a: list[Term], left: Sequence[int], b: list[Term], right: Sequence[int], result: Sequence[int]
) -> Value | None:
    """`einsum` of two Jacobians, summed over the directions as well. Labels are not negative."""
    if a is not b or list(left) != list(right):
        return add_all(_inner(s, left, t, right, result) for s in a for t in b)
    mixed = add_all(_inner(s, left, t, right, result) for s, t in itertools.combinations(a, 2))
    return add_all([*(_inner(s, left, s, right, result) for s in a), mixed and mixed * 2])


def _inner(
    a: Term, left: Sequence[int], b: Term, right: Sequence[int], result: Sequence[int]
) -> Value | None:
    if a.leaf != b.leaf:
        return None
    meetings = []  # pairs of labels, and how far apart their positions must be
    for direction, (s, t) in enumerate(zip(a.ties, b.ties)):
        if s is None or t is None:
            continue
        first, second = left[s.axis], right[t.axis]
        if first == second:
            if s.offset != t.offset:
                return None
        elif any(first in side and second in side for side in (result, left, right)):
            meetings.append((first, second, s.offset - t.offset))
        else:
            b = b.untied([direction])
    late = [meeting for meeting in meetings if {*meeting[:2]} <= {*result}]
    x, left_labels = _facing(a, left, b, right)
    y, right_labels = _facing(b, right, a, left)
    for meeting in meetings:
        if meeting not in late and {*meeting[:2]} <= {*left}:
            x = _masked(x, left_labels, *meeting)
        elif meeting not in late:
            y = _masked(y, right_labels, *meeting)
    summed = _einsum(x, left_labels, y, right_labels, result)
    for meeting in late:
        summed = _masked(summed, result, *meeting)
    return summed


def _facing(
    term: Term, labels: Sequence[int], other: Term, other_labels: Sequence[int]
) -> tuple[Value, list[int]]:
    """The core with its labels. A direction that `other` ties takes the label of that axis."""
    core, leading = term.core, []
    for dim, direction in enumerate(term.free):
        if (tie := other.ties[direction]) is None:
            leading.append(~direction)
        else:
            core = _shift(core, dim, -tie.offset, other.core.shape[len(other.free) + tie.axis])
            leading.append(other_labels[tie.axis])
    return core, [*leading, *labels]


def _masked(x: Value, labels: Sequence[int], first: int, second: int, gap: int) -> Value:
    # The value's own axes come last, and a direction may have taken the same label.
    rows, columns = (positions(x.type, ~labels[::-1].index(label)) for label in (first, second))
    return keep_where(eq(rows + gap, columns), x)


def _einsum(
    a: Value, left: Sequence[int], b: Value, right: Sequence[int], result: Sequence[int]
) -> Value:
    """An einsum that computes nothing twice along a broadcast. An operand may repeat a label."""
    lengths = dict(zip([*left, *right], [*a.shape, *b.shape]))
    (a, left), (b, right) = _stored(a, left), _stored(b, right)
    repeats = [n for label, n in lengths.items() if label not in (*left, *right, *result)]
    a, left = _summed_out(a, left, [*right, *result])
    b, right = _summed_out(b, right, [*left, *result])
    stored = [label for label in result if label in left or label in right]
    value = contract(a, left, b, right, stored)
    for length in repeats:
        value = value * length
    return broadcast_in_dim(value, [lengths[label] for label in result], map(result.index, stored))


def _stored(x: Value, labels: Sequence[int]) -> tuple[Value, list[int]]:
    """`x` without its broadcast axes, and on the diagonal of any two with one label."""
    x, dims = unbroadcast(x)
    labels = [labels[d] for d in dims]
    while twice := [label for label in labels if labels.count(label) > 1]:
        pair = [d for d, label in enumerate(labels) if label == twice[0]][:2]
        others = [d for d in range(x.ndim) if d not in pair]
        x = Diagonal()(permute(x, others + pair))
        labels = [*(labels[d] for d in others), twice[0]]
    return x, labels


def _summed_out(x: Value, labels: Sequence[int], kept: Sequence[int]) -> tuple[Value, list[int]]:
    lone = [d for d, label in enumerate(labels) if label not in kept]
    return reduce_sum(x, lone), [label for label in labels if label in kept]
