"""Sums over looped axes, factored so that outer products are never formed.

A per-example weight gradient is a short sum of outer products. Its norm, and its other sums, can be
taken from the factors in time proportional to their lengths:

    sum over i, j of (u[i] * v[j])**2  =  (sum over i of u[i]**2) * (sum over j of v[j]**2)

`outer_terms` expands an expression into a sum of such products. `loop_sum` then sums each product
one axis at a time, over only the factors that have that axis, in a greedy order as an einsum
optimizer would. It keeps the result if that at least halves the estimated work.

Expanding a square makes cross terms, which can cancel. If a sum of squares loses half its digits
that way, the kernel bails out and ATen computes it directly.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from plait.backends.native.kernel_ir import F32, F64, FLOATS, ElementType
from plait.backends.native.scalarize.accesses import along_axis, reindexed
from plait.backends.native.scalarize.expr import Expr, ExprBuilder, axes_in, split_scale
from plait.backends.native.scalarize.opcodes import ADD, DIV, MUL, REDUCE_SUM, SCALE
from plait.backends.native.scalarize.pieces import pieces_along
from plait.backends.native.scalarize.value_numbering import representative

_MOST_TERMS = 256
# A sum that is smaller than its terms by this factor has lost half its digits.
_CANCELLED = {F32: 2.0**-12, F64: 2.0**-26}


class SummedProduct(NamedTuple):
    """The product of `factors`, summed over the bit set of axes `summed`."""

    factors: tuple[Expr, ...]
    summed: int = 0


def multiply_all(factors: Iterable[Expr]) -> Expr:
    """Return the product, taking factors with fewer axes first so that they need fewer loops."""
    return functools.reduce(operator.mul, sorted(factors, key=lambda x: x.axes.bit_count()))


def outer_terms(x: Expr) -> list[SummedProduct] | None:
    """Return `x` as a sum of products in which no factor has all the axes of `x`, or None."""
    if x.axes.bit_count() < 2 or x.dtype not in FLOATS:
        return None
    known: dict[Expr, list[SummedProduct] | None] = x.builder.memoized("outer terms", dict)
    stack = [x]  # a long sum is too deep for recursion
    while x not in known:
        node = stack[-1]
        args = node.args if node.op in (SCALE, MUL, DIV, ADD) else ()
        if pending := [arg for arg in args if arg.axes == x.axes and arg not in known]:
            stack += pending
        else:
            known[stack.pop()] = _expand(node, known)
    return known[x]


def _expand(x: Expr, known: dict[Expr, list[SummedProduct] | None]) -> list[SummedProduct] | None:
    """Return `outer_terms(x)`, given those of its arguments in `known`."""

    def terms(arg: Expr) -> list[SummedProduct] | None:
        return known[arg] if arg.axes == x.axes else [SummedProduct((arg,))]

    if x.op is SCALE:
        return _multiplied([SummedProduct((x.like(x.data),))], terms(x.args[0]))
    if x.op is MUL:
        return _multiplied(*map(terms, x.args))
    if x.op is DIV and x.args[1].axes != x.axes:
        return _multiplied([SummedProduct((1 / x.args[1],))], terms(x.args[0]))
    # Expanding the square of `a[i] - b[j]` would cancel badly, so terms must have all the axes.
    if x.op is ADD and x.args[0].axes == x.args[1].axes:
        first, second = map(terms, x.args)
        return first + second if first and second and len(first + second) <= _MOST_TERMS else None
    if x.op is REDUCE_SUM:
        body = x.args[0]
        factors = body.args if body.op is MUL else (body,)
        if all(factor.axes & x.axes != x.axes for factor in factors):
            return [SummedProduct(factors, x.data)]
    return None


def _axes_of(factors: Iterable[Expr]) -> int:
    return functools.reduce(operator.or_, (factor.axes for factor in factors), 0)


def _multiplied(
    left: list[SummedProduct] | None, right: list[SummedProduct] | None
) -> list[SummedProduct] | None:
    """Return the product of two sums, expanded, or None if it has too many terms."""
    if not left or not right or len(left) * len(right) > _MOST_TERMS:
        return None
    return [_times(a, b) for a in left for b in right]


def _times(a: SummedProduct, b: SummedProduct) -> SummedProduct:
    """Return the product of two terms, with summed axes renamed so that none is captured."""
    a = _renamed(a, a.summed & _axes_of(b.factors), _axes_of(a.factors + b.factors))
    b = _renamed(b, b.summed & _axes_of(a.factors), _axes_of(a.factors + b.factors))
    return SummedProduct(a.factors + b.factors, a.summed | b.summed)


def _renamed(term: SummedProduct, axes: int, taken: int) -> SummedProduct:
    """Return `term` with its summed `axes` replaced by equally long ones that are not `taken`."""
    builder = term.factors[0].builder
    for axis in axes_in(axes):
        alias = axis
        while taken >> alias & 1:
            alias = builder.memoized(
                ("alias", alias), functools.partial(builder.new_axis, like=axis)
            )
        taken |= 1 << alias
        factors = tuple(reindexed(x, {axis: along_axis(alias)}) for x in term.factors)
        term = SummedProduct(factors, term.summed ^ (1 << axis) | 1 << alias)
    return term


def loop_sum(x: Expr, axes: int) -> Expr:
    """Return the sum of `x` over a bit set of looped axes, split or factored if that helps."""
    builder = x.builder
    if repeats := axes & ~x.axes:
        return loop_sum(x, axes & x.axes) * builder.volume(repeats)
    if not axes:
        return x
    factor, x = split_scale(x)
    result = builder.memoized(
        (REDUCE_SUM, x, axes),
        lambda: _sum_by_pieces(x, axes) or _sum_by_factors(x, axes) or _reduce_sum(x, axes),
    )
    return builder.scale(factor, result)


def sum_of_products(
    builder: ExprBuilder, pairs: Iterable[tuple[Expr, Expr]], axes: int, dtype: ElementType
) -> Expr:
    """Return the sum of `x * y` over all `pairs` and over the looped `axes`.

    Plain dot products over the same axes are added elementwise first, and so share one reduction.
    """
    parts: list[Expr] = []
    elementwise: dict[int, list[Expr]] = {}
    for x, y in pairs:
        if x.axes and y.axes:  # a product in a loop is worth the search for an equal one
            x, y = representative(x), representative(y)
        term = x * y
        total = loop_sum(term, axes)
        unscaled = split_scale(total)[1]
        is_unfactored = unscaled.op is REDUCE_SUM and unscaled.args == (split_scale(term)[1],)
        if is_unfactored and x.axes == y.axes and x.varying == y.varying and x.axes & axes == axes:
            elementwise.setdefault(x.axes, []).append(term)
        else:
            parts.append(total)
    parts += [_reduce_sum(builder.add_all(terms, dtype), axes) for terms in elementwise.values()]
    return builder.add_all(parts, dtype)


def _reduce_sum(x: Expr, axes: int) -> Expr:
    """Return the sum as one `REDUCE_SUM`, with any scale moved outside it."""
    factor, x = split_scale(x)
    return x.builder.scale(
        factor, x.builder.intern(REDUCE_SUM, (x,), x.dtype, axes, x.axes & ~axes)
    )


def _sum_by_pieces(x: Expr, axes: int) -> Expr | None:
    """Sum a concatenation piece by piece, since pieces are often shared, zero or products.

    Return None if `x` is not a concatenation along any of `axes`.
    """
    for axis in axes_in(axes):
        if (pieces := pieces_along(x, axis)) is not None:
            others = axes ^ 1 << axis
            parts = (loop_sum(value, access.axes | others) for value, access, _ in pieces)
            return x.builder.add_all(parts, x.dtype)
    return None


def _sum_by_factors(x: Expr, axes: int) -> Expr | None:
    """Return the factored sum, or None if `x` has no factors or they save too little."""
    builder = x.builder
    if x.axes.bit_count() < 2:
        return None
    terms = outer_terms(x)
    if terms is None and x.op is MUL:
        terms = _multiplied(*[outer_terms(arg) or [SummedProduct((arg,))] for arg in x.args])
    if terms is None:
        return None
    terms = [_renamed(term, term.summed & x.axes, _axes_of((x, *term.factors))) for term in terms]
    plans = [_elimination_order(term.factors, axes | term.summed) for term in terms]
    cost = sum(work for plan in plans for _, work in plan) + len(terms) * builder.volume(
        x.axes & ~axes
    )
    dense = builder.volume(x.axes) * max(builder.volume(term.summed) for term in terms) ** 0.5
    if 2 * cost > dense:
        return None
    # Cancellation happens in the sums that follow those over `axes`: over the terms' own axes,
    # and over the terms. `magnitudes` takes the same sums of absolute values, to detect it.
    parts, magnitudes = [], []
    for term, plan in zip(terms, plans):
        bits = [bit for bit, _ in plan]
        early = max(i for i, bit in enumerate(bits, 1) if bit & axes)
        factors = _eliminated(term.factors, bits[:early])
        parts.append(multiply_all(_eliminated(factors, bits[early:])))
        magnitudes.append(multiply_all(_eliminated(list(map(abs, factors)), bits[early:])))
    total = builder.add_all(parts, x.dtype)
    if (len(terms) == 1 and not terms[0].summed) or not _is_sum_of_squares(x):
        return total
    if total.axes:
        # Among so many sums, one would often cancel by chance. So there is no bailout, and
        # only a clamp that keeps a later square root from giving NaN.
        return (total < 0).where(0, total)
    if builder.for_gpu:
        return None
    builder.bailouts.append(total < builder.add_all(magnitudes, x.dtype) * _CANCELLED[x.dtype])
    return total


def _eliminated(factors: Sequence[Expr], bits: Iterable[int]) -> Sequence[Expr]:
    """Return the factors that are left after summing over each axis, given as a bit, in turn."""
    for bit in bits:
        inside = multiply_all(factor for factor in factors if factor.axes & bit)
        factors = (
            *(factor for factor in factors if not factor.axes & bit),
            _reduce_sum(inside, bit),
        )
    return factors


def _is_sum_of_squares(x: Expr) -> bool:
    parts = [x]
    for part in parts:
        if part.op is ADD or (part.op is SCALE and part.data > 0):
            parts += part.args
        elif part.op is not MUL or part.args[0] is not part.args[1]:
            return False
    return True


def _elimination_order(factors: Sequence[Expr], axes: int) -> list[tuple[int, int]]:
    """Return a greedy order for summing over `axes`: each axis as a bit, with its work."""
    volume = factors[0].builder.volume
    spans, plan = [factor.axes for factor in factors], []

    def joint(bit: int) -> int:
        return functools.reduce(operator.or_, (span for span in spans if span & bit))

    while axes:
        bit = min((1 << axis for axis in axes_in(axes)), key=lambda bit: volume(joint(bit)))
        plan.append((bit, volume(joint(bit))))
        spans = [span for span in spans if not span & bit] + [joint(bit) ^ bit]
        axes ^= bit
    return plan
