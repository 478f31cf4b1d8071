"""Eigenvalues and singular values of the small matrix in each lane, by Jacobi's method.

A step rotates disjoint pairs of columns, and then shifts the columns by one place, so that a sweep
meets every pair once (the round-robin order of Brent and Luk). The code of one step is therefore
quadratic in the size, and its rotations hide each other's latency.

Every sum of products is written with explicit FMAs, so that a matrix has the same factors in
whichever kernel it is factorised.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from plait.backends.native.kernel_ir import F32, F64, I32, I64
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.iteration import iterate
from plait.backends.native.scalarize.opcodes import BITCAST, COPYSIGN, EQ, FMA, LSHR, SQRT
from plait.backends.native.sign_rule import sign_weights

_MOST_SWEEPS = 30
_LONGEST_UNROLLED_SORT = 4
# For each float type: its unit roundoff, its largest exponent, and the mask of its exponent's bits.
_ROUNDOFF = {F32: 2.0**-24, F64: 2.0**-53}
_EXPONENT = {F32: 126, F64: 1022}
_EXPONENT_BITS = {F32: (I32, 0xFF << 23), F64: (I64, 0x7FF << 52)}

# A real number is one expression, and a complex number is two.
Number = tuple[Expr, ...]
Vector = list[Number]


class Factors(NamedTuple):
    """The values, the columns of each matrix of vectors, and whether they are not to be trusted."""

    values: list[Expr]
    vectors: list[list[Vector]]
    has_failed: Expr


def eigh(lower: list[Vector], has_vectors: bool) -> Factors:
    """Factorise a Hermitian matrix, given the rows of its lower triangle. The values ascend."""
    n, model = len(lower), lower[0][0]
    dtype = model[0].dtype
    lower = [[*row[:i], row[i][:1]] for i, row in enumerate(lower)]
    lower, unit, is_finite = _normalised(lower, _EXPONENT[dtype] // 2 - 3)

    def is_large(lower: list[Vector], p: int, q: int) -> Expr:
        scale = abs(lower[p][p][0] * lower[q][q][0])
        bound = _fma(scale, scale.like(_ROUNDOFF[dtype] ** 2), scale.like(_floor(scale)))
        return _square(lower[q][p]) > bound

    def is_active(lower: list[Vector], *_: list[Vector]) -> Expr:
        return _any([is_large(lower, p, q) for q in range(n) for p in range(q)], lower[0][0][0])

    def step(lower: list[Vector], v: list[Vector]) -> list[list[Vector]]:
        a = {(i, j): x for i, row in enumerate(lower) for j, x in enumerate(row)}
        a |= {(j, i): conjugate(x) for (i, j), x in a.items() if i != j}
        pairs, order = _round(n)
        kept = [tuple(is_large(lower, p, q).where(x, 0) for x in a[p, q]) for p, q in pairs]
        turns = _rotations([(a[p, p][0], a[q, q][0], b) for (p, q), b in zip(pairs, kept)])
        for (p, q), turn in zip(pairs, turns):
            a[p, p], a[q, q] = (a[p, p][0] - turn.shift(),), (a[q, q][0] + turn.shift(),)
            a[p, q] = a[q, p] = tuple(x.like(0) for x in a[p, q])
        idle = [(i,) for i in range(n) if not any(i in pair for pair in pairs)]
        for k, ((p, q), turn) in enumerate(zip(pairs, turns)):
            for rows, other in [*((i, None) for i in idle), *zip(pairs[:k], turns)]:
                block = [turn.of(a[i, p], a[i, q]) for i in rows]
                if other:
                    block = list(zip(*[other.conjugate().of(*column) for column in zip(*block)]))
                for i, row in zip(rows, block):
                    a[i, p], a[i, q] = row
                    a[p, i], a[q, i] = map(conjugate, row)
        lower = [[a[order[i], order[j]] for j in range(i + 1)] for i in range(n)]
        return [lower, _rotated(v, turns)]

    v = _identity(n, model) if has_vectors else []
    lower, v = _iterate([lower, v], step, is_active, _MOST_SWEEPS, _steps_in_sweep(n))
    values, v = _sorted([row[-1][0] for row in lower], v)
    v = [_times(column, _gauge(column)) for column in v]
    return Factors([x * unit for x in values], [v] * has_vectors, ~is_finite | is_active(lower))


def svd(columns: list[Vector], left_count: int) -> Factors:
    """Factorise a square or tall matrix, by rotating its columns until they are orthogonal.

    The values descend. There are `left_count` left vectors, and no right ones if that is 0.
    """
    n, m, model = len(columns), len(columns[0]), columns[0][0]
    dtype, sweep = model[0].dtype, _steps_in_sweep(n)
    a, unit, is_finite = _normalised(columns, 29 if dtype == F32 else 160)  # fourth powers fit
    # Bounds on squares: of a cosine that is only rounding, of a cosine or an angle that leaves only
    # rounding behind, and of the norm of a column that has no direction worth finding.
    orthogonal, small = (2 + m / 2) * _ROUNDOFF[dtype] ** 2, _ROUNDOFF[dtype] / 4
    negligible = 2.0**-36 if dtype == F32 else 2.0**-108

    def step(a: list[Vector], v: list[Vector], count: list[Vector]) -> list[list[Vector]]:
        blocks, are_large = [], []
        for p, q in _round(n)[0]:
            first, second, product = _norm2(a[p]), _norm2(a[q]), _dot(a[p], a[q])
            scale, size = first * second, _square(product)
            is_turned = (size > scale * orthogonal) & (first > negligible) & (second > negligible)
            blocks.append((first, second, tuple(is_turned.where(x, 0) for x in product)))
            are_large.append(is_turned & (size > scale * small))
        turns = _rotations(blocks)
        are_large += [_square(turn.sine) > small for turn in turns]
        left = _any(are_large, count[0][0][0]).where(sweep, count[0][0][0] - 1)
        return [_rotated(a, turns), _rotated(v, turns), [[(left,)]]]

    def is_active(a: list[Vector], v: list[Vector], count: list[Vector]) -> Expr:
        return count[0][0][0] > 0

    # `count` is the number of steps that must still pass with no large rotation.
    v = _identity(n, model) if left_count else []
    a, v, _ = state = _iterate(
        [a, v, [[(model[0].like(sweep),)]]], step, is_active, _MOST_SWEEPS, sweep
    )
    has_failed, squares = ~is_finite | is_active(*state), [-_norm2(column) for column in a]
    squares, both = _sorted(squares, [x + y for x, y in zip(a, v)])
    norms = [(-x).apply(SQRT) for x in squares]
    if not left_count:
        return Factors([x * unit for x in norms], [], has_failed)
    u, v = [], []
    for column, square, norm in zip(both, squares, norms):
        gauge, inverse = _gauge(column[m:]), (-square > negligible).where(1 / norm, 0)
        u.append(_times(column[:m], tuple(x * inverse for x in _phase(column[m:]))))
        v.append(_times(column[m:], gauge))
    rank = functools.reduce(operator.add, [(-x > negligible).where(x.like(1), 0) for x in squares])
    u += [[tuple(x.like(0) for x in model)] * m] * (left_count - n)
    return Factors([x * unit for x in norms], [_completed(u, rank), v], has_failed)


def _normalised(a: list[Vector], exponent: int) -> tuple[list[Vector], Expr, Expr]:
    """Scale `a` by a power of two, so that its entries' sizes sum to about `2 ** exponent`.

    Also return the factor that undoes this, and whether the entries are finite. A large exponent
    keeps the squares of small entries from underflowing.
    """
    parts = [abs(x) for vector in a for number in vector for x in number]
    dtype, shrink = parts[0].dtype, 2.0 ** -len(parts).bit_length()
    total = _sum_of_products((x, x.like(shrink)) for x in parts)
    least = 2.0 ** (exponent - _EXPONENT[dtype]) * shrink
    (integer, mask), builder = _EXPONENT_BITS[dtype], total.builder
    bits = builder.intern(BITCAST, ((total > least).where(total, least),), integer)
    unit = builder.intern(BITCAST, (bits & mask,), dtype) * (2.0**-exponent / shrink)
    return [_times(vector, (1 / unit,)) for vector in a], unit, total < math.inf


def _floor(like: Expr) -> float:
    """Return a square so small that it counts as zero, and yet not denormal."""
    return 2.0 ** (6 - _EXPONENT[like.dtype])


class _Rotation(NamedTuple):
    """The unitary matrix `[[cosine, sine], [-conj(sine), cosine]]`."""

    cosine: Expr
    sine: Number
    gap: Expr  # between the eigenvalues of the 2 by 2 matrix that it diagonalises, with a sign

    def shift(self) -> Expr:
        """Return by how much it raises the second diagonal entry, and lowers the first."""
        return _square(self.sine) * self.gap

    def conjugate(self) -> "_Rotation":
        return self._replace(sine=conjugate(self.sine))

    def of(self, x: Number, y: Number) -> tuple[Number, Number]:
        """Return the row `[x, y]` times the matrix."""
        minus = conjugate(tuple(-part for part in self.sine))
        first = _product((self.cosine,), x, _product(minus, y))
        return first, _product((self.cosine,), y, _product(self.sine, x))


def _rotations(blocks: Sequence[tuple[Expr, Expr, Number]]) -> list[_Rotation]:
    """Return the least rotation that diagonalises each matrix `[[a, b], [conj(b), d]]`.

    Each is given as `(a, d, b)`. They advance together, since each is one long dependency chain.
    """
    halves = [(d - a) * 0.5 for a, d, _ in blocks]
    squares = [_square(b) for _, _, b in blocks]
    radii = [_fma(x, x, square).apply(SQRT) for x, square in zip(halves, squares)]
    sides = [abs(x) + radius for x, radius in zip(halves, radii)]
    inverses = _inverse_roots([_fma(side, side, square) for side, square in zip(sides, squares)])
    turns = []
    for (_, _, b), x, square, radius, side, inverse in zip(
        blocks, halves, squares, radii, sides, inverses
    ):
        is_turned = square > _floor(x)
        signed = is_turned.where(inverse.apply(COPYSIGN, x), 0)
        cosine = is_turned.where(side * inverse, 1)
        turns.append(_Rotation(cosine, _product((signed,), b), 2 * radius.apply(COPYSIGN, x)))
    return turns


def _inverse_roots(xs: Sequence[Expr]) -> list[Expr]:
    """Return each `1 / sqrt(x)` of a normal float, without the divider, which `sqrt` keeps busy.

    Halving the exponent's bits gives an estimate `y` within 4%. Each refinement multiplies it by
    the series of `(1 - e) ** -0.5`, where `e = 1 - x y y`.
    """
    if not xs:
        return []
    dtype, builder = xs[0].dtype, xs[0].builder
    start = 0x5F3759DF if dtype == F32 else 0x5FE6EB50C7B537A9
    bits = [builder.intern(BITCAST, (x,), _EXPONENT_BITS[dtype][0]) for x in xs]
    ys = [builder.intern(BITCAST, (start - x.apply(LSHR, 1),), dtype) for x in bits]
    for is_cubic in (True, dtype == F64):
        errors = [(-(x * y)).apply(FMA, y, 1) for x, y in zip(xs, ys)]
        series = [
            e.apply(FMA, 5 / 16, 3 / 8).apply(FMA, e, 0.5) if is_cubic else 0.5 for e in errors
        ]
        ys = [(y * e).apply(FMA, factor, y) for y, e, factor in zip(ys, errors, series)]
    return ys


def _steps_in_sweep(n: int) -> int:
    return n - 1 + n % 2


def _round(n: int) -> tuple[list[tuple[int, int]], list[int]]:
    """Return the pairs of positions that a step rotates, and the columns' order after it.

    An odd number of columns go round in a circle. If `n` is even, the last one stays.
    """
    circle = _steps_in_sweep(n)
    pairs = [(0, circle)] * (circle < n) + [(k, circle - k) for k in range(1, (circle + 1) // 2)]
    return pairs, [*range(1, circle), 0, *range(circle, n)]


def _rotated(columns: list[Vector], turns: Sequence[_Rotation]) -> list[Vector]:
    """Return the columns after one step."""
    if not columns:
        return []
    (pairs, order), rows = _round(len(columns)), [list(row) for row in zip(*columns)]
    for row in rows:
        for (p, q), turn in zip(pairs, turns):
            row[p], row[q] = turn.of(row[p], row[q])
    return [[row[j] for row in rows] for j in order]


def _sorted(keys: list[Expr], columns: list[Vector]) -> tuple[list[Expr], list[Vector]]:
    """Return the keys in ascending order, and any columns in the same order."""
    n = len(keys)

    def step(top: list[Vector], columns: list[Vector]) -> list[list[Vector]]:
        """Make an even and an odd pass of exchanges between neighbours."""
        rows, swaps = [list(row) for row in (*top, *zip(*columns))], {}
        for row in rows:
            for i in (*range(0, n - 1, 2), *range(1, n - 1, 2)):
                if i not in swaps:  # the first row holds the keys
                    swaps[i] = row[i + 1][0] < row[i][0]
                x, y = row[i : i + 2]
                row[i : i + 2] = _where(swaps[i], y, x), _where(swaps[i], x, y)
        return [rows[:1], [list(column) for column in zip(*rows[1:])]]

    def is_active(top: list[Vector], _: list[Vector]) -> Expr:
        return _any([y < x for (x,), (y,) in zip(top[0], top[0][1:])], top[0][0][0])

    state: list[list[Vector]] = [[[(key,) for key in keys]], columns]
    if n > _LONGEST_UNROLLED_SORT:
        state = _iterate(state, step, is_active, (n + 1) // 2)
    else:
        for _ in range((n + 1) // 2):
            state = step(*state)
    return [key for (key,) in state[0][0]], state[1]


def _phase(column: Vector) -> Number:
    """Return the unit number that makes a fixed weighted sum of the column's entries positive.

    Which way a rotation turns can hang on the last bit of an entry, so without this a vector's sign
    would too. `SignRule` does the same to LAPACK's vectors.
    """
    weights = sign_weights(len(column))
    total = _dot(column, [(column[0][0].like(weight),) for weight in weights])
    if len(total) == 1:
        return ((total[0] < 0).where(total[0].like(-1), 1),)
    is_usable, inverse = _square(total) > _floor(total[0]), 1 / _square(total).apply(SQRT)
    return is_usable.where(total[0] * inverse, 1), is_usable.where(total[1] * inverse, 0)


def _gauge(column: Vector) -> Number:
    """Return the column's `_phase`, divided by its norm, which rounding has moved from 1."""
    square = _norm2(column)
    return _product((_fma(square, square.like(-0.5), square.like(1.5)),), _phase(column))


def _completed(columns: list[Vector], rank: Expr) -> list[Vector]:
    """Replace the zero columns that follow `rank` orthonormal ones, so that all are orthonormal."""

    def step(u: list[Vector], count: list[Vector]) -> list[list[Vector]]:
        # The axis of the shortest row has at least `1 / sqrt(rows)` of its length outside the span.
        rank, rows = count[0][0][0], [list(row) for row in zip(*u)]
        least, axis = _norm2(rows[0]), rank.like(0)
        for i, row in enumerate(rows[1:], 1):
            is_less = _norm2(row) < least
            least, axis = is_less.where(_norm2(row), least), is_less.where(i, axis)
        zeros = [rank.like(0)] * (len(u[0][0]) - 1)
        x = [(axis.apply(EQ, i).where(rank.like(1), 0), *zeros) for i in range(len(rows))]
        for _ in range(2):
            along = [tuple(-part for part in _dot(column, x)) for column in u]
            for i, row in enumerate(rows):
                for entry, factor in zip(row, along):
                    x[i] = _product(entry, factor, x[i])
        x = _times(x, (1 / _norm2(x).apply(SQRT),))
        u = [[_where(rank.apply(EQ, j), *pair) for pair in zip(x, u[j])] for j in range(len(u))]
        return [u, [[(rank + 1,)]]]

    def is_active(u: list[Vector], count: list[Vector]) -> Expr:
        return count[0][0][0] < len(u)

    return _iterate([columns, [[(rank,)]]], step, is_active, len(columns))[0]


def _iterate(
    state: list[list[Vector]],
    step: Callable[..., list[list[Vector]]],
    is_active: Callable[..., Expr],
    limit: int,
    steps: int = 1,
) -> list[list[Vector]]:
    """Like `iterate`, for a state of several matrices, which the functions take as arguments."""

    def flat(matrices: list[list[Vector]]) -> list[Expr]:
        return [x for matrix in matrices for vector in matrix for number in vector for x in number]

    def nested(exprs: list[Expr]) -> list[list[Vector]]:
        rest = iter(exprs)
        return [[[tuple(next(rest) for _ in x) for x in vector] for vector in a] for a in state]

    return nested(
        iterate(
            flat(state),
            lambda exprs: flat(step(*nested(exprs))),
            lambda exprs: is_active(*nested(exprs)),
            limit,
            steps,
        )
    )


def conjugate(x: Number) -> Number:
    return x if len(x) == 1 else (x[0], -x[1])


def _fma(a: Expr, b: Expr, c: Expr | None) -> Expr:
    return a * b if c is None else a.apply(FMA, b, c)


def _product(x: Number, y: Number, plus: Number | None = None) -> Number:
    """Return `x * y + plus`. Either factor may be real where the other is complex."""
    parts: list[Expr | None] = list(plus or [None] * max(len(x), len(y)))
    for i, a in enumerate(x):
        for j, b in enumerate(y):
            parts[i ^ j] = _fma(-a if i and j else a, b, parts[i ^ j])
    return tuple(part for part in parts if part is not None)


def _sum_of_products(pairs: Iterable[tuple[Expr, Expr]]) -> Expr:
    total = None
    for a, b in pairs:
        total = _fma(a, b, total)
    assert total is not None
    return total


def _square(x: Number) -> Expr:
    """Return the squared modulus."""
    return _sum_of_products(zip(x, x))


def _norm2(x: Vector) -> Expr:
    """Return the squared norm."""
    return _sum_of_products((part, part) for number in x for part in number)


def _dot(x: Vector, y: Vector) -> Number:
    """Return the inner product, in which `x` is conjugated."""
    total = _product(conjugate(x[0]), y[0])
    for a, b in zip(x[1:], y[1:]):
        total = _product(conjugate(a), b, total)
    return total


def _times(x: Vector, factor: Number) -> Vector:
    return [_product(factor, number) for number in x]


def _where(test: Expr, x: Number, y: Number) -> Number:
    return tuple(map(test.where, x, y))


def _any(tests: Iterable[Expr], like: Expr) -> Expr:
    return functools.reduce(operator.or_, tests, like.like(1) < 0)


def _identity(n: int, like: Number) -> list[Vector]:
    zero = tuple(x.like(0) for x in like)
    return [[(like[0].like(i == j), *zero[1:]) for i in range(n)] for j in range(n)]
