"""Symbolic sizes: integers that stand for the length of an axis in every call of a graph.

A `ShapeEnv` owns some symbols, and the guards on them. Each thread *binds* the symbols to the sizes
of its current call. A `Dim` is a polynomial in the symbols, and may stand wherever a shape or an
op's attribute has an int. Code that was written for ints stays right, at the price of guards:

| Code | Result | Guard |
|---|---|---|
| `n + 1`, `n * m`, `n // 2`, `n / 3` | A `Dim`, or for a float a `Formula` | None |
| `n == m` | Whether they are equal for all sizes | None |
| `equal(n, m)`, `n < m`, `max(n, m)` | The answer for the bound sizes | That it stays the answer |
| `int(n)`, `range(n)`, `float(n)` | The bound value | That it keeps this value |
| `hint(n)`, `estimate(n)` | The bound value, a typical one | None, so use them only for costs |

Every symbol is at least 2, since 0 and 1 change the meaning of a shape.
"""

from __future__ import annotations

import functools
import math
import operator
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from plait.ir.source import Source, user_source

# A product of factors, each a Python expression in the list `s` of the symbols' values.
_Monomial = tuple[str, ...]
_Terms = dict[_Monomial, int]

SMALLEST = 2
_MODERATE = 64
_FIXING = re.compile(r"eq\(s\[\d+\] - \d+, 0\)")
_SYMBOL = re.compile(r"s\[(\d+)\]")


class _Binding(threading.local):
    def __init__(self, first: list[Any]) -> None:
        self.values = first


class ShapeEnv:
    """The symbols of one trace, and the guards under which its graphs are valid.

    `bound.values` has this thread's value of each symbol. Assign a new list to it for each call.
    """

    is_exported = False  # whether the symbols stand for PyTorch's. See `exported_sizes`.
    adopt: ClassVar[Callable[[Any], Any]]  # converts one of PyTorch's symbolic numbers to ours

    def __init__(self) -> None:
        self._first: list[Any] = []  # the values that the symbols were made with
        self.bound = _Binding(self._first)
        # What each symbol equals, given the guards: itself, a constant, or a `Dim` in the others.
        self.symbols: list[Any] = []
        self.results: dict[Any, Any] = {}  # of arithmetic that needs no guard
        self.version = 0  # how often `symbols` has been rewritten
        # Python expressions in `s`, each with the user's line that it came from.
        self.guards: dict[str, Source | None] = {}
        self._tests: dict[tuple[int, int | None], Callable[[Sequence[Any]], Any]] = {}
        # The symbols whose values come from a tensor's data, and so are bound while a graph runs.
        self.from_data: set[int] = set()

    def symbol(self, value: int, *, is_from_data: bool = False) -> Dim:
        """Return a new symbol, bound to `value`."""
        assert value >= SMALLEST, value
        index = len(self.symbols)
        if self.bound.values is not self._first:
            self.bound.values = [*self.bound.values, value]
        self._first.append(value)
        self.symbols.append(Dim(self, {(f"s[{index}]",): 1}))
        self.from_data.update([index] * is_from_data)
        self.guards[f"s[{index}] >= {SMALLEST}"] = None
        return self.symbols[index]

    def decide(self, condition: str) -> bool:
        """Return whether `condition` holds for the bound sizes, and guard that answer."""
        holds = bool(compiled(condition)(self.bound.values))
        self._guard(condition if holds else f"not {condition}")
        return holds

    def _guard(self, condition: str) -> None:
        if condition not in self.guards:
            self.guards[condition] = user_source()

    def guards_at(self, index: int | None) -> list[str]:
        """Return the guards to check once symbol `index` of `from_data` is bound.

        With None, return those on the other symbols alone.
        """
        latest = [(max(symbols_in(x) & self.from_data, default=None), x) for x in [*self.guards]]
        return [guard for at, guard in latest if at == index]

    def holds(self, values: Sequence[Any], index: int | None = None) -> bool:
        """Return whether the `guards_at(index)` hold for these values of the symbols."""
        key = len(self.guards), index
        if (test := self._tests.get(key)) is None:
            test = self._tests[key] = compiled(" and ".join(self.guards_at(index)) or "True")
        return test(values)

    def failure(self, values: Sequence[Any]) -> str | None:
        """Describe the first of `guards_at(None)` that fails for these values, if one does."""
        for guard in self.guards_at(None):
            if not compiled(guard)(values):
                source, is_fixed = self.guards[guard], _FIXING.fullmatch(guard)
                problem = "needs a fixed size" if is_fixed else "depends on how sizes compare"
                return f"{source or 'the compiled code'} {problem}"
        return None

    def shown(self, number: Symbolic) -> Any:
        """Return `number` in PyTorch's own symbols, if that is how PyTorch must see it, or None."""
        return None

    def eliminate(self, zero: Dim) -> None:
        """Rewrite the symbols, given a guard that `zero` is 0, so that `==` knows it too."""
        while isinstance(zero := zero.resolved(), Dim):
            zero //= math.gcd(*zero.terms.values())
            found = sorted(symbols_in(zero.code), reverse=True)
            # No size may be expressed in one that is bound later.
            for index in [i for i in found if i in self.from_data][:1] or found:
                if (sign := zero.terms.get((f"s[{index}]",))) in (1, -1):
                    return self._replace(index, Dim(self, {(f"s[{index}]",): 1}) - zero * sign)
            self.fix(found[0])

    def fix(self, index: int) -> None:
        """Guard that a symbol keeps its bound value, and replace it by that."""
        self._guard(f"eq(s[{index}] - {self.bound.values[index]}, 0)")
        self._replace(index, self.bound.values[index])

    def _replace(self, index: int, new: Any) -> None:
        codes = [code_of(x) for x in (*self.symbols, new)]
        self.version += 1
        table: list[Any] = [Dim(self, {(f"s[{i}]",): 1}) for i in range(len(self.symbols))]
        table[index] = compiled(codes.pop())(table)
        self.symbols = [compiled(code)(table) for code in codes]


class Symbolic:
    """A number that depends on the symbols of `env`. `code` computes it from their values, `s`."""

    __slots__ = ("_resolved", "_version", "code", "env")

    def __init__(self, env: ShapeEnv, code: str) -> None:
        self.env, self.code = env, code
        self._version = env.version
        self._resolved: Any = None

    def resolved(self) -> Any:
        """Return this number in the symbols that no guard has eliminated. It may be a constant."""
        if self._version != self.env.version:
            self._resolved, self._version = self.at(self.env.symbols), self.env.version
        return self if self._resolved is None else self._resolved

    def at(self, values: Sequence[Any]) -> Any:
        """Return this number for these values of the symbols, which may be symbolic in turn."""
        return compiled(self.code)(values)

    def __eq__(self, other: object) -> bool:
        a, b = self.resolved(), resolved(unwrap(other))
        if not isinstance(a, Symbolic):
            return not isinstance(b, Symbolic) and a == b
        return isinstance(b, Symbolic) and a.code == b.code and a.env is b.env

    def __hash__(self) -> int:
        return id(self.env) >> 4  # a guard may yet make any two numbers of one `env` equal

    def __repr__(self) -> str:
        return _SYMBOL.sub(r"s\1", code_of(self.resolved()))

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __float__(self) -> float:
        return float(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(fixed(self), dtype)

    def __lt__(self, other: Any) -> bool:
        return _is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return _is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not _is_less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _is_less(self, other)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __add__(self, other: Any) -> Any:
        return _apply("+", self, other)

    def __radd__(self, other: Any) -> Any:
        return _apply("+", other, self)

    def __sub__(self, other: Any) -> Any:
        return _apply("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _apply("-", other, self)

    def __mul__(self, other: Any) -> Any:
        return _apply("*", self, other)

    def __rmul__(self, other: Any) -> Any:
        return _apply("*", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return _apply("//", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _apply("//", other, self)

    def __mod__(self, other: Any) -> Any:
        return _apply("%", self, other)

    def __rmod__(self, other: Any) -> Any:
        return _apply("%", other, self)

    def __truediv__(self, other: Any) -> Any:
        return _apply("/", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _apply("/", other, self)

    def __pow__(self, other: Any) -> Any:
        return _apply("**", self, other)

    def __rpow__(self, other: Any) -> Any:
        return _apply("**", other, self)


class Dim(Symbolic):
    """A symbolic integer, as a polynomial. A quotient that is not exact is a factor of its own."""

    __slots__ = ("terms",)

    def __init__(self, env: ShapeEnv, terms: _Terms) -> None:
        self.terms = terms
        products = (
            " * ".join(factors if count == 1 and factors else (str(count), *factors))
            for factors, count in sorted(terms.items(), reverse=True)
        )
        super().__init__(env, " + ".join(products).replace("+ -", "- "))

    def __index__(self) -> int:
        return fixed(self)

    def __floor__(self) -> Any:
        return self

    __ceil__ = __round__ = __trunc__ = __floor__


class Formula(Symbolic):
    """A symbolic float, such as `1 / n`. It is computed as Python would, in the order written."""

    __slots__ = ()

    def __floor__(self) -> Any:
        return Dim(self.env, {(f"floor({self.code})",): 1}).resolved()

    def __ceil__(self) -> Any:
        return Dim(self.env, {(f"ceil({self.code})",): 1}).resolved()

    def __round__(self) -> Any:
        return Dim(self.env, {(f"round({self.code})",): 1}).resolved()

    def __trunc__(self) -> Any:
        return math.ceil(self) if self < 0 else math.floor(self)


def resolved(x: Any) -> Any:
    """Return a `Symbolic` in its simplest form under the guards, and anything else as it is."""
    return x.resolved() if isinstance(x, Symbolic) else x


def unwrap(x: Any) -> Any:
    """Return the number behind a `torch.SymInt` or `SymFloat`, and else `x` itself."""
    if isinstance(x, torch.SymInt | torch.SymFloat):
        return x.node.number if hasattr(x.node, "number") else ShapeEnv.adopt(x)
    return x


def is_symbolic(x: Any) -> bool:
    """Return whether `x` is a number that can differ between calls."""
    return isinstance(x, Symbolic) and isinstance(x.resolved(), Symbolic)


def hint(x: Any) -> Any:
    """Return the value of a number for the bound sizes, with no guard."""
    return x.at(x.env.bound.values) if isinstance(x, Symbolic) else x


def estimate(x: Any) -> Any:
    """Return a typical value of a number, with no guard, to compare with a threshold.

    The trace will serve later calls too, so small bound sizes are taken to be moderate.
    """
    if not isinstance(x, Symbolic):
        return x
    return x.at([max(n if type(n) is int else 0, _MODERATE) for n in x.env.bound.values])


def fixed(x: Any) -> Any:
    """Return the value of a number for the bound sizes, and guard that it keeps that value."""
    value = hint(x)
    equal(x, value)
    return value


def guarded(x: Any) -> Any:
    """Like `fixed`, but a quotient such as `n // 8` leaves `n` free.

    The result may then differ from `x` under `==`, so it suits Python's loops, and not a type.
    """
    if isinstance(x := resolved(x), Dim) and "(" in x.code:
        x.env.decide(f"eq({code_of(x - hint(x))}, 0)")
        return hint(x)
    return fixed(x)


def equal(a: Any, b: Any) -> Any:
    """Return whether two numbers are equal for the bound sizes, and guard that answer."""
    if not (isinstance(a, Symbolic) or isinstance(b, Symbolic)):
        return a == b
    if a == b:
        return True
    gap = a - b
    if not isinstance(gap, Symbolic) or _least(gap) > 0 or _least(-gap) > 0:
        return gap == 0
    holds = gap.env.decide(f"eq({gap.code}, 0)")
    if holds and isinstance(gap, Dim):
        gap.env.eliminate(gap)
    return holds


def of_positive(name: str, x: Any) -> Any:
    """Return a function of `math` that is defined for all positive numbers, such as `sqrt`."""
    if isinstance(x := resolved(x), Symbolic) and x > 0:
        return Formula(x.env, f"of_positive({name!r}, {x.code})")
    return getattr(math, name)(x)


def is_known_less(a: Any, b: Any) -> bool:
    """Return whether `a < b` for all sizes. It adds no guard, and may miss a proof."""
    return _least(b - a) > 0


def code_of(x: Any) -> str:
    """Return a Python expression in `s` for a number, symbolic or not."""
    return x.code if isinstance(x, Symbolic) else repr(x)


def tuple_code(numbers: Sequence[Any]) -> str:
    """Like `code_of`, for a tuple of numbers."""
    return f"({''.join(code_of(n) + ', ' for n in numbers)})"


def symbols_in(code: str) -> set[int]:
    """Return the positions of the symbols that an expression reads."""
    return set(map(int, _SYMBOL.findall(code)))


@functools.lru_cache(maxsize=4096)
def compiled(code: str) -> Callable[[Sequence[Any]], Any]:
    """Return an expression in `s` as a function of `s`."""
    return eval(compile(f"lambda s: {code}", "<plait sizes>", "eval"), SCOPE)


# The names that the code of a number or of a guard may use.
SCOPE = {"eq": equal, "floor": math.floor, "ceil": math.ceil, "inf": math.inf, "nan": math.nan}
SCOPE["of_positive"] = of_positive


def _least(x: Any) -> float:
    """Return a lower bound of a number, which is -inf unless it grows with every symbol."""
    if not isinstance(x, Symbolic):
        return x
    if not isinstance(x, Dim) or not all(
        count > 0 and all(map(_SYMBOL.fullmatch, factors))
        for factors, count in x.terms.items()
        if factors
    ):
        return -math.inf
    return sum(count * SMALLEST ** len(factors) for factors, count in x.terms.items())


def _is_less(a: Any, b: Any) -> bool:
    gap = b - a
    if not isinstance(gap, Symbolic) or _least(gap) > 0:
        return _least(gap) > 0
    return _least(-gap) < 0 and gap.env.decide(f"{gap.code} > 0")


_NUMBERS = frozenset({Dim, Formula, int, float, bool})
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "/": operator.truediv,
    "**": operator.pow,
}


def _apply(sign: str, a: Any, b: Any) -> Any:
    """Return `a sign b` for two numbers, of which at least one is `Symbolic`."""
    if type(a) not in _NUMBERS or type(b) not in _NUMBERS:
        a, b = (x.item() if isinstance(x, np.number) else unwrap(x) for x in (a, b))
        if type(a) not in _NUMBERS or type(b) not in _NUMBERS:
            return NotImplemented
    a, b = resolved(a), resolved(b)
    owner = a if isinstance(a, Symbolic) else b
    if not isinstance(owner, Symbolic):
        return _OPERATORS[sign](a, b)
    env = owner.env
    if isinstance(b, Symbolic) and b.env is not env:
        return _OPERATORS[sign](a, fixed(b))
    if sign not in ("+", "-", "*") or Formula in (type(a), type(b)) or float in (type(a), type(b)):
        return _compute(env, sign, a, b)
    key = env.version, sign, code_of(a), code_of(b)  # PyTorch repeats a few products very often
    if key not in env.results:
        env.results[key] = _compute(env, sign, a, b)
    return env.results[key]


def _compute(env: ShapeEnv, sign: str, a: Any, b: Any) -> Any:
    if sign in ("/", "//", "%") and not b:
        raise ZeroDivisionError("division by zero")
    if sign == "/" or isinstance(a, Formula | float) or isinstance(b, Formula | float):
        return Formula(env, f"({code_of(a)}) {sign} ({code_of(b)})")
    if sign == "**":
        b = fixed(b)
        return math.prod([a] * b) if b >= 0 else Formula(env, f"({code_of(a)}) ** {b}")
    if sign == "%":
        return a - a // b * b
    if sign == "//":
        return _quotient(env, _terms(a), _terms(b))
    terms = dict(_terms(a)) if sign != "*" else {}
    for theirs, count in _terms(b).items():
        if sign != "*":
            terms[theirs] = terms.get(theirs, 0) + (count if sign == "+" else -count)
            continue
        for ours, times in _terms(a).items():
            factors = tuple(sorted(ours + theirs))
            terms[factors] = terms.get(factors, 0) + count * times
    return _number(env, terms)


def _terms(x: Any) -> _Terms:
    return x.terms if isinstance(x, Dim) else {(): int(x)}


def _number(env: ShapeEnv, terms: _Terms) -> Any:
    terms = {factors: count for factors, count in terms.items() if count}
    return Dim(env, terms) if any(terms) else terms.get((), 0)


def _quotient(env: ShapeEnv, top: _Terms, bottom: _Terms) -> Any:
    """Return `top // bottom`, by long division. What does not divide becomes one factor."""
    whole, rest, divisor = 0, _number(env, top), _number(env, bottom)
    lead = max(bottom, key=_degree)
    for _ in range(4 * len(top) * len(bottom)):
        for factors in sorted(terms := _terms(rest), key=_degree, reverse=True):
            left = _without_factors(factors, lead)
            if terms[factors] and left is not None and terms[factors] % bottom[lead] == 0:
                step = _number(env, {left: terms[factors] // bottom[lead]})
                whole, rest = whole + step, rest - step * divisor
                break
        else:
            break
    if isinstance(rest, Dim) and not isinstance(divisor, Dim):  # so `(n + 1) // 2` has one form
        step = _number(env, {factors: count // divisor for factors, count in rest.terms.items()})
        whole, rest = whole + step, rest - step * divisor
    if not isinstance(rest, Dim) and not (rest and isinstance(divisor, Dim)):
        return whole + (rest and rest // divisor)
    common = math.gcd(*_terms(rest).values(), *bottom.values())
    rest, divisor = (
        _number(env, {factors: count // common for factors, count in _terms(x).items()})
        for x in (rest, divisor)
    )
    return whole + Dim(env, {(f"(({code_of(rest)}) // ({code_of(divisor)}))",): 1})


def _degree(factors: _Monomial) -> tuple[int, _Monomial]:
    return len(factors), factors


def _without_factors(factors: _Monomial, removed: _Monomial) -> _Monomial | None:
    left = list(factors)
    for factor in removed:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)
