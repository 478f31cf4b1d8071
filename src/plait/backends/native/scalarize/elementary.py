"""Pointwise functions as inline arithmetic, since LLVM would call libm once for each lane.

Most reduce their argument to a short interval and evaluate a polynomial there. Clamps are written
as selects, which pass a NaN on where `minnum` and `maxnum` would drop it. The tables at the end
give the function for each pointwise primitive.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from plait.backends.native.kernel_ir import BOOL, F32, F64, FLOATS, I32, I64, ElementType
from plait.backends.native.scalarize.expr import Expr, split_scale
from plait.backends.native.scalarize.opcodes import (
    ABS,
    AND,
    BITCAST,
    CEIL,
    COPYSIGN,
    EQ,
    FLOOR,
    FMA,
    LE,
    LIBM_IF_LARGE,
    LSHR,
    LT,
    MUL,
    NE,
    OR,
    POW,
    ROUNDEVEN,
    SHL,
    SQRT,
    TRUNC,
    XOR,
    LibmData,
    LibmFunction,
    Opcode,
)

LN2 = Decimal("0.693147180559945309417232121458176568075500134360255254")
_HALF_PI = Decimal("1.570796326794896619231321691639751442098584699687552910")


class _FloatFormat(NamedTuple):
    """The layout of a float type, and the lengths of the series that reach its precision."""

    integer: ElementType  # of the same size
    fraction_bits: int
    bias: int
    exp_terms: int
    pade_order: int
    log_terms: int
    sine_terms: int
    largest_angle: float  # beyond it, range reduction with pi/2 as three floats is inexact

    @property
    def rounder(self) -> float:
        """Adding this rounds a float to an integer, left in the low bits with the bias added."""
        return 1.5 * 2**self.fraction_bits + self.bias


_FORMATS = {
    F32: _FloatFormat(I32, 23, 127, 7, 3, 4, 5, 1e5),
    F64: _FloatFormat(I64, 52, 1023, 13, 6, 10, 9, 1e9),
}


def fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return a.apply(FMA, b, c)


def as_bits(x: Expr) -> Expr:
    return x.builder.intern(BITCAST, (x,), _FORMATS[x.dtype].integer)


def as_float(bits: Expr) -> Expr:
    return bits.builder.intern(BITCAST, (bits,), F32 if bits.dtype == I32 else F64)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _clamp(x: Expr, low: float, high: float) -> Expr:
    x = (x > high).where(high, x)
    return (x < low).where(low, x)


def _range_reduced(x: Expr, period: Decimal, terms: int, offset: int = 0) -> tuple[Expr, Expr]:
    """Write `x` as `n * period + r` with `n` the nearest integer (Cody-Waite reduction).

    Return `n + offset + rounder`, whose low bits hold the integer, and `r`. The period is
    subtracted as a sum of `terms` floats, for precision.
    """
    rounder = _FORMATS[x.dtype].rounder + offset
    shifted = fma(x, float(1 / period), rounder)
    count = shifted - rounder
    for _ in range(terms):
        part = x.like(float(period)).data
        x, period = fma(count, -part, x), period - Decimal(part)
    return shifted, x


def _power_of_two(shifted: Expr) -> Expr:
    """Return `2 ** n`, given `n + rounder`."""
    return as_float(as_bits(shifted).apply(SHL, _FORMATS[shifted.dtype].fraction_bits))


def _small_expm1(r: Expr) -> Expr:
    """Return `exp(r) - 1` by its Taylor series, for `|r|` up to `ln(2) / 2`."""
    series = [1 / math.factorial(n) for n in range(2, _FORMATS[r.dtype].exp_terms + 1)]
    return fma(r * r, polynomial(r, series), r)


def exp(x: Expr) -> Expr:
    fmt = _FORMATS[x.dtype]
    low, high = -(fmt.bias + fmt.fraction_bits + 2), fmt.bias + 2
    shifted, r = _range_reduced(_clamp(x, low * math.log(2), high * math.log(2)), LN2, 2)
    # The power of two comes in two halves, so that it can underflow gradually and overflow.
    half = fma(shifted - fmt.rounder, 0.5, fmt.rounder)
    first, second = _power_of_two(half), _power_of_two(shifted - (half - fmt.rounder))
    return fma(_small_expm1(r), first, first) * second


def _moderate_expm1(x: Expr, terms: int = 2) -> Expr:
    """Return `exp(x) - 1`, for an `x` whose exponential is a normal float."""
    shifted, r = _range_reduced(x, LN2, terms)
    power = _power_of_two(shifted)
    return fma(_small_expm1(r), power, power - 1)


def expm1(x: Expr) -> Expr:
    return (x > 50).where(exp(x), _moderate_expm1(_clamp(x, -50, 50)))


def tanh(x: Expr) -> Expr:
    """Use the Padé form `exp(2r) = (even + odd) / (even - odd)`, so one division serves both."""
    magnitude, order = x.apply(ABS), _FORMATS[x.dtype].pade_order
    # One term of ln 2 is enough: where its error grows, the quotient no longer depends on it.
    shifted, r = _range_reduced((magnitude > 20).where(20, magnitude), LN2 / 2, 1, offset=-1)
    pade = [math.comb(order, n) / math.perm(2 * order, n) * 2**n for n in range(order + 1)]
    even, odd = polynomial(r * r, pade[::2]), fma(r * (r * r), polynomial(r * r, pade[3::2]), r)
    above = fma(_power_of_two(shifted) - 0.5, even + odd, odd)
    return as_float(
        as_bits(above / (above + (even - odd))) | as_bits(x).apply(XOR, as_bits(magnitude))
    )


def log(x: Expr) -> Expr:
    """Split off the exponent, and sum the series of `log(m)` in `s = (m - 1) / (m + 1)`."""
    fmt = _FORMATS[x.dtype]
    implicit_one = 2**fmt.fraction_bits
    is_denormal = x < 2.0 ** (1 - fmt.bias)
    # Offsetting the bits by those of sqrt(1/2) puts the mantissa between that and sqrt(2).
    offset = round((2 - math.sqrt(2)) * implicit_one)
    bits = as_bits(is_denormal.where(x * float(implicit_one), x)) + offset
    f = as_float((bits & (implicit_one - 1)) + (fmt.bias * implicit_one - offset)) - 1
    biased = as_float(
        bits.apply(LSHR, fmt.fraction_bits) | (fmt.bias + fmt.fraction_bits) * implicit_one
    )
    zero = float(implicit_one + fmt.bias)
    exponent = biased - is_denormal.where(x.like(zero + fmt.fraction_bits), zero)
    s = f / (f + 2)
    series = polynomial(s * s, [2 / (2 * n + 3) for n in range(fmt.log_terms)])
    result = fma(exponent, math.log(2), fma(s, fma(s * s, series, -f), f))
    at_edge = x.apply(EQ, 0).where(x.like(-math.inf), math.nan)
    return (x > 0).where((x < math.inf).where(result, x), at_edge)


def log1p(x: Expr) -> Expr:
    """Return `log(1 + x)`, with a correction for what rounding `1 + x` loses."""
    u = x + 1
    lost = (x - (u - 1)) / u
    return log(u) + ((u > 0) & (u < math.inf)).where(lost, 0)


def _sine(function: LibmFunction, x: Expr) -> Expr:
    """Return the sine or cosine. Lanes with too large an angle call libm."""
    fmt = _FORMATS[x.dtype]
    shifted, r = _range_reduced(x, _HALF_PI, 3)
    fast = turned_sine(r, as_bits(shifted) + ((function is LibmFunction.COS) - fmt.bias))
    data = LibmData(function, fmt.largest_angle)
    return x.builder.intern(LIBM_IF_LARGE, (fast, x, x), x.dtype, data)


def turned_sine(r: Expr, quadrant: Expr) -> Expr:
    """Return `sin(r + quadrant * pi / 2)`, for an integer `quadrant` and `|r|` up to `pi / 4`."""
    terms = range(1, _FORMATS[r.dtype].sine_terms)
    square = r * r
    odd = polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    even = polynomial(square, [1, *[(-1) ** n / math.factorial(2 * n) for n in terms]])
    near = (quadrant & 1).apply(EQ, 0).where(fma(r * square, odd, r), even)
    sign = (quadrant & 2).apply(SHL, 30 if r.dtype == F32 else 62)
    return as_float(as_bits(near).apply(XOR, sign))


def fmod(a: Expr, b: Expr) -> Expr:
    """Return C's exact `fmod`. The rounded quotient may be one too large, which is undone."""
    magnitude, period = a.apply(ABS), b.apply(ABS)
    periods = magnitude / period
    rest = fma(-periods.apply(TRUNC), period, magnitude)
    fast = (magnitude < period).where(a, (rest < 0).where(rest + period, rest).apply(COPYSIGN, a))
    data = LibmData(LibmFunction.FMOD, 2.0 ** _FORMATS[a.dtype].fraction_bits)
    return a.builder.intern(LIBM_IF_LARGE, (fast, periods, a, b), a.dtype, data)


def remainder(a: Expr, b: Expr) -> Expr:
    """Like `fmod`, but with the sign of the divisor."""
    rest = fmod(a, b)
    return (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).where(rest + b, rest)


@cache
def _fit(function: Callable[[float, float], float], limit: float, degree: int) -> list[float]:
    """Return the least-squares polynomial for `function(limit, t)`, for `t` in [-1, 1]."""
    chebyshev = np.polynomial.chebyshev
    points = chebyshev.chebpts1(400)
    values = np.array([function(limit, point) for point in points])
    series = chebyshev.chebfit(points, values, degree)
    # Fitting what is left over removes most of the first fit's rounding error.
    residuals = values - chebyshev.chebval(points.astype(np.longdouble), series)
    series += chebyshev.chebfit(points, residuals.astype(float), degree)
    return list(map(float, chebyshev.cheb2poly(series)))


def _erf_exponent(limit: float, t: float) -> float:
    """Return the smooth `g(x)` with `erfc(x) = exp(-x g(x))`. `t` maps to `x` in [0, limit]."""
    x = (t + 1) / 2 * limit
    return -(math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x))) / x


def erf(x: Expr) -> Expr:
    limit, degree = (4.0, 11) if x.dtype == F32 else (6.0, 33)
    magnitude = x.apply(ABS)
    magnitude = (magnitude > limit).where(limit, magnitude)
    exponent = polynomial(fma(magnitude, 2 / limit, -1), _fit(_erf_exponent, limit, degree))
    return _moderate_expm1(-magnitude * exponent, terms=1).apply(COPYSIGN, x)


def _scaled_erfc(limit: float, t: float) -> float:
    """Return `(1 + 2x) exp(x²) erfc(x)`, which is nearly flat. `t` is linear in `x / (x + 3)`."""
    ratio = (t + 1) / 2 * limit / (limit + 3)
    x = 3 * ratio / (1 - ratio)
    return (1 + 2 * x) * float(Decimal(math.erfc(x)) * (Decimal(x) ** 2).exp())


def erfc(x: Expr) -> Expr:
    limit, degree = (11.0, 10) if x.dtype == F32 else (26.5, 23)
    magnitude = x.apply(ABS)
    magnitude = (magnitude > 30).where(30, magnitude)
    tail = polynomial(
        fma(magnitude / (magnitude + 3), 2 + 6 / limit, -1), _fit(_scaled_erfc, limit, degree)
    )
    # The exponential would magnify the square's rounding error, so the exact part goes first.
    coarse = (magnitude * 64).apply(TRUNC) / 64
    decay = exp(-coarse * coarse) * exp((coarse - magnitude) * (coarse + magnitude))
    upper = tail / fma(magnitude, 2, 1) * decay
    return (x < 0).where(2 - upper, upper)


def power(x: Expr, exponent: float) -> Expr:
    """Return `x ** exponent`, by multiplications and square roots where the exponent allows."""
    if exponent == 0:
        return x.like(1)
    if abs(exponent) == 0.5:
        return x.apply(SQRT) if exponent > 0 else 1 / x.apply(SQRT)
    if x.dtype in FLOATS and (abs(exponent) > 64 or exponent % 0.5):
        return _fractional_power(x, exponent)
    if exponent % 1:
        result = power(x, math.trunc(exponent)) * power(x, math.copysign(0.5, exponent))
        return x.apply(EQ, -math.inf).where(math.inf if exponent > 0 else 0, abs(result))
    if exponent < 0:
        return power(1 / x, -exponent)
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _fractional_power(x: Expr, exponent: float) -> Expr:
    """Return `x ** exponent` for any exponent, which is first rounded to the type of `x`."""
    if x.dtype == F64 or not math.isfinite(exponent) or exponent % 1 == 0:
        return x.apply(POW, exponent)
    # The logarithm's rounding error is magnified, so it is taken in double precision.
    wide = x.builder.cast(x.apply(EQ, -math.inf).where(math.inf, x), F64)
    return x.builder.cast(exp(log(wide) * x.like(exponent).data), F32)


def _arctangent_ratio(limit: float, t: float) -> float:
    """Return `atan(x) / x`. `t` is linear in `x²`, for `x` in [0, limit]."""
    x = math.sqrt((t + 1) / 2) * limit
    return math.atan(x) / x


def atan2(y: Expr, x: Expr) -> Expr:
    abs_x, abs_y = x.apply(ABS), y.apply(ABS)
    is_steep = abs_y > abs_x
    low, high = is_steep.where(abs_x, abs_y), is_steep.where(abs_y, abs_x)
    ratio = low.apply(EQ, high).where((low > 0).where(x.like(1), 0), low / high)
    series = _fit(_arctangent_ratio, 1.0, 9 if x.dtype == F32 else 21)
    angle = ratio * polynomial(fma(ratio * ratio, 2, -1), series)
    angle = is_steep.where(math.pi / 2 - angle, angle)
    return (as_bits(x) < 0).where(math.pi - angle, angle).apply(COPYSIGN, y)


def _sqrt_one_minus_square(x: Expr) -> Expr:
    return ((1 - x) * (1 + x)).apply(SQRT)


def asinh(x: Expr) -> Expr:
    magnitude = x.apply(ABS)
    is_large = magnitude > 1e9
    excess = is_large.where(
        magnitude - 1,
        magnitude + magnitude * magnitude / (1 + fma(magnitude, magnitude, 1).apply(SQRT)),
    )
    return (log1p(excess) + is_large.where(x.like(math.log(2)), 0)).apply(COPYSIGN, x)


def acosh(x: Expr) -> Expr:
    is_large, above = x > 1e9, x - 1
    excess = is_large.where(above, above + above.apply(SQRT) * (x + 1).apply(SQRT))
    return log1p(excess) + is_large.where(x.like(math.log(2)), 0)


def hypot(a: Expr, b: Expr) -> Expr:
    a, b = a.apply(ABS), b.apply(ABS)
    high = maximum(a, b)
    ratio = high.apply(EQ, 0).where(0, minimum(a, b) / high)
    is_infinite = a.apply(EQ, math.inf) | b.apply(EQ, math.inf)
    return is_infinite.where(math.inf, high * fma(ratio, ratio, 1).apply(SQRT))


def xlogy(x: Expr, y: Expr) -> Expr:
    return (x.apply(EQ, 0) & y.apply(EQ, y)).where(0, x * log(y))


def atanh(x: Expr) -> Expr:
    magnitude = x.apply(ABS)
    return (log1p(magnitude * 2 / (1 - magnitude)) * 0.5).apply(COPYSIGN, x)


def _sign(x: Expr) -> Expr:
    return x if x.dtype == BOOL else (x > 0).where(1, (x < 0).where(x.like(-1), 0))


def maximum(a: Expr, b: Expr) -> Expr:
    """Return the larger operand, or NaN if either is NaN."""
    return a.apply(NE, a).where(a, (a > b).where(a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    """Return the smaller operand, or NaN if either is NaN."""
    return a.apply(NE, a).where(a, (a < b).where(a, b))


def _add(a: Expr, b: Expr) -> Expr:
    """Return `a + b`, so that a product cancels exactly against one of the opposite sign.

    An FMA would round only one of the two, and leave that rounding error as the result.
    """
    (p, x), (q, y) = split_scale(a), split_scale(b)
    return a.builder.add(a, b, may_cancel=p * q < 0 or x.op is y.op is MUL)


def _opcode(op: Opcode) -> Callable[..., Expr]:
    return lambda x, *others: x.apply(op, *others)


def _rounding(op: Opcode) -> Callable[[Expr], Expr]:
    return lambda x: x.apply(op) if x.dtype in FLOATS else x


# Keyed by the name of the primitive. `GENERAL` serves every element type, and `FLOATING` floats.
GENERAL: dict[str, Callable[..., Expr]] = {
    "add": _add,
    "sub": lambda a, b: a.builder.add(a, -b, may_cancel=True),
    "mul": Expr.__mul__,
    "neg": Expr.__neg__,
    "abs": Expr.__abs__,
    "sign": _sign,
    "where": Expr.where,
    "maximum": maximum,
    "minimum": minimum,
    "relu": lambda x: (x < 0).where(0, x),
    "gt": Expr.__gt__,
    "ge": lambda a, b: b.apply(LE, a),
    "bitwise_not": Expr.__invert__,
    "round": _rounding(ROUNDEVEN),
    "floor": _rounding(FLOOR),
    "ceil": _rounding(CEIL),
    "trunc": _rounding(TRUNC),
    "eq": _opcode(EQ),
    "ne": _opcode(NE),
    "lt": _opcode(LT),
    "le": _opcode(LE),
    "bitwise_and": _opcode(AND),
    "bitwise_or": _opcode(OR),
    "bitwise_xor": _opcode(XOR),
}
FLOATING: dict[str, Callable[..., Expr]] = {
    "div": Expr.__truediv__,
    "sqrt": _opcode(SQRT),
    "rsqrt": lambda x: 1 / x.apply(SQRT),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "sin": partial(_sine, LibmFunction.SIN),
    "cos": partial(_sine, LibmFunction.COS),
    "erf": erf,
    "pow": _opcode(POW),
    "atan2": atan2,
    "hypot": hypot,
    "aten.atan.default": lambda x: atan2(x, x.like(1)),
    "aten.atan2.default": atan2,
    "aten.asin.default": lambda x: atan2(x, _sqrt_one_minus_square(x)),
    "aten.acos.default": lambda x: atan2(_sqrt_one_minus_square(x), x),
    "aten.asinh.default": asinh,
    "aten.acosh.default": acosh,
    "aten.atanh.default": atanh,
    "aten.erfc.default": erfc,
    "aten.hypot.default": hypot,
    "aten.xlogy.Tensor": xlogy,
    "aten.fmod.Tensor": fmod,
    "aten.remainder.Tensor": remainder,
    "aten.fmax.default": lambda a, b: (a.apply(NE, a) | (b > a)).where(b, a),
    "aten.fmin.default": lambda a, b: (a.apply(NE, a) | (b < a)).where(b, a),
}

# About how many instructions the costly functions take. The others count as 1.
INSTRUCTION_COUNTS = {
    **dict.fromkeys(("exp", "tanh", "sigmoid", "sin", "cos"), 22),
    **dict.fromkeys(("log", "log1p", "expm1", "erf", "atan2"), 36),
    **{name: 40 for name in FLOATING if name.startswith("aten.")},
}
