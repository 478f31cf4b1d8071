"""Truncated Taylor series of values that depend on a scalar `t`, and arithmetic on them.

Two graphs are built at once. The values of the *symbolic* graph stand for functions of `t`. It
holds the user's program, and the formulas that rules add to it. The *emitted* graph is the result
of the pass, and holds their Taylor coefficients at `t = 0`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from plait.ir import Value
from plait.ops.base import Tangent
from plait.ops.constants import zeros
from plait.transforms.rewrites.matching import is_zero


class Scaled(NamedTuple):
    """An emitted value times a number, which is applied as late as possible.

    Integrating a series divides coefficient `k` by `k`, and differentiating it multiplies by `k`.
    The two cancel wherever only linear ops lie between them.
    """

    value: Value
    factor: Fraction = Fraction(1)

    def emit(self, unit: Fraction = Fraction(1)) -> Value:
        """Emit the product, divided by `unit`."""
        return self.value if self.factor == unit else self.value * float(self.factor / unit)


# A Taylor coefficient. None is a symbolic zero.
Coefficient = Scaled | None


class SeriesRule(NamedTuple):
    """How to extend the series of a node's results.

    `emit(k)` returns coefficient `k >= 1` of each result. It may read the results' coefficients
    below `k`, the operands' up to `k`, and those of the symbolic values `reads` up to `k - lag`.
    """

    emit: Callable[[int], Sequence[Coefficient]]
    reads: Sequence[Value] = ()
    lag: int = 0


class SeriesTable:
    """The coefficients that have been emitted so far, for each symbolic value."""

    def __init__(self, order: int) -> None:
        self.order = order
        self.known: dict[Value, list[Coefficient]] = defaultdict(list)
        self.varying: set[Value] = set()  # the values that may depend on `t`
        self.integrals: dict[Value, Value] = {}  # the inverse of `derivative`
        self._derivatives: dict[Value, Value] = {}

    def derivative(self, x: Value) -> Tangent:
        """Return the symbolic value that stands for `dx / dt`, or None if `x` is constant."""
        if x not in self.varying:
            return None
        if x not in self._derivatives:
            self._derivatives[x] = slope = Value(x.type)
            self.integrals[slope] = x
            self.varying.add(slope)
        return self._derivatives[x]

    def primal(self, x: Value) -> Value:
        """Return the emitted value of `x` at `t = 0`."""
        first = self.known[x][0]
        return first.emit() if first else zeros(x.type)

    def at(self, x: Value | None, k: int) -> Coefficient:
        """Return coefficient `k` of `x`."""
        return None if x is None or (k and x not in self.varying) else self.known[x][k]

    def product(self, multiply: Callable[..., Value], a: Value, b: Value, k: int) -> Coefficient:
        """Emit coefficient `k` of the bilinear `multiply(a, b)`: the Cauchy product."""
        return self.partial_product(multiply, a, b, k, range(k + 1))

    def partial_product(
        self, multiply: Callable[..., Value], a: Value, b: Value, k: int, span: Iterable[int]
    ) -> Coefficient:
        """Emit the terms of the Cauchy product that take the coefficients `span` of `a`."""
        pairs = [(self.at(a, j), self.at(b, k - j)) for j in span]
        return total(scaled(multiply(u.emit(), v.emit())) for u, v in pairs if u and v)


def scaled(value: Tangent, factor: Fraction = Fraction(1)) -> Coefficient:
    """Return `factor * value` as a coefficient, which is None for structural zeros."""
    return None if value is None or is_zero(value) else Scaled(value, factor)


def times(coefficient: Coefficient, factor: Fraction | int) -> Coefficient:
    return coefficient and Scaled(coefficient.value, coefficient.factor * factor)


def total(terms: Iterable[Coefficient]) -> Coefficient:
    """Emit the sum of some coefficients."""
    result = None
    for term in filter(None, terms):
        result = result._replace(value=result.value + term.emit(result.factor)) if result else term
    return result
