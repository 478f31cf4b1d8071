"""Lowerings of arithmetic, comparisons, activations, conversions and factories."""

import math
from collections.abc import Callable
from typing import Any

import torch

from plait.ir import Type, Value
from plait.ops import pointwise as p
from plait.ops.constants import Iota, full, positions
from plait.ops.slicing import select, stack
from plait.tracing.lowering.rules import Float, coerce, lowers, promoted, working


def _operands(out: Type, *operands: Any) -> list[Value]:
    """Operands in the type of the result. A Python number is not rounded to half precision."""
    has_number = any(isinstance(x, Float) or not isinstance(x, Value) for x in operands)
    return [coerce(x, working(out) if has_number else out) for x in operands]


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda out, *operands: function(*_operands(out, *operands))


def _formula(function: Callable[..., Value]) -> Callable[..., Value]:
    """A function of several steps. Half precision is rounded once, at the end."""
    return lambda out, x, *settings: function(coerce(x, working(out)), *settings)


def _comparison(function: p.Pointwise) -> Callable[..., Value]:
    return lambda out, a, b: function(*[coerce(x, out.with_dtype(promoted(a, b))) for x in (a, b)])


def _logical(function: p.Pointwise) -> Callable[..., Value]:
    return lambda out, *xs: function(*[coerce(x, out.with_dtype(torch.bool)) for x in xs])


for _function in (
    *(p.neg, p.exp, p.expm1, p.log, p.log1p, p.sqrt, p.rsqrt, p.sin, p.cos, p.tanh, p.sigmoid),
    *(p.erf, p.relu, p.floor, p.ceil, p.trunc, p.sign, p.maximum, p.minimum),
    *(p.bitwise_and, p.bitwise_or, p.bitwise_xor, p.bitwise_not),
):
    lowers(_function.name)(_plain(_function))
for _function in (p.eq, p.ne, p.lt, p.le, p.gt, p.ge):
    lowers(_function.name, floats=True)(_comparison(_function))
for _function in (p.bitwise_and, p.bitwise_or, p.bitwise_xor, p.bitwise_not):
    lowers(_function.name.replace("bitwise", "logical"))(_logical(_function))

lowers("mul", floats=True)(_plain(p.mul))
lowers("div.Tensor", "div.Scalar", floats=True)(_plain(p.div))
lowers("sgn")(_plain(p.sign))
lowers("round.default")(_plain(p.rounded))
lowers("_conj", "_conj_physical")(_plain(p.conj))
lowers("_neg_view")(_plain(p.neg))
lowers("reciprocal")(_plain(lambda x: 1 / x))
lowers("abs")(lambda out, x: p.absolute(x))
lowers("isnan")(lambda out, x: p.ne(x, x))
lowers("log2")(_formula(lambda x: p.log(x) / math.log(2)))
lowers("log10")(_formula(lambda x: p.log(x) / math.log(10)))
lowers("silu")(_formula(lambda x: x * p.sigmoid(x)))
lowers("leaky_relu")(_formula(lambda x, slope: p.where(p.gt(x, 0), x, x * slope)))
lowers("view_as_real")(lambda out, z: stack([p.real(z), p.imag_part(z)], -1))
lowers("view_as_complex")(lambda out, x: p.make_complex(select(x, -1, 0), select(x, -1, 1)))
lowers("complex")(lambda out, *parts: p.make_complex(*_real_operands(out, parts)))


def _real_operands(out: Type, operands: Any) -> list[Value]:
    return _operands(out.with_dtype(out.dtype.to_real()), *operands)


def _scaled(x: Value, alpha: Any) -> Value:
    return x if not isinstance(alpha, Value) and alpha == 1 else x * coerce(alpha, x.type)


@lowers("add", floats=True)
def _add(out: Type, a: Any, b: Any, alpha: Any) -> Value:
    a, b = _operands(out, a, b)
    return a + _scaled(b, alpha)


@lowers("sub", floats=True)
def _sub(out: Type, a: Any, b: Any, alpha: Any) -> Value:
    a, b = _operands(out, a, b)
    return a - _scaled(b, alpha)


lowers("rsub", floats=True)(lambda out, a, b, alpha: _sub(out, b, a, alpha))


@lowers("addcmul", floats=True)
def _addcmul(out: Type, x: Value, a: Value, b: Value, scale: Any) -> Value:
    x, a, b = (coerce(operand, working(out)) for operand in (x, a, b))
    return x + _scaled(a, scale) * b


@lowers("addcdiv", floats=True)
def _addcdiv(out: Type, x: Value, a: Value, b: Value, scale: Any) -> Value:
    x, a, b = (coerce(operand, working(out)) for operand in (x, a, b))
    return x + _scaled(a, scale) / b


@lowers("pow")
def _pow(out: Type, base: Any, exponent: Any) -> Value:
    if isinstance(exponent, int | float) and out.dtype != torch.bool:
        return p.power(coerce(base, out), exponent)
    return p.tensor_power(*_operands(out, base, exponent))


@lowers("where.self")
def _where(out: Type, mask: Value, a: Value, b: Value) -> Value:
    return p.where(coerce(mask, out.with_dtype(torch.bool)), coerce(a, out), coerce(b, out))


lowers("masked_fill", floats=True)(lambda out, x, mask, value: _where(out, mask, value, x))


@lowers("clamp.default", floats=True)
def _clamp(out: Type, x: Value, low: Any, high: Any) -> Value:
    """Unlike with `maximum`, the whole derivative passes at a bound. A NaN bound gives NaN."""
    x = coerce(x, out)
    for bound, is_beyond in ((low, p.lt), (high, p.gt)):
        if bound is not None:
            bound = coerce(bound, out)
            x = p.where(p.bitwise_or(is_beyond(x, bound), p.ne(bound, bound)), bound, x)
    return x


lowers("clamp_min.default", floats=True)(lambda out, x, low: _clamp(out, x, low, None))
lowers("clamp_max.default", floats=True)(lambda out, x, high: _clamp(out, x, None, high))


@lowers("hardtanh")
@_formula
def _hardtanh(x: Value, low: float, high: float) -> Value:
    return p.where(p.le(x, low), low, p.where(p.ge(x, high), high, x))


@lowers("softplus")
@_formula
def _softplus(x: Value, beta: float, threshold: float) -> Value:
    # The branch not taken is given a harmless argument, or its derivative would be inf * 0.
    is_linear = p.gt(x * beta, threshold)
    return p.where(is_linear, x, p.log1p(p.exp(p.where(is_linear, 0, x * beta))) / beta)


@lowers("elu")
@_formula
def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    is_positive = p.gt(x, 0)
    curve = p.expm1(p.where(is_positive, 0, x) * input_scale) * (alpha * scale)
    return p.where(is_positive, x * scale, curve)


@lowers("gelu")
@_formula
def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + p.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + p.erf(x * math.sqrt(0.5)))


# What PyTorch's own backward formulas call, for `autograd.grad` inside a function.
lowers("tanh_backward")(_plain(lambda grad, y: grad * p.conj(1 - y * y)))
lowers("sigmoid_backward")(_plain(lambda grad, y: grad * p.conj(y * (1 - y))))
lowers("threshold_backward")(_plain(lambda grad, x, limit: p.where(p.le(x, limit), 0, grad)))

# Copies and factories

lowers("clone", "_to_copy", "alias")(lambda out, x, *_: coerce(x, out))
lowers("copy.default")(lambda out, target, source, *_: coerce(source, out))
lowers("fill", floats=True)(lambda out, x, value: coerce(value, out))
lowers("scalar_tensor", floats=True)(lambda out, value, *_: coerce(value, out))
lowers("full", "full_like", floats=True)(lambda out, shape, value, *_: coerce(value, out))
lowers("new_full", floats=True)(lambda out, x, shape, value, *_: coerce(value, out))
lowers("ones", "ones_like", "new_ones")(lambda out, *_: full(out, 1))
lowers(
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor", "empty", "empty_like"),
    *("new_empty", "empty_strided", "new_empty_strided", "empty_permuted"),
)(lambda out, *_: full(out, 0))
lowers("eye")(lambda out, *_: p.eq(positions(out, 0), positions(out, 1)))
lowers("arange.default")(lambda out, *_: Iota(out.size, out.device)())
