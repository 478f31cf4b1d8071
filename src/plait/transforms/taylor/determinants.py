"""Taylor coefficients of the cofactor matrix, from which those of the determinant follow.

Differentiating `Cofactors` adds a direction to it, and each direction doubles its cost. So its
series comes from a formula of simpler ops instead.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from plait import _torch
from plait.ir import Node, Value, inline
from plait.ops import pointwise as p
from plait.ops.checks import Require
from plait.ops.cofactors import Cofactors
from plait.ops.constants import Constant, full
from plait.ops.contraction import matmul
from plait.ops.indexing import Gather, take_along
from plait.ops.layout import broadcast_in_dim, matrix_transpose, move_axis, reduce_sum
from plait.ops.linalg import Slogdet, inverse
from plait.ops.markers import Detach
from plait.ops.reductions import ArgExtremum, Extremum
from plait.ops.slicing import concat, select
from plait.transforms.control.base import derivatives_only
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.simplify import build_flat
from plait.transforms.taylor.series import Coefficient, SeriesRule, SeriesTable

# The expansion in minors takes `n * 2 ** (n - 1)` products. Larger matrices use the inverse.
_LARGEST_EXPANDED = 10
# For those, `Cofactors` itself, which holds at any rank, is affordable up to this order.
_HIGHEST_NESTED_ORDER = 3
# The formula with the inverse is refused if cancellation loses more than this share of the digits.
_MOST_DIGITS_LOST = 0.75

_NEARLY_SINGULAR = (
    f"jet: a matrix larger than {_LARGEST_EXPANDED} x {_LARGEST_EXPANDED} has two singular values "
    "too near to zero for derivatives of det of this order. Use float64 or a lower order."
)


def cofactor_rule(node: Node, table: SeriesTable) -> SeriesRule | None:
    """Return the rule for a `Cofactors` node, or None if its JVP should be integrated."""
    a, *directions = node.inputs
    if 1 < a.shape[-1] <= _LARGEST_EXPANDED:
        formula = _along(_by_minors, a, directions)
        return SeriesRule(lambda k: [table.at(formula, k)], [formula])
    if table.order <= _HIGHEST_NESTED_ORDER or a.shape[-1] <= 1:
        return None
    formula, (b, _, _) = _along(_by_inverse, a, directions), _deflated(a)
    reciprocal, determinant = inverse(b), _determinant(b)

    def emit(k: int) -> list[Coefficient]:
        if term := table.at(reciprocal, k):
            # The terms that cancel have a relative error of about the condition number times eps.
            size = _largest(table.primal(a))
            condition = size * _largest(table.primal(reciprocal))
            error = condition * _largest(term.emit()) * p.absolute(table.primal(determinant))
            sums = filter(None, [table.at(formula, j) for j in range(k + 1)])
            limit = functools.reduce(p.maximum, [_largest(each.emit()) for each in sums])
            is_accurate = p.le(error, limit * torch.finfo(a.dtype).eps ** -_MOST_DIGITS_LOST)
            Require(_NEARLY_SINGULAR).emit(p.bitwise_or(is_accurate, p.ne(size, size)))
        return [table.at(formula, k)]

    return SeriesRule(emit, [formula, reciprocal, determinant])


def _along(formula: Callable[[Value], Value], a: Value, directions: Sequence[Value]) -> Value:
    """Emit `formula(a)`, differentiated once along each of the `directions`."""
    graph = build_flat(lambda a: [formula(a)], [a.type])
    for count in range(len(directions)):
        graph = derivatives_only(jvp_graph(graph, (True,) + (False,) * count, (True,)), 1)
    return inline(graph, [a, *directions])[0]


def _by_inverse(a: Value) -> Value:
    """Emit the cofactors of `a = b - u vᵀ` from the inverse of `b`, by Sherman and Morrison.

    The series of the inverse of `a` itself would grow by the reciprocal of the least singular value
    with each order, and nearly all of that would have to cancel.
    """
    b, u, v = _deflated(a)
    reciprocal = inverse(b)
    right, left = matmul(reciprocal, u), matmul(v, reciprocal)
    ratio = _spread(reduce_sum(1 - matmul(v, right), [-2, -1]), a)  # det(a) / det(b)
    return _spread(_determinant(b), a) * matrix_transpose(ratio * reciprocal + matmul(right, left))


def _deflated(a: Value) -> tuple[Value, Value, Value]:
    """Emit `b = a + u vᵀ`, a column `u` and a row `vᵀ`, such that `b` is well conditioned.

    `u` and `v` are constants, near to the vectors of the least singular value. Those dominate the
    cofactors, even where that value is zero. A second small singular value stays as it is.
    """

    def normalised(x: Value) -> Value:
        return x / _spread(p.cast(_largest(x), x.dtype), x)

    fixed = Detach()(a)
    slopes = normalised(Cofactors()(fixed))
    longest = ArgExtremum(a.ndim - 2, largest=True)(reduce_sum(p.absolute(slopes), [-1]))
    row = broadcast_in_dim(longest, (*a.shape[:-2], 1, a.shape[-1]), range(a.ndim - 2))
    v = p.conj(take_along(slopes, a.ndim - 2, row))
    u = p.conj(normalised(matmul(slopes, matrix_transpose(v))))
    # With the determinant's own sign, the update can only increase its modulus.
    sign, _ = Slogdet().emit(fixed)
    u = u * _spread(p.where(p.eq(sign, 0), 1, sign) * p.cast(_largest(fixed), a.dtype), u)
    return a + matmul(u, v), u, v


def _determinant(b: Value) -> Value:
    """Emit the determinant of an invertible matrix in a form whose series needs no cofactors."""
    sign, logarithm = Slogdet().emit(b)
    return sign * p.cast(p.exp(logarithm), b.dtype)


def _spread(x: Value, like: Value) -> Value:
    """Emit `x`, which has a number for each matrix, in the shape of the matrices `like`."""
    return broadcast_in_dim(x, like.shape, range(x.ndim))


def _largest(a: Value) -> Value:
    return Extremum((a.ndim - 2, a.ndim - 1), largest=True)(p.absolute(a))


def _by_minors(a: Value) -> Value:
    """Emit the cofactors as the gradient of a polynomial, which holds for matrices of any rank."""
    determinant = build_flat(lambda a: [_expansion(a)], [a.type])
    seed = full(determinant.output_types[0], 1)
    return p.conj(inline(vjp_graph(determinant, (True,), (True,)), [a, seed])[1])


def _expansion(a: Value) -> Value:
    """Emit the determinant by Laplace expansion: all minors of the first row, two rows, ..."""
    size, rows = a.shape[-1], move_axis(move_axis(a, -1, 0), -1, 0)
    minors = select(rows, 0, 0)
    for count in range(2, size + 1):
        row = select(rows, 0, count - 1)
        entries, smaller = _expansion_indices(int(size), count, a.type.device)
        terms = Gather(0)(concat([row, -row], 0), entries()) * Gather(0)(minors, smaller())
        minors = reduce_sum(terms, [1])
    return select(minors, 0, 0)


@functools.cache
def _expansion_indices(size: int, count: int, device: torch.device) -> tuple[Constant, Constant]:
    """Return where the terms of each minor of `count` rows find their two factors.

    The first index is into the last of those rows, followed by its negative. The second is into the
    minors of one row fewer. Minors are in the lexicographic order of their columns.
    """
    place = {chosen: i for i, chosen in enumerate(itertools.combinations(range(size), count - 1))}
    subsets = list(itertools.combinations(range(size), count))
    entries = [[j + size * ((count - 1 + i) % 2) for i, j in enumerate(s)] for s in subsets]
    smaller = [[place[s[:i] + s[i + 1 :]] for i in range(count)] for s in subsets]
    with _torch.pristine_dispatcher(), torch.inference_mode(False):
        first, second = (torch.tensor(index, device=device) for index in (entries, smaller))
    return Constant(first), Constant(second)
