"""Lowerings of arithmetic, comparisons, conversions and factories."""

import math
from collections.abc import Callable
from typing import Any

import torch

from plait import _torch
from plait.ir import Type, Value
from plait.ir.sizes import Dim
from plait.ops import pointwise as p
from plait.ops.constants import Iota, full
from plait.ops.markers import Detach
from plait.ops.slicing import select, stack
from plait.tracing.aten.rules.registry import Float, coerce, defines, lowers, opmath_type, promoted


def _operands(out: Type, *operands: Any) -> list[Value]:
    """Convert operands to the result's type. A Python number is not rounded to half precision."""
    has_number = any(isinstance(x, Float) or not isinstance(x, Value) for x in operands)
    return [coerce(x, opmath_type(out) if has_number else out) for x in operands]


def _arithmetic(function: Callable[..., Value]) -> Callable[..., Value]:
    """Make a rule that applies `function` to the operands, converted to the result's type."""
    return lambda out, *operands: function(*_operands(out, *operands))


def _comparison(function: p.Pointwise) -> Callable[..., Value]:
    """Make a rule that applies `function` to the operands, converted to their common dtype."""
    return lambda out, a, b: function(*[coerce(x, out.with_dtype(promoted(a, b))) for x in (a, b)])


def _logical(function: p.Pointwise) -> Callable[..., Value]:
    return lambda out, *xs: function(*[coerce(x, out.with_dtype(torch.bool)) for x in xs])


for _function in (
    *(p.neg, p.exp, p.expm1, p.log, p.log1p, p.sqrt, p.rsqrt, p.sin, p.cos, p.tanh, p.sigmoid),
    *(p.erf, p.relu, p.floor, p.ceil, p.trunc, p.sign, p.maximum, p.minimum),
    *(p.bitwise_and, p.bitwise_or, p.bitwise_xor, p.bitwise_not),
):
    lowers(_function.name)(_arithmetic(_function))
for _function in (p.eq, p.ne, p.lt, p.le, p.gt, p.ge):
    lowers(_function.name, floats=True)(_comparison(_function))
for _function in (p.bitwise_and, p.bitwise_or, p.bitwise_xor, p.bitwise_not):
    lowers(_function.name.replace("bitwise", "logical"))(_logical(_function))

lowers("mul", floats=True)(_arithmetic(p.mul))
lowers("div.Tensor", "div.Scalar", floats=True)(_arithmetic(p.div))
lowers("sgn")(_arithmetic(p.sign))
lowers("round.default")(_arithmetic(p.rounded))
lowers("_conj", "_conj_physical")(_arithmetic(p.conj))
lowers("_neg_view")(_arithmetic(p.neg))
lowers("reciprocal")(_arithmetic(lambda x: 1 / x))
lowers("abs")(lambda out, x: p.absolute(x))
lowers("isnan")(lambda out, x: p.ne(x, x))
lowers("isinf")(lambda out, x: _is_infinite(x))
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
    x, a, b = (coerce(operand, opmath_type(out)) for operand in (x, a, b))
    return x + _scaled(a, scale) * b


@lowers("addcdiv", floats=True)
def _addcdiv(out: Type, x: Value, a: Value, b: Value, scale: Any) -> Value:
    x, a, b = (coerce(operand, opmath_type(out)) for operand in (x, a, b))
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


_OPPOSITES = {p.lt: p.ge, p.le: p.gt, p.gt: p.le, p.ge: p.lt}


def _bounded(x: Value, low: Any, high: Any, tests: tuple[p.Pointwise, p.Pointwise]) -> Value:
    """Return `x`, or the bound that `tests` find it beyond. A NaN gives NaN, with no derivative."""
    *first, (bound, is_beyond) = [pair for pair in zip((low, high), tests) if pair[0] is not None]
    for other, test in first:
        x = p.where(p.bitwise_or(test(x, other), p.ne(other, other)), other, x)
    outside = p.where(is_beyond(x, bound), bound, math.nan) if x.type.is_differentiable else bound
    return p.where(_OPPOSITES[is_beyond](x, bound), x, outside)


@lowers("clamp", floats=True)
def _clamp(out: Type, x: Value, low: Any, high: Any) -> Value:
    """Clamp `x`. The branches differ only in which operand gets the derivative at a bound."""
    has_tensors = any(type(bound) is Value for bound in (low, high))
    x = coerce(x, out)
    low, high = (None if bound is None else coerce(bound, out) for bound in (low, high))
    if _torch.CLAMP_PASSES_DERIVATIVE_AT_BOUND:
        return _bounded(x, low, high, (p.lt, p.gt))
    if not has_tensors:
        return _bounded(x, low, high, (p.le, p.ge))
    if low is None or high is None:
        return p.minimum(x, high) if low is None else p.maximum(x, low)
    split_evenly = p.minimum(p.maximum(x, low), high)
    y = p.where(p.eq(low, high), _bounded(x, low, high, (p.lt, p.gt)), split_evenly)
    return p.where(p.ne(y, y), x + Detach()(y), y)  # at a NaN, only `x` has a derivative


lowers("clamp_min", floats=True)(lambda out, x, low: _clamp(out, x, low, None))
lowers("clamp_max", floats=True)(lambda out, x, high: _clamp(out, x, None, high))


def _is_infinite(x: Value) -> Value:
    if x.dtype.is_complex:
        return p.bitwise_or(_is_infinite(p.real(x)), _is_infinite(p.imag_part(x)))
    return p.eq(p.absolute(x), math.inf) if x.dtype.is_floating_point else p.ne(x, x)


@lowers("nan_to_num")
def _nan_to_num(out: Type, x: Value, nan: Any, high: Any, low: Any) -> Any:
    if not out.dtype.is_floating_point:
        return NotImplemented
    limits = torch.finfo(out.dtype)
    y = p.where(p.eq(x, math.inf), limits.max if high is None else high, x)
    y = p.where(p.eq(x, -math.inf), limits.min if low is None else low, y)
    return p.where(p.ne(x, x), nan or 0, y)


def _are_integers(x: Any, divisor: Any) -> bool:
    """Return whether both are integers of one dtype that kernels have, or a number that fits it."""
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.int32, torch.int64):
        return False
    if isinstance(divisor, torch.Tensor):
        return divisor.dtype == x.dtype
    return type(divisor) is torch.SymInt or (type(divisor) is int and abs(divisor) < 2**31)


@defines("floor_divide.default", "div.Tensor_mode")
def _integer_quotient(x: Any, divisor: Any, rounding: str | None = "floor") -> Any:
    """Spell the quotients of integers as `floor_divide` of tensors, as native kernels require."""
    if rounding is None or not _are_integers(x, divisor):
        return NotImplemented
    divisor = divisor if isinstance(divisor, torch.Tensor) else x.new_full((), divisor)
    return torch.floor_divide(x - x.fmod(divisor) if rounding == "trunc" else x, divisor)


def _with_tensor_divisor(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Make a definition that turns the divisor into a tensor, as native kernels require."""

    def definition(x: torch.Tensor, divisor: Any) -> torch.Tensor:
        is_plain = x.dtype in (torch.float32, torch.float64) or _are_integers(x, divisor)
        return function(x, x.new_full((), divisor) if is_plain else divisor)

    return definition


defines("remainder.Scalar")(_with_tensor_divisor(torch.remainder))
defines("fmod.Scalar")(_with_tensor_divisor(torch.fmod))


@lowers("polar")
def _polar(out: Type, radius: Value, angle: Value) -> Value:
    radius, angle = _real_operands(out, (radius, angle))
    return p.make_complex(radius * p.cos(angle), radius * p.sin(angle))


# The operators that PyTorch's backward formulas call, for `autograd.grad` inside a function.
lowers("tanh_backward")(_arithmetic(lambda grad, y: grad * p.conj(1 - y * y)))
lowers("sigmoid_backward")(_arithmetic(lambda grad, y: grad * p.conj(y * (1 - y))))
lowers("threshold_backward")(_arithmetic(lambda grad, x, limit: p.where(p.le(x, limit), 0, grad)))

# Copies and factories


def _copy(out: Type, x: Value, non_blocking: bool) -> Value:
    """Keep an upload asynchronous. A download always waits, since the graph may read it next."""
    if non_blocking and x.type.device.type == "cpu" != out.device.type:
        x = p.ToDevice(out.device, non_blocking=True)(x)
    return coerce(x, out)


lowers("clone", "alias")(lambda out, x, *_: coerce(x, out))
lowers("_to_copy")(lambda out, x, *options: _copy(out, x, non_blocking=options[4]))
lowers("copy.default")(lambda out, target, source, non_blocking: _copy(out, source, non_blocking))
lowers("fill", floats=True)(lambda out, x, value: coerce(value, out))
lowers("scalar_tensor", floats=True)(lambda out, value, *_: coerce(value, out))
lowers("full", "full_like", floats=True)(lambda out, shape, value, *_: coerce(value, out))
lowers("new_full", floats=True)(lambda out, x, shape, value, *_: coerce(value, out))
lowers("ones", "ones_like", "new_ones")(lambda out, *_: full(out, 1))
lowers(
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor", "empty", "empty_like"),
    *("new_empty", "empty_strided", "new_empty_strided", "empty_permuted"),
)(lambda out, *_: full(out, 0))
lowers("eye")(lambda out, *_: p.identity_matrices(out))
lowers("arange.default")(lambda out, *_: Iota(out.size, out.device)())


@lowers("arange.start", "arange.start_step")
def _arange(out: Type, start: Any, end: Any, step: Any, *_: Any) -> Any:
    step = 1 if isinstance(step, torch.dtype | None) else step  # the form without one
    if not {type(start), type(step)} <= {int, Dim}:
        return NotImplemented
    return Iota(out.size, out.device)() * step + start
