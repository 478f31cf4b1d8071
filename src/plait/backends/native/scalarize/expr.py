"""Scalar expressions for one example, and the builder that shares and simplifies them.

An expression stands for one number at each position of the looped axes that it depends on, which
are its `axes`, a bit set. So `tanh(x[i] * w[i])` is the same few expressions however long the axis
`i` is. The scheduler decides later which loops compute them. `opcodes.py` lists the operations.

The builder hash-conses expressions and folds constants. It also moves signs and small powers of two
outwards into `SCALE` nodes, so that `a - b` and `2 * (b - a)` share one subtraction.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from plait.backends.native.kernel_ir import BOOL, F32, FLOATS, I32, I64, ElementType
from plait.backends.native.scalarize.opcodes import (
    ABS,
    ADD,
    AND,
    BAIL_OUT,
    CAST,
    COMPARISONS,
    CONST,
    CONSTANTS,
    DIV,
    EQ,
    LE,
    LT,
    MUL,
    NE,
    OR,
    SCALE,
    SELECT,
    STRUCTURAL_CONST,
    UNFUSED,
    XOR,
    Opcode,
)

# The factors that may move out of products. Signs and powers of two do not change rounding.
SCALES = frozenset(sign * 2.0**n for sign in (1, -1) for n in range(-10, 11))

_FOLDS: dict[Opcode, Callable[..., Any]] = {
    EQ: operator.eq,
    NE: operator.ne,
    LT: operator.lt,
    LE: operator.le,
    AND: operator.and_,
    OR: operator.or_,
    XOR: operator.xor,
    ABS: abs,
}


class TooLarge(Exception):
    """The kernel has more expressions than are worth compiling."""


def axes_in(axes: int) -> Iterator[int]:
    """Yield the axes in a bit set in increasing order, which is outermost loop first."""
    while axes:
        lowest = axes & -axes
        yield lowest.bit_length() - 1
        axes ^= lowest


class Expr:
    """A value, a buffer or an effect. Equal values are one object, so compare them with `is`.

    Python's operators build new expressions, and turn a number into a constant of the same type.
    """

    __slots__ = ("args", "axes", "builder", "data", "dtype", "id", "op", "varying")

    builder: ExprBuilder
    op: Opcode
    args: tuple[Expr, ...]
    data: Any
    dtype: ElementType
    axes: int  # the looped axes that it depends on, as a bit set
    varying: bool  # whether it differs between examples
    id: int  # greater than that of any argument

    @property
    def is_constant(self) -> bool:
        """Whether this is a constant, structural or not. Its value is then `data`."""
        return self.op in CONSTANTS

    @property
    def is_zero(self) -> bool:
        """Whether this is a structural zero, whose product even with inf or NaN is zero."""
        return self.op is STRUCTURAL_CONST and self.data == 0

    def like(self, other: Expr | float) -> Expr:
        """Return `other` as an expression. A number takes the element type of `self`."""
        return other if isinstance(other, Expr) else self.builder.const(other, self.dtype)

    def apply(self, op: Opcode, *others: Expr | float) -> Expr:
        """Return `op(self, *others)`, as `ExprBuilder.apply` builds it."""
        return self.builder.apply(op, self, *map(self.like, others))

    def where(self, a: Expr | float, b: Expr | float) -> Expr:
        """Return `a` where `self` is true, and `b` elsewhere. One of them must be an `Expr`."""
        typed = a if isinstance(a, Expr) else b
        assert isinstance(typed, Expr)
        return self.builder.select(self, typed.like(a), typed.like(b))

    def __add__(self, other: Expr | float) -> Expr:
        return self.builder.add(self, self.like(other))

    def __sub__(self, other: Expr | float) -> Expr:
        return self.builder.add(self, -self.like(other))

    def __rsub__(self, other: float) -> Expr:
        return self.builder.add(self.like(other), -self)

    def __mul__(self, other: Expr | float) -> Expr:
        return self.builder.mul(self, self.like(other))

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.builder.div(self, self.like(other))

    def __rtruediv__(self, other: float) -> Expr:
        return self.builder.div(self.like(other), self)

    def __neg__(self) -> Expr:
        return self.builder.scale(-1.0, self)

    def __abs__(self) -> Expr:
        factor, base = split_scale(self)
        return self if self.is_zero else self.builder.scale(abs(factor), base.apply(ABS))

    def __lt__(self, other: Expr | float) -> Expr:
        return self.apply(LT, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return self.like(other).apply(LT, self)

    def __and__(self, other: Expr | int) -> Expr:
        return self.apply(AND, other)

    def __or__(self, other: Expr | int) -> Expr:
        return self.apply(OR, other)

    def __invert__(self) -> Expr:
        return self.apply(XOR, -1)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        args = [f"e{arg.id}" for arg in self.args] + [str(self.data)] * (self.data is not None)
        return f"e{self.id} = {self.op.name.lower()}({', '.join(args)})"


def split_scale(x: Expr) -> tuple[float, Expr]:
    """Return `(factor, base)` such that `x` is `factor * base`, and `base` is not a `SCALE`."""
    return (x.data, x.args[0]) if x.op is SCALE else (1.0, x)


def _rounded(value: Any, dtype: ElementType) -> Any:
    """Return the Python number that `value` becomes in `dtype`. Integers wrap around."""
    if dtype == F32:
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    if dtype in (I32, I64):
        half = 2**31 if dtype == I32 else 2**63
        return (int(value) + half) % (2 * half) - half
    return bool(value) if dtype == BOOL else float(value)


class ExprBuilder:
    """Makes the expressions of one kernel, and raises `TooLarge` after `limit` of them.

    `lengths` holds the length of each axis. The arithmetic methods simplify, and `intern` and
    `create` do not.

    A kernel `for_gpu` addresses memory for each example alone. It bails out only where eager code
    would fail or wait for the device, since finding out whether it did so takes a wait.
    """

    def __init__(
        self, lengths: Iterable[int], limit: float = math.inf, for_gpu: bool = False
    ) -> None:
        self.lengths = list(lengths)
        self.limit, self.for_gpu = limit, for_gpu
        self.bailouts: list[Expr] = []  # conditions under which ATen must run instead
        self.origins: dict[Expr, int] = {}  # for each, the first instruction that has it
        self._count = 0
        self._known: dict[Any, Any] = {}

    def new_axis(self, like: int) -> int:
        """Add an axis of the same length as the axis `like`, and return its number."""
        self.lengths.append(self.lengths[like])
        return len(self.lengths) - 1

    def volume(self, axes: int) -> int:
        """Return the product of the lengths of the axes in a bit set."""
        return math.prod(self.lengths[axis] for axis in axes_in(axes))

    def create(
        self,
        op: Opcode,
        args: tuple[Expr, ...],
        data: Any,
        dtype: ElementType,
        axes: int,
        varying: bool,
    ) -> Expr:
        """Return a new expression, without looking for an equal one."""
        self._count += 1
        if self._count > self.limit:
            raise TooLarge
        x = Expr()
        x.builder, x.op, x.args, x.data, x.dtype = self, op, args, data, dtype
        x.axes, x.varying, x.id = axes, varying, self._count
        return x

    def intern(
        self,
        op: Opcode,
        args: tuple[Expr, ...],
        dtype: ElementType,
        data: Any = None,
        axes: int | None = None,
        varying: bool = False,
    ) -> Expr:
        """Return the one expression with this opcode, arguments, type and data.

        It has the axes of its arguments unless `axes` is given. It is varying if an argument is, or
        if `varying` is true.
        """
        key = (op, args, data, dtype)
        x = self._known.get(key)
        if x is None:
            inherited = 0
            for arg in args:
                inherited |= arg.axes
                varying = varying or arg.varying
            axes = inherited if axes is None else axes
            x = self._known[key] = self.create(op, args, data, dtype, axes, varying)
        return x

    def memoized(self, key: Any, create: Callable[[], Any]) -> Any:
        """Return `create()`, which is called only once for each `key` in this kernel."""
        if key not in self._known:
            self._known[key] = create()
        return self._known[key]

    def bail_out(self, condition: Expr) -> Expr:
        """Return the `BAIL_OUT` for one of the `bailouts`."""
        return self.intern(BAIL_OUT, (condition,), BOOL, self.origins[condition])

    def const(self, value: Any, dtype: ElementType, op: Opcode = CONST) -> Expr:
        """Return the constant `value`, rounded to `dtype`."""
        key = (op, repr(value), dtype)
        x = self._known.get(key)
        if x is None:
            rounded = _rounded(value, dtype)
            same = (op, repr(rounded), dtype)
            x = self._known.get(same) or self.create(op, (), rounded, dtype, 0, False)
            self._known[key] = self._known[same] = x
        return x

    def zero(self, dtype: ElementType) -> Expr:
        """Return the structural zero."""
        return self.const(0, dtype, STRUCTURAL_CONST)

    def apply(self, op: Opcode, *args: Expr) -> Expr:
        """Return `op(*args)`, for a pointwise opcode that has no method of its own here."""
        dtype = BOOL if op in COMPARISONS else args[0].dtype
        if op in _FOLDS and all(arg.is_constant for arg in args):
            return self.const(_FOLDS[op](*[arg.data for arg in args]), dtype)
        if dtype == BOOL and (op is AND or op is OR):
            for a, b in (args, args[::-1]):
                if a.is_constant:
                    return b if a.data == (op is AND) else a
        return self.intern(op, args, dtype)

    def select(self, test: Expr, a: Expr, b: Expr) -> Expr:
        if test.is_constant:
            return a if test.data else b
        return a if a is b else self.intern(SELECT, (test, a, b), a.dtype)

    def cast(self, x: Expr, dtype: ElementType) -> Expr:
        if x.dtype == dtype:
            return x
        if x.is_constant and abs(x.data) < 2**31:
            return self.const(x.data, dtype, x.op)
        return x.apply(NE, 0) if dtype == BOOL else self.intern(CAST, (x,), dtype)

    def scale(self, factor: float, x: Expr) -> Expr:
        """Return `factor * x`, as a `SCALE` if that is exact and otherwise as a `MUL`."""
        if factor == 1 or x.is_zero:
            return x
        if x.is_constant:
            return self.const(
                (factor if x.dtype in FLOATS else int(factor)) * x.data, x.dtype, x.op
            )
        inner, base = split_scale(x)
        if factor * inner == 1:
            return base
        if factor * inner in SCALES and x.dtype in FLOATS:
            return self.intern(SCALE, (base,), x.dtype, factor * inner)
        return self.intern(MUL, (self.const(factor, x.dtype), x), x.dtype)

    def add(self, a: Expr, b: Expr, may_cancel: bool = False) -> Expr:
        """Return `a + b`. With `may_cancel`, a product in it is rounded before it is added."""
        if a.dtype == BOOL:
            return a | b
        if b.is_constant:
            a, b = b, a
        if b.is_zero:
            return a
        if a.is_constant:
            if a.is_zero or (a.data == 0 and not b.is_constant):
                return b
            if b.is_constant:
                return self.const(a.data + b.data, a.dtype, a.op if a.op is b.op else CONST)
            return self.intern(ADD, (self.const(a.data, a.dtype), b), a.dtype)
        (p, a), (q, b) = split_scale(a), split_scale(b)
        if a is b and p + q != 0:
            return self.mul(self.const(p + q, a.dtype), a)
        if a.id > b.id or (a is b and p < 0):
            p, a, q, b = q, b, p, a
        # With a common factor outside, a - b and b - a are one subtraction.
        low, high = sorted((abs(p), abs(q)))
        common = math.copysign(low if low > 1 else min(high, 1.0), p)
        terms = (self.scale(p / common, a), self.scale(q / common, b))
        is_unfused = may_cancel and a.dtype in FLOATS and MUL in (a.op, b.op)
        return self.scale(common, self.intern(ADD, terms, a.dtype, UNFUSED if is_unfused else None))

    def mul(self, a: Expr, b: Expr) -> Expr:
        if a.is_zero or b.is_zero:
            return a if a.is_zero else b
        if a.dtype == BOOL:
            return a & b
        if b.is_constant:
            a, b = b, a
        if b.is_constant:
            is_structural = STRUCTURAL_CONST in (a.op, b.op) and a.data * b.data != 0
            return self.const(
                a.data * b.data, a.dtype, STRUCTURAL_CONST if is_structural else CONST
            )
        if a.is_constant:
            if a.data in SCALES:
                return self.scale(float(a.data), b)
            sign = -1 if a.data < 0 and a.dtype in FLOATS else 1
            q, b = split_scale(b)
            product = self.intern(MUL, (self.const(sign * a.data, a.dtype), b), a.dtype)
            return self.scale(sign * q, product)
        (p, a), (q, b) = split_scale(a), split_scale(b)
        product = self.intern(MUL, (a, b) if a.id < b.id else (b, a), a.dtype)
        return self.scale(p, self.scale(q, product))

    def div(self, a: Expr, b: Expr) -> Expr:
        if a.is_zero:
            return a
        if b.is_constant and b.data in SCALES:
            return self.scale(1 / b.data, a)
        if a.is_constant and b.is_constant and b.data != 0:
            quotient = a.data / b.data
            return self.const(quotient, a.dtype, a.op if quotient else CONST)
        factor, a = split_scale(a)
        if a.op is DIV and a.args[1] is b and a.args[0].is_constant and a.args[0].data == 1:
            return self.scale(factor, a * a)  # the derivative of a reciprocal
        return self.scale(factor, self.intern(DIV, (a, b), a.dtype))

    def add_all(self, terms: Iterable[Expr], dtype: ElementType) -> Expr:
        """Return the sum of `terms`. Repeats become multiples, and each scale is applied once."""
        counts: dict[Expr, int] = {}
        for term in terms:
            counts[term] = counts.get(term, 0) + 1
        by_scale: dict[float, Expr] = {}
        for term, count in counts.items():
            if term.is_zero:
                continue
            factor, base = split_scale(term * count if count > 1 else term)
            signed, size = (base if factor > 0 else -base), abs(factor)
            by_scale[size] = by_scale[size] + signed if size in by_scale else signed
        total = self.zero(dtype)
        for size, part in by_scale.items():
            total += self.scale(size, part)
        return total


def reachable(roots: Iterable[Expr]) -> list[Expr]:
    """Return `roots` and all that they depend on, with arguments before their users."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        for arg in stack.pop().args:
            if arg not in seen:
                seen.add(arg)
                stack.append(arg)
    return sorted(seen, key=operator.attrgetter("id"))
