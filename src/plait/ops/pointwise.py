"""Elementwise ops.

Operands have equal shapes and, except for the mask of `where`, equal dtypes. Broadcasts and casts
are separate ops.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Groups, LinearOp, Primitive, Tangent, is_linear
from plait.ops.constants import Number, full, or_zeros, positions, zeros


class Elementwise(Primitive):
    """An op whose result at each position depends only on the operands at that position.

    It therefore commutes with any rearrangement of elements, and batching leaves it unchanged.
    """

    def axes(self, *inputs: Type) -> AxisLabels:
        labels, results = range(inputs[0].ndim), self.infer(*inputs)
        count = len(results) if isinstance(results, list) else 1
        return AxisLabels([labels] * len(inputs), [labels] * count)

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def flops(self, *inputs: Type) -> int | None:
        return inputs[0].size

    def batch(self, *inputs: Value) -> Any:
        return self.emit(*inputs)


def _same_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def _boolean(dtype: torch.dtype) -> torch.dtype:
    return torch.bool


@dataclass(frozen=True, eq=False)
class Pointwise(Elementwise):
    """An elementwise function, such as `add` or `exp`. The instances are at the end of this module.

    Each instance is a distinct op, so passes test `op is add`. A call accepts Python numbers, and
    turns them into literals of the type of the last `Value` operand.
    """

    # The op's name in a printed graph.
    label: str = field(repr=False)
    # The PyTorch function that `run` calls.
    kernel: Callable[..., Tensor] = field(repr=False)
    # For each operand, `(tangent, result, *operands) -> its term in the result's tangent`. A rule
    # that is missing or None gives zero.
    derivative: tuple[Callable[..., Value] | None, ...] = field(default=(), repr=False)
    # For a linear function, its transpose rule: `(cotangent, *operands) -> operands' cotangents`.
    transposed: Callable[..., Sequence[Tangent]] | None = field(default=None, repr=False)
    # Maps the last operand's dtype to the result's.
    result_dtype: Callable[[torch.dtype], torch.dtype] = field(default=_same_dtype, repr=False)
    # What `linear_in` returns.
    linear: Groups = field(default=(), repr=False)

    @property
    def name(self) -> str:
        return self.label

    def __call__(self, *operands: Value | Number) -> Value:
        values: Sequence[Any] = [x for x in operands if isinstance(x, Value)]
        if len(values) < len(operands):
            values = [x if isinstance(x, Value) else full(values[-1].type, x) for x in operands]
        return self.emit(*values)[0]

    def infer(self, *operands: Type) -> Type:
        last = operands[-1]
        assert operands[0].shape == last.shape, (self.label, operands)
        assert len(operands) == 1 or operands[-2] == last, (self.label, operands)
        if self.result_dtype is _same_dtype:
            return last
        return last.with_dtype(self.result_dtype(last.dtype))

    def linear_in(self, *operands: Type) -> Groups:
        return self.linear

    def run(self, *operands: Tensor) -> Tensor:
        return self.kernel(*operands)

    def bind(self, backend: Any) -> Callable[..., Tensor]:
        return self.kernel

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        # For these two, one op handles both tangents. A term for each would take more ops.
        if self is where:
            return where(inputs[0], *[or_zeros(t, outputs[0].type) for t in tangents[1:]])
        if self is sub and None not in tangents:
            return sub(*tangents)
        return add_all(
            rule(tangent, outputs[0], *inputs)
            for rule, tangent in zip(self.derivative, tangents)
            if rule is not None and tangent is not None
        )

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        if self.transposed is None:
            return super().transpose_rule(inputs, cotangents)
        return self.transposed(cotangents[0], *inputs)


@dataclass(frozen=True)
class Power(Elementwise):
    """`x ** exponent` for a fixed real exponent."""

    exponent: int | float

    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        return x.pow(self.exponent)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        if self.exponent == 0:
            return None
        return tangents[0] * (self.exponent * power(inputs[0], self.exponent - 1))


@dataclass(frozen=True)
class Cast(Elementwise, LinearOp):
    """Convert to another dtype. Emit it with `cast`, which handles complex to real conversions."""

    dtype: torch.dtype

    is_view = True

    def infer(self, x: Type) -> Type:
        return x.with_dtype(self.dtype)

    def linear_in(self, x: Type) -> Groups:
        return ((0,),) if self.infer(x).is_differentiable and x.is_differentiable else ()

    def run(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return cast(cotangent, x.dtype)


@dataclass(frozen=True)
class ToDevice(Elementwise, LinearOp):
    """Copy to another device. Only an upload may be `non_blocking`."""

    device: torch.device
    non_blocking: bool = field(default=False, repr=False)

    is_view = True

    def infer(self, x: Type) -> Type:
        return x._replace(device=self.device)

    def run(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.ndim == 0 and self.device.type == "cuda" and not self.non_blocking:
            # As a kernel's argument, the number needs no upload, which would wait for the device.
            return torch.empty((), dtype=x.dtype, device=self.device).fill_(x)
        return x.to(self.device, non_blocking=self.non_blocking)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return to_device(cotangent, x.device)


def cast(x: Value, dtype: torch.dtype) -> Value:
    """Convert `x` to `dtype`. From complex to any real dtype but bool, take the real part."""
    if x.dtype.is_complex and not dtype.is_complex and dtype != torch.bool:
        x = real(x)
    return x if x.dtype == dtype else Cast(dtype)(x)


def to_device(x: Value, device: torch.device) -> Value:
    return x if x.type.device == device else ToDevice(device)(x)


def power(x: Value, exponent: int | float) -> Value:
    if exponent == 0:
        return full(x.type, 1)
    if exponent == 1:
        return x
    return x * x if exponent == 2 else Power(exponent)(x)


def conj(x: Value) -> Value:
    return conjugate(x) if x.dtype.is_complex else x


def real(x: Value) -> Value:
    return real_part(x) if x.dtype.is_complex else x


def add_all(terms: Iterable[Tangent]) -> Tangent:
    """Return the sum of the terms that are not None, or None if there are none."""
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else result + term
    return result


def identity_matrices(type: Type) -> Value:
    """Return a stack of identity matrices of this type."""
    return cast(eq(positions(type, -2), positions(type, -1)), type.dtype)


def keep_where(mask: Value, tangent: Value) -> Value:
    """Return `tangent` where `mask` is true, and structural zeros elsewhere."""
    return where(mask, tangent, zeros(tangent.type))


def _unary(name: str, slope: Callable[[Value, Value], Value]) -> Pointwise:
    """Return the op for `y = torch.<name>(x)`, whose derivative is `slope(x, y)`."""
    return Pointwise(name, getattr(torch, name), (lambda t, y, x: t * slope(x, y),))


def _piecewise_constant(name: str) -> Pointwise:
    """Return the op for `torch.<name>`, whose derivative is zero wherever it exists."""
    return Pointwise(name, getattr(torch, name))


def _comparison(name: str) -> Pointwise:
    return Pointwise(name, getattr(torch, name), result_dtype=_boolean)


def _max_or_min(name: str, loses: Pointwise) -> Pointwise:
    """Return the op for `maximum` or `minimum`. `loses(a, b)` is true where `b` alone is chosen.

    At a tie each operand gets half of the derivative, as in PyTorch.
    """

    def term(t: Value, own: Value, other: Value) -> Value:
        return where(loses(own, other), zeros(t.type), where(eq(own, other), t * 0.5, t))

    rules = (lambda t, y, a, b: term(t, a, b), lambda t, y, a, b: term(t, b, a))
    return Pointwise(name, getattr(torch, name), rules)


def _transpose_mul(cotangent: Value, a: Any, b: Any) -> Sequence[Tangent]:
    return [cotangent * conj(b), None] if is_linear(a) else [None, cotangent * conj(a)]


def _transpose_where(cotangent: Value, mask: Value, a: Any, b: Any) -> Sequence[Tangent]:
    zero = zeros(cotangent.type)
    return [None, where(mask, cotangent, zero), where(mask, zero, cotangent)]


def _sign_tangent(t: Value, y: Value, x: Value) -> Value:
    if not x.dtype.is_complex:
        return zeros(t.type)
    # The sign is x / |x|, so only the component of `t` perpendicular to `x` changes it.
    radius = cast(absolute(x), x.dtype)
    rotation = (t - y * cast(real(conj(y) * t), x.dtype)) / where(eq(radius, 0), 1, radius)
    return keep_where(ne(radius, 0), rotation)


def _pow_base_tangent(t: Value, y: Value, base: Value, exponent: Value) -> Value:
    # The derivative of x ** 0 is zero even at x = 0, where x ** -1 is infinite.
    flat = bitwise_and(eq(exponent, 0), eq(base, 0))
    return t * (exponent * tensor_power(where(flat, 1, base), exponent - 1))


def _pow_exponent_tangent(t: Value, y: Value, base: Value, exponent: Value) -> Value:
    flat = bitwise_and(eq(base, 0), ge(real(exponent), 0))
    return t * (y * log(where(flat, 1, base)))


def _same_tangent(t: Value, *_: Value) -> Value:
    return t


_FIRST, _JOINT = ((0,),), ((0, 1),)

eq, ne, lt, le, gt, ge = map(_comparison, ["eq", "ne", "lt", "le", "gt", "ge"])
bitwise_and, bitwise_or = _piecewise_constant("bitwise_and"), _piecewise_constant("bitwise_or")
bitwise_xor, bitwise_not = _piecewise_constant("bitwise_xor"), _piecewise_constant("bitwise_not")
floor, ceil, rounded, trunc = map(_piecewise_constant, ["floor", "ceil", "round", "trunc"])

add = Pointwise(
    "add", torch.add, (_same_tangent, _same_tangent), lambda c, a, b: [c, c], linear=_JOINT
)
sub = Pointwise(
    "sub", torch.sub, (_same_tangent, lambda t, *_: -t), lambda c, a, b: [c, -c], linear=_JOINT
)
neg = Pointwise("neg", torch.neg, (lambda t, *_: -t,), lambda c, x: [-c], linear=_FIRST)
mul = Pointwise(
    "mul",
    torch.mul,
    (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    _transpose_mul,
    linear=((0,), (1,)),
)
div = Pointwise(
    "div",
    torch.div,
    (lambda t, y, a, b: t / b, lambda t, y, a, b: t * -(y / b)),
    lambda c, a, b: [c / conj(b), None],
    linear=_FIRST,
)
where = Pointwise("where", torch.where, transposed=_transpose_where, linear=((1, 2),))
maximum, minimum = _max_or_min("maximum", lt), _max_or_min("minimum", gt)
tensor_power = Pointwise("pow", torch.pow, (_pow_base_tangent, _pow_exponent_tangent))

exp = _unary("exp", lambda x, y: y)
expm1 = _unary("expm1", lambda x, y: y + 1)
log = Pointwise("log", torch.log, (lambda t, y, x: t / x,))
log1p = Pointwise("log1p", torch.log1p, (lambda t, y, x: t / (x + 1),))
sqrt = _unary("sqrt", lambda x, y: 0.5 / y)
rsqrt = _unary("rsqrt", lambda x, y: -0.5 * (y * y * y))
sin = _unary("sin", lambda x, y: cos(x))
cos: Pointwise = _unary("cos", lambda x, y: -sin(x))
tanh = _unary("tanh", lambda x, y: 1 - y * y)
sigmoid = _unary("sigmoid", lambda x, y: y * (1 - y))
erf = _unary("erf", lambda x, y: 2 / math.sqrt(math.pi) * exp(-(x * x)))
relu = Pointwise("relu", torch.relu, (lambda t, y, x: where(le(y, 0), zeros(t.type), t),))

sign = Pointwise("sign", torch.sgn, (_sign_tangent,))
absolute = Pointwise(
    "abs", torch.abs, (lambda t, y, x: real(t * conj(sign(x))),), None, torch.dtype.to_real
)

# These four return new tensors, so that no result is a view or has PyTorch's lazy conj or neg bit.
conjugate = Pointwise(
    "conj", torch.conj_physical, (lambda t, *_: conj(t),), lambda c, x: [conj(c)], linear=_FIRST
)
real_part = Pointwise(
    "real",
    lambda z: z.real.clone(),
    (lambda t, *_: real(t),),
    lambda c, z: [cast(c, z.dtype)],
    torch.dtype.to_real,
    linear=_FIRST,
)
imag_part: Pointwise = Pointwise(
    "imag",
    lambda z: z.imag.clone(),
    (lambda t, *_: imag_part(t),),
    lambda c, z: [make_complex(zeros(c.type), c)],
    torch.dtype.to_real,
    linear=_FIRST,
)
make_complex: Pointwise = Pointwise(
    "complex",
    torch.complex,
    (lambda t, y, *_: cast(t, y.dtype), lambda t, *_: make_complex(zeros(t.type), t)),
    lambda c, a, b: [real(c), imag_part(c)],
    torch.dtype.to_complex,
    linear=_JOINT,
)

Value.arithmetic.update(add=add, sub=sub, mul=mul, div=div, neg=neg)
