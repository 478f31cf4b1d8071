"""Expanding each op on complex values into ops on their real and imaginary parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.backends.native.partition import elimination
from plait.backends.native.partition.loops import complex_nodes
from plait.ir import Builder, Graph, Op, Type, Value, inline, prune
from plait.ir.sizes import estimate
from plait.ops import constants, indexing, layout, reductions
from plait.ops import pointwise as p
from plait.ops.base import Primitive, as_sequence
from plait.ops.constants import full, zeros
from plait.ops.contraction import Contract
from plait.ops.slicing import select, stack
from plait.transforms.control.base import simplified_body
from plait.transforms.control.scan import Recurrence
from plait.transforms.inputs_outputs import with_own_outputs
from plait.transforms.rewrites.matching import is_zero
from plait.transforms.simplify import Simplifier

# Like the ops that only move data, these have real coefficients, so they act on each part alone.
_PARTWISE = (layout.Sum, reductions.Cumsum, indexing.Gather, indexing.Scatter, indexing.ScatterAdd)
_MOST_FLOPS = 100  # for each element of a product. With more, one complex BLAS call is faster.
_atan2 = p.Pointwise("atan2", lambda y, x: y.atan2(x))
_hypot = p.Pointwise("hypot", lambda x, y: x.hypot(y))


class _Parts(NamedTuple):
    re: Value
    im: Value


@dataclass(frozen=True)
class _AsPairs(Primitive):
    """A view of complex numbers as pairs along a last axis, which a kernel reads with no copy."""

    name, is_view = "view_as_real", True

    def infer(self, z: Type) -> Type:
        return z.with_shape((*z.shape, 2)).with_dtype(z.dtype.to_real())

    def run(self, z: Tensor) -> Tensor:
        return torch.view_as_real(z.resolve_conj())

    def batch(self, z: Value) -> Value:
        return self(z)


@dataclass(frozen=True)
class _AsComplex(Primitive):
    """The inverse of `_AsPairs`."""

    name, is_view = "view_as_complex", True

    def infer(self, pairs: Type) -> Type:
        return pairs.with_shape(pairs.shape[:-1]).with_dtype(pairs.dtype.to_complex())

    def run(self, pairs: Tensor) -> Tensor:
        return torch.view_as_complex(pairs.contiguous()).detach()  # a result must have no `_base`

    def batch(self, pairs: Value) -> Value:
        return self(pairs)


class ComplexExpander(Simplifier):
    """A builder that computes each complex result in parts, and then joins them.

    Later ops read the parts, so most joins are dead code.
    """

    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[Value, _Parts] = {}

    def emit(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if isinstance(op, Recurrence) and complex_nodes(op.body):
            return self._loop_in_parts(op, inputs)
        types = [*(x.type for x in inputs), *op.result_types(inputs)]
        if not any(type.dtype.is_complex for type in types):
            return super().emit(op, inputs)
        if type(op) in elimination.DEFINITIONS and 0 < inputs[0].shape[-1] <= elimination.LARGEST:
            return tuple(elimination.DEFINITIONS[type(op)](*inputs))
        if isinstance(op, Contract):
            flops, moved = op.flops(*types[:2]), sum(estimate(type.size) for type in types)
            if estimate(flops) > _MOST_FLOPS * moved:
                return Builder.emit(self, op, inputs)
        result = _in_parts(op, *[self._split(x) if x.dtype.is_complex else x for x in inputs])
        if result is None:
            return Builder.emit(self, op, inputs)
        if isinstance(result, Value):
            return (result,)
        return (self._joined(result),)

    def _joined(self, parts: _Parts) -> Value:
        (joined,) = Builder.emit(self, _AsComplex(), (stack(parts, -1),))
        self.parts[joined] = parts
        return joined

    def _loop_in_parts(self, loop: Recurrence, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Emit a loop that has two real values in place of each complex one."""
        with ComplexExpander() as inner:
            types = [x.with_dtype(x.dtype.to_real()) for x in loop.body.input_types]
            counts = [1 + x.dtype.is_complex for x in loop.body.inputs]
            given = [inner.input(x) for x, count in zip(types, counts) for _ in range(count)]
            outputs = inline(simplified_body(loop.body), inner._all_joined(given, loop.body.inputs))
            body = inner.finish(inner._all_split(outputs))
        carries, slices, _ = map(sum, loop.grouped(counts))
        real = replace(loop, body=body, carries=carries, slices=slices)
        return self._all_joined(Builder.emit(self, real, self._all_split(inputs)), outputs)

    def _all_split(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(y for x in values for y in (self._split(x) if x.dtype.is_complex else [x]))

    def _all_joined(self, parts: Sequence[Value], like: Sequence[Value]) -> tuple[Value, ...]:
        rest = iter(parts)
        return tuple(
            self._joined(_Parts(next(rest), next(rest))) if x.dtype.is_complex else next(rest)
            for x in like
        )

    def _split(self, z: Value) -> _Parts:
        if z not in self.parts:
            (pairs,) = Builder.emit(self, _AsPairs(), (z,))
            self.parts[z] = _Parts(select(pairs, -1, 0), select(pairs, -1, 1))
        return self.parts[z]


def with_own_complex_outputs(graph: Graph) -> Graph:
    """Like `with_own_outputs`, but a complex output may be a view of pairs that it owns."""
    pairs = {x.outputs[0]: x.inputs[0] for x in graph.nodes if isinstance(x.op, _AsComplex)}
    real = with_own_outputs(prune(graph, [pairs.get(y, y) for y in graph.outputs]))
    with Builder() as builder:
        outputs = [
            _AsComplex()(x) if y in pairs else x for x, y in zip(real.outputs, graph.outputs)
        ]
    return Graph(real.inputs, [*real.nodes, *builder.nodes], outputs)


def _in_parts(op: Op, *operands: Any) -> _Parts | Value | None:
    """Return the op's result from operands in parts, or None if it has no expansion."""
    match op:
        case p.Pointwise() if op in _FUNCTIONS:
            return _FUNCTIONS[op](*operands)
        case Primitive() if _is_partwise(op):
            sides = zip(*[x if isinstance(x, _Parts) else (x, x) for x in operands])
            return _Parts(*[op(*side) for side in sides])
        case Contract():
            return _product(operands[0], operands[1], times=op)
        case p.Power(int(exponent)) if exponent:
            return _power(operands[0], exponent)
        case p.Cast(dtype) if dtype.is_complex:
            parts = [p.cast(x, dtype.to_real()) for x in as_sequence(operands[0])]
            return _Parts(*parts) if len(parts) == 2 else _real(*parts)
        case constants.Literal(value, dtype):
            type = op.infer().with_dtype(dtype.to_real())
            return _Parts(*[full(type, x) if x else zeros(type) for x in (value.real, value.imag)])
        case constants.Zero(dtype, device):
            return _real(constants.Zero(dtype.to_real(), device)())
        case constants.Basis(size, dtype, device):
            return _real(constants.Basis(size, dtype.to_real(), device)())
    return None


def _is_partwise(op: Primitive) -> bool:
    if isinstance(op, layout.Copy):  # it stands for a new complex tensor, not for two real ones
        return False
    return op.moves_data or isinstance(op, _PARTWISE) or op in (p.add, p.sub, p.neg, p.where)


def _real(x: Value) -> _Parts:
    return _Parts(x, zeros(x.type))


def _product(a: _Parts, b: _Parts, times: Callable[..., Value] = p.mul) -> _Parts:
    return _Parts(times(a.re, b.re) - times(a.im, b.im), times(a.re, b.im) + times(a.im, b.re))


def _reciprocal(z: _Parts) -> _Parts:
    """Return `1 / z`. It is scaled first, since the square of its modulus could overflow."""
    if is_zero(z.im):
        return _real(1 / z.re)
    size = p.maximum(p.absolute(z.re), p.absolute(z.im))
    re, im = z.re / size, z.im / size
    scale = 1 / ((re * re + im * im) * size)
    return _Parts(re * scale, -im * scale)


def _power(z: _Parts, exponent: int) -> _Parts:
    if exponent < 0:
        return _power(_reciprocal(z), -exponent)
    if exponent == 1:
        return z
    root = _power(z, exponent // 2)
    return _product(_product(root, root), z) if exponent % 2 else _product(root, root)


def _sign(z: _Parts) -> _Parts:
    size = p.where(p.eq(_hypot(*z), 0), 1, _hypot(*z))
    return _Parts(z.re / size, z.im / size)


def _tanh(z: _Parts) -> _Parts:
    t, sin, cos = p.tanh(z.re), p.sin(z.im), p.cos(z.im)
    scale = 1 / (cos * cos + (t * sin) * (t * sin))
    return _Parts(t * scale, sin * cos * (1 - t * t) * scale)


def _wave(value: Value, slope: Value, im: Value) -> _Parts:
    """Return `sin(z)` or `cos(z)`, from the function's value and slope at the real part of `z`."""
    up, down = p.expm1(im), p.expm1(-im)
    return _Parts(value * ((up + down) * 0.5 + 1), slope * ((up - down) * 0.5))


def _is_equal(a: _Parts, b: _Parts) -> Value:
    return p.bitwise_and(p.eq(a.re, b.re), p.eq(a.im, b.im))


_FUNCTIONS: dict[Op, Callable[..., _Parts | Value]] = {
    p.make_complex: _Parts,
    p.real_part: lambda z: z.re,
    p.imag_part: lambda z: z.im,
    p.conjugate: lambda z: _Parts(z.re, -z.im),
    p.absolute: lambda z: _hypot(*z),
    p.sign: _sign,
    p.mul: _product,
    p.div: lambda a, b: _product(a, _reciprocal(b)),
    p.exp: lambda z: _Parts(p.exp(z.re) * p.cos(z.im), p.exp(z.re) * p.sin(z.im)),
    p.log: lambda z: _Parts(p.log(_hypot(*z)), _atan2(z.im, z.re)),
    p.tanh: _tanh,
    p.sin: lambda z: _wave(p.sin(z.re), p.cos(z.re), z.im),
    p.cos: lambda z: _wave(p.cos(z.re), -p.sin(z.re), z.im),
    p.eq: _is_equal,
    p.ne: lambda a, b: p.bitwise_not(_is_equal(a, b)),
}
