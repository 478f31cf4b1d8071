"""Lowerings of the pointwise functions that take several primitives.

Each selects its branches with `where`. That gives PyTorch's derivative at a kink, and avoids
formulas that have a kink where the function is smooth.
"""

import math
from collections.abc import Callable
from typing import Any

from plait.ir import Type, Value
from plait.ops import pointwise as p
from plait.ops.constants import full
from plait.ops.slicing import concat, narrow, resized
from plait.tracing.aten.rules.registry import UNUSED, axis, coerce, lowers, opmath_type


def _formula(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a rule from a function of real values. Half precision is rounded once, at the end."""

    def rule(out: Type, *arguments: Any) -> Any:
        if out.dtype.is_complex:
            return NotImplemented
        return function(
            *[coerce(x, opmath_type(out)) if isinstance(x, Value) else x for x in arguments]
        )

    return rule


lowers("log2")(_formula(lambda x: p.log(x) / math.log(2)))
lowers("log10")(_formula(lambda x: p.log(x) / math.log(10)))
lowers("exp2")(_formula(lambda x: p.tensor_power(2, x)))
lowers("tan")(_formula(lambda x: p.sin(x) / p.cos(x)))
lowers("frac")(_formula(lambda x: x - p.trunc(x)))
lowers("deg2rad")(_formula(lambda x: x * (math.pi / 180)))
lowers("rad2deg")(_formula(lambda x: x * (180 / math.pi)))
lowers("silu")(_formula(lambda x: x * p.sigmoid(x)))
lowers("mish")(_formula(lambda x: x * p.tanh(_softplus(x, 1, 40))))
lowers("celu")(_formula(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha)))
lowers("leaky_relu", "_prelu_kernel")(_formula(lambda x, slope: p.where(p.gt(x, 0), x, x * slope)))
lowers("hardtanh")(_formula(lambda x, low, high: _between(x, low, high, low, x, high)))
lowers("hardsigmoid")(_formula(lambda x: _between(x, -3, 3, 0, (x + 3) / 6, 1)))
lowers("hardswish")(_formula(lambda x: _between(x, -3, 3, 0, x * (x + 3) / 6, x)))
lowers("threshold")(_formula(lambda x, limit, value: p.where(p.le(x, limit), value, x)))
lowers("hardshrink")(_formula(lambda x, gap: p.where(p.le(p.absolute(x), gap), 0, x)))
lowers("softshrink")(
    _formula(lambda x, gap: p.where(p.le(p.absolute(x), gap), 0, x - gap * p.sign(x)))
)


def _between(x: Value, low: float, high: float, below: Any, inside: Value, above: Any) -> Value:
    """Return `below` where `x <= low`, `above` where `x >= high`, and `inside` elsewhere."""
    return p.where(p.le(x, low), below, p.where(p.ge(x, high), above, inside))


@lowers("cosh")
@_formula
def _cosh(x: Value) -> Value:
    up, down = p.exp(x * 0.5), p.exp(x * -0.5)  # exp(x) would overflow before the result does
    return (0.5 * up) * up + (0.5 * down) * down


@lowers("sinh")
@_formula
def _sinh(x: Value) -> Value:
    up, down = p.expm1(x * 0.5), p.expm1(x * -0.5)
    return (0.5 * up) * (up + 2) - (0.5 * down) * (down + 2)


def _softplus(x: Value, beta: float, threshold: float) -> Value:
    # The branch not taken is given a harmless argument, or its derivative would be inf * 0.
    is_linear = p.gt(x * beta, threshold)
    return p.where(is_linear, x, p.log1p(p.exp(p.where(is_linear, 0, x * beta))) / beta)


def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    is_positive = p.gt(x, 0)
    curve = p.expm1(p.where(is_positive, 0, x) * input_scale) * (alpha * scale)
    return p.where(is_positive, x * scale, curve)


lowers("softplus")(_formula(_softplus))
lowers("elu")(_formula(_elu))


@lowers("gelu")
@_formula
def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + p.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + p.erf(x * math.sqrt(0.5)))


@lowers("log_sigmoid_forward")
@_formula
def _log_sigmoid(x: Value) -> list[Any]:
    is_negative = p.lt(x, 0)
    tail = p.exp(p.where(is_negative, x, -x))
    return [p.where(is_negative, x, 0) - p.log1p(tail), UNUSED]


@lowers("log_sigmoid_backward")
def _log_sigmoid_backward(out: Type, grad: Value, x: Value, _: Value) -> Value:
    return coerce(grad, out) * p.sigmoid(-x)


def _log_add_exp(a: Value, b: Value) -> Value:
    is_first = p.gt(p.real(a), p.real(b))
    large, small = p.where(is_first, a, b), p.where(is_first, b, a)
    is_infinite = p.bitwise_and(p.eq(a, b), p.eq(p.absolute(a), math.inf))
    return large + p.log1p(p.exp(p.where(is_infinite, 0, small - large)))


lowers("logaddexp")(_formula(_log_add_exp))


@lowers("logcumsumexp.default")
def _running_log_add_exp(out: Type, x: Value, dim: int) -> Value:
    """Scan in a logarithmic number of steps, doubling the distance in each.

    PyTorch's backward formula takes the logarithm of the cotangent, so it has no derivative where
    that is zero.
    """
    x, distance = coerce(x, opmath_type(out)), 1
    while x.ndim and distance < (length := x.shape[dim]):
        identity = full(resized(x.type, axis(x, dim), distance), -math.inf)
        x = _log_add_exp(x, concat([identity, narrow(x, dim, 0, length - distance)], dim))
        distance *= 2
    return x


@lowers("lerp")
@_formula
def _lerp(start: Value, end: Value, weight: Any) -> Value:
    """Interpolate from the nearer end, so that both ends are exact."""
    weight, gap = coerce(weight, start.type), end - start
    return p.where(p.lt(p.absolute(weight), 0.5), start + weight * gap, end - gap * (1 - weight))
