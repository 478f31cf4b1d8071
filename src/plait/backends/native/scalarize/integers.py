"""Division of integers, as in the index of a hash table or of a periodic grid.

SIMD units have none, so quotients are estimated in double precision and then corrected. A divisor
that is zero or huge makes the kernel bail out. A GPU's thread divides exactly.
"""

from collections.abc import Callable

from plait.backends.native.kernel_ir import F64, I64
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import EQ, FLOOR, NE, QUOTIENT

_LARGEST_DIVISOR = 2.0**51


def _divided(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return Python's `divmod(a, b)`.

    The floor of a rounded quotient is exact below 2**53. For a larger `a`, a first step leaves a
    remainder that is small enough.
    """
    builder = a.builder
    if builder.for_gpu:
        return _divided_exactly(a, b)
    divisor, quotient = builder.cast(b, F64), builder.zero(a.dtype)
    builder.bailouts.append(b.apply(EQ, 0) | (abs(divisor) > _LARGEST_DIVISOR))
    for step in range(2 if a.dtype == I64 else 1):
        estimate = (builder.cast(a, F64) / divisor).apply(FLOOR)
        if step == 0:  # it may not fit, if the divisor is 1 or -1
            builder.bailouts.append(~(estimate < 2.0 ** (63 if a.dtype == I64 else 31)))
        part = builder.cast(estimate, a.dtype)
        quotient, a = quotient + part, a - part * b
    return quotient, a


def _divided_exactly(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    is_zero, negates = b.apply(EQ, 0), b.apply(EQ, -1)
    a.builder.bailouts.append(is_zero)
    quotient = a.builder.intern(QUOTIENT, (a, (is_zero | negates).where(1, b)), a.dtype)
    quotient = negates.where(-a, quotient)
    rest = a - quotient * b
    was_rounded_up = rest.apply(NE, 0) & (rest < 0).apply(NE, b < 0)
    return was_rounded_up.where(quotient - 1, quotient), was_rounded_up.where(rest + b, rest)


def remainder(a: Expr, b: Expr) -> Expr:
    """Return the remainder that has the sign of the divisor."""
    if b.is_constant and b.data > 0 and b.data.bit_count() == 1:
        return a & b.data - 1
    return _divided(a, b)[1]


def fmod(a: Expr, b: Expr) -> Expr:
    """Return the remainder that has the sign of the dividend."""
    rest = remainder(a, b)
    return (rest.apply(NE, 0) & (a < 0).apply(NE, b < 0)).where(rest - b, rest)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "aten.remainder.Tensor": remainder,
    "aten.fmod.Tensor": fmod,
    "aten.floor_divide.default": lambda a, b: _divided(a, b)[0],
}
