"""The functions that a CPU's kernels take from the C library, written for a GPU's thread.

NVIDIA's own come with the CUDA toolkit, which users need not have. All work on doubles.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial

from plait.backends.native.kernel_ir import F64, I64, ElementType
from plait.backends.native.llvm.arithmetic import write_pointwise
from plait.backends.native.llvm.text import FunctionBody, Module, constant
from plait.backends.native.scalarize.elementary import (
    LN2,
    as_bits,
    as_float,
    exp,
    fma,
    polynomial,
    turned_sine,
)
from plait.backends.native.scalarize.expr import Expr, ExprBuilder, reachable
from plait.backends.native.scalarize.opcodes import COPYSIGN, EQ, INPUT, LE, LSHR, NE, TRUNC
from plait.backends.native.target import Target

_FRACTION = 2**52 - 1  # the mask of a double's fraction
_TABLE_BITS = 1216  # of 2 / pi. They reach 190 bits below the last one of the largest double.
_STEP = 2.0**40  # the quotient that one step of `fmod` removes
_STEPS = 54  # which span all doubles

# An unevaluated sum of two doubles, of which the second is far smaller.
Pair = tuple[Expr, Expr]


def define_math_function(module: Module, name: str, target: Target) -> str:
    """Add the function for the `LibmFunction` of this name, and return its name."""
    write, arity = _WRITERS[name]
    code, args = FunctionBody(module), ["%a", "%b"][:arity]
    code.emit(f"ret double {write(code, target, *args)}")
    return module.define(code, ", ".join(f"double {x}" for x in args), result="double")


def _evaluate(
    code: FunctionBody,
    target: Target,
    function: Callable[..., Expr],
    args: Sequence[str],
    dtypes: Sequence[ElementType] = (F64, F64),
) -> str:
    """Emit `function`, which takes and returns expressions, for the LLVM values `args`."""
    builder = ExprBuilder(())
    values = {builder.create(INPUT, (), None, t, 0, True): x for x, t in zip(args, dtypes)}
    result = function(*values)
    for x in reachable([result]):
        if x.is_constant:
            values[x] = constant(x.data, x.dtype)
        elif x not in values:
            values[x] = write_pointwise(code, x, [values[arg] for arg in x.args], 1, target)
    return values[result]


@cache
def _two_over_pi() -> list[int]:
    """Return `2 / pi * 2**_TABLE_BITS` as signed words, lowest first, by Machin's formula."""
    one = 1 << _TABLE_BITS + 64

    def arctangent(inverse: int) -> int:
        return sum((-1) ** k * (one // inverse ** (2 * k + 1) // (2 * k + 1)) for k in range(300))

    bits = (2 * one << _TABLE_BITS) // (16 * arctangent(5) - 4 * arctangent(239))
    return [((bits >> 64 * i) + 2**63) % 2**64 - 2**63 for i in range(_TABLE_BITS // 64 + 3)]


def _write_sine(turns: int, code: FunctionBody, target: Target, x: str) -> str:
    """Emit `sin(x + turns * pi / 2)` for `|x|` of at least 1, by Payne-Hanek reduction.

    The bits of `2 / pi` that would only add whole turns are skipped. The next 192, times the
    significand, give the quadrant and 126 bits of the angle within it.
    """
    bits = code.assign(f"bitcast double {x} to i64")
    exponent = code.assign(f"and i64 {code.assign(f'lshr i64 {bits}, 52')}, 2047")
    significand = code.assign(f"or i64 {code.assign(f'and i64 {bits}, {_FRACTION}')}, {2**52}")
    shift = code.sub(_TABLE_BITS - 190 + 1075, exponent)
    first = code.gep(code.module.table(_two_over_pi()), code.assign(f"lshr i64 {shift}, 6"), 8)
    words = [code.load(code.gep(first, i, 8), I64) for i in range(4)]
    window = [code.intrinsic("fshr", I64, 1, words[i + 1], words[i], str(shift)) for i in range(3)]
    factor, *parts = (code.assign(f"zext i64 {word} to i128") for word in (significand, *window))
    low, middle, high = (code.assign(f"mul i128 {factor}, {part}") for part in parts)
    total = code.assign(f"add i128 {middle}, {code.assign(f'lshr i128 {low}, 64')}")
    total = code.assign(f"add i128 {total}, {code.assign(f'shl i128 {high}, 64')}")
    # Read as a signed number, the fraction is the distance to the nearest quadrant.
    fraction = code.assign(f"shl i128 {total}, 2")
    whole, upper, lower = (
        code.assign(f"trunc i128 {code.assign(f'lshr i128 {wide}, {down}')} to i64")
        for wide, down in ((total, 126), (fraction, 64), (fraction, 0))
    )

    def sine(x: Expr, whole: Expr, upper: Expr, lower: Expr) -> Expr:
        cast = partial(x.builder.cast, dtype=F64)
        angle = fma(cast(lower.apply(LSHR, 1)), 2.0**-63, cast(upper)) * (math.pi / 2**65)
        quadrant = (upper < 0).where(whole + 1, whole)
        angle, quadrant = (x < 0).where(-angle, angle), (x < 0).where(-quadrant, quadrant)
        return (abs(x) < math.inf).where(turned_sine(angle, quadrant + turns), math.nan)

    return _evaluate(code, target, sine, [x, whole, upper, lower], [F64, I64, I64, I64])


def _write_fmod(code: FunctionBody, target: Target, a: str, b: str) -> str:
    """Emit the exact remainder, by long division with ever smaller multiples of `b`."""
    evaluate = partial(_evaluate, code, target, dtypes=[F64] * 2)
    rest, least = (code.intrinsic("fabs", F64, 1, x) for x in (a, b))

    def raised(period: Expr, rest: Expr) -> Expr:
        return (period * _STEP).apply(LE, rest).where(period * _STEP, period)

    def reduced(period: Expr, rest: Expr) -> Expr:
        rest = fma(-(rest / period).apply(TRUNC), period, rest)
        return (rest < 0).where(rest + period, rest)

    def lowered(period: Expr, least: Expr) -> Expr:
        return (period > least).where(period * (1 / _STEP), period)

    with code.loop(_STEPS, carried=[(F64, least)]) as up:
        up.values = [evaluate(raised, [up.values[0], rest])]
    with code.loop(_STEPS, carried=[(F64, up.values[0]), (F64, rest)]) as down:
        down.values = [evaluate(lowered, [down.values[0], least]), evaluate(reduced, down.values)]
    return evaluate(lambda rest, a: rest.apply(COPYSIGN, a), [down.values[1], a])


def _plus(a: Expr, b: Expr) -> Expr:
    """Return `a + b`, with any product in it rounded first."""
    return a.builder.add(a, b, may_cancel=True)


def _exact_sum(large: Expr, small: Expr) -> Pair:
    total = _plus(large, small)
    return total, _plus(small, -_plus(total, -large))


def _exact_product(a: Expr, b: Expr) -> Pair:
    return a * b, fma(a, b, -(a * b))


def _precise_log(x: Expr) -> Pair:
    """Return the logarithm of a positive finite `x` to about 65 bits.

    With `x = 2**k * m`, it is `k ln 2 + 2 s + s**3 (2/3 + 2/5 s**2 + ...)` for
    `s = (m - 1) / (m + 1)`. The first three terms are taken in pairs of doubles.
    """
    is_denormal = x < 2.0**-1022
    offset = round((2 - math.sqrt(2)) * 2**52)  # puts m between sqrt(1/2) and sqrt(2)
    bits = as_bits(is_denormal.where(x * 2.0**54, x)) + offset
    m = as_float((bits & _FRACTION) + ((1023 << 52) - offset))
    k = x.builder.cast(bits.apply(LSHR, 52), F64) - is_denormal.where(x.like(1077), 1023)
    below, above = m - 1, m + 1
    s = below / above
    s_low = fma(-s, m - (above - 1), fma(-s, above, below)) / above
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    cube_low += square_low * s + square * s_low * 3
    tail = square * polynomial(square, [2 / (2 * n + 5) for n in range(12)])
    series, series_low = _exact_sum(x.like(2 / 3), tail)
    series_low += float(Fraction(2, 3) - Fraction(2 / 3))
    term, term_low = _exact_product(cube, series)
    near, near_low = _exact_sum(s * 2, term)
    short_ln2 = math.floor(LN2 * 2**40) / 2**40  # its product with k is exact
    total, low = _exact_sum(k * short_ln2, near)
    low += near_low + s_low * 2 + term_low + cube * series_low + cube_low * series
    return _exact_sum(total, fma(k, float(LN2 - Decimal(short_ln2)), low))


def _power(x: Expr, y: Expr) -> Expr:
    """Return C's `pow`. The exponential magnifies the logarithm's error up to 745 times."""
    size = abs(x)
    high, low = _precise_log(size)
    is_ordinary = (size > 0) & (size < math.inf)
    high = is_ordinary.where(high, size.apply(EQ, 0).where(-math.inf, size))
    product, error = _exact_product(high, y)
    rough = exp(product)
    is_finite = (abs(product) < 746) & (rough < math.inf)
    result = is_finite.where(fma(rough, fma(low, y, error), rough), rough)
    result = size.apply(EQ, 1).where(1, result)
    is_whole = y.apply(TRUNC).apply(EQ, y)
    is_odd = is_whole & (y * 0.5).apply(TRUNC).apply(NE, y * 0.5)
    result = is_odd.where(result.apply(COPYSIGN, x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).where(math.nan, result)
    return y.apply(EQ, 0).where(1, result)


_WRITERS: dict[str, tuple[Callable[..., str], int]] = {
    "SIN": (partial(_write_sine, 0), 1),
    "COS": (partial(_write_sine, 1), 1),
    "FMOD": (_write_fmod, 2),
    "POW": (lambda code, target, *args: _evaluate(code, target, _power, args), 2),
}
