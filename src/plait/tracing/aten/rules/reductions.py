"""Lowerings of reductions, scans, norms and softmax."""

import math
from typing import Any

import torch

from plait.ir import Type, Value
from plait.ops import pointwise as p
from plait.ops.constants import full
from plait.ops.indexing import take_along
from plait.ops.layout import broadcast_new_dims, reduce_sum, reshape
from plait.ops.markers import Detach
from plait.ops.reductions import ArgExtremum, Cumsum, Extremum, reduce_prod, running_product
from plait.ops.slicing import resized
from plait.tracing.aten.rules.registry import (
    axes,
    axis,
    broadcast_shape,
    coerce,
    lowers,
    opmath_type,
)


def _count(x: Value, dims: tuple[int, ...]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _extremum(x: Value, dims: tuple[int, ...], largest: bool) -> Value:
    return Extremum(dims, largest)(x) if dims else x


@lowers("sum.dim_IntList")
def _sum(out: Type, x: Value, dims: Any, *_: Any) -> Value:
    return reduce_sum(p.cast(x, out.dtype), axes(x, dims))


@lowers("mean.dim")
def _mean(out: Type, x: Value, dims: Any, *_: Any) -> Value:
    return _sum(opmath_type(out), x, dims) / _count(x, axes(x, dims))


@lowers("prod.dim_int")
def _prod(out: Type, x: Value, dims: Any, *_: Any) -> Value:
    return reduce_prod(p.cast(x, opmath_type(out).dtype), axes(x, dims))


lowers("sum.default")(lambda out, x, *_: _sum(out, x, None))
lowers("mean.default")(lambda out, x, *_: _mean(out, x, None))
lowers("prod.default")(lambda out, x, *_: _prod(out, x, None))
lowers("amax")(lambda out, x, dims, *_: _extremum(x, axes(x, dims), True))
lowers("amin")(lambda out, x, dims, *_: _extremum(x, axes(x, dims), False))
lowers("max.default")(lambda out, x: _extremum(x, axes(x, None), True))
lowers("min.default")(lambda out, x: _extremum(x, axes(x, None), False))


def _any_or_all(out: Type, x: Value, dims: Any, is_any: bool) -> Value:
    """Lower `any` or `all`, as the maximum or the minimum of booleans."""
    if x.type.size == 0:
        return full(out, not is_any)
    return _extremum(p.cast(x, torch.bool), () if dims == [] else axes(x, dims), is_any)


lowers("any")(lambda out, x, dims=None, *_: _any_or_all(out, x, dims, True))
lowers("all")(lambda out, x, dims=None, *_: _any_or_all(out, x, dims, False))
lowers("_is_any_true")(lambda out, x: _any_or_all(out, x, None, True))
lowers("_is_all_true")(lambda out, x: _any_or_all(out, x, None, False))


def _arg_extremum(x: Value, dim: int | None, largest: bool) -> Value:
    if dim is None or x.ndim == 0:
        x, dim = reshape(x, [x.type.size]), 0
    return ArgExtremum(axis(x, dim), largest)(
        p.cast(x, torch.uint8) if x.dtype == torch.bool else x
    )


def _value_and_position(x: Value, dim: int, largest: bool) -> tuple[Value, Value]:
    """Lower `max.dim` or `min.dim`. Among ties, only the returned position gets the derivative."""
    x = reshape(x, x.shape or (1,))
    position = _arg_extremum(x, dim, largest)
    dim = axis(x, dim)
    return take_along(x, dim, reshape(position, resized(x.type, dim, 1).shape)), position


lowers("argmax")(lambda out, x, dim, *_: _arg_extremum(x, dim, True))
lowers("argmin")(lambda out, x, dim, *_: _arg_extremum(x, dim, False))
lowers("max.dim")(lambda out, x, dim, *_: _value_and_position(x, dim, True))
lowers("min.dim")(lambda out, x, dim, *_: _value_and_position(x, dim, False))


@lowers("cumsum.default")
def _cumsum(out: Type, x: Value, dim: int, *_: Any) -> Value:
    return Cumsum(axis(x, dim))(p.cast(x, out.dtype)) if x.ndim else x


@lowers("cumprod.default")
def _cumprod(out: Type, x: Value, dim: int, *_: Any) -> Value:
    return running_product(p.cast(x, opmath_type(out).dtype), axis(x, dim)) if x.ndim else x


def _squared_modulus(x: Value) -> Value:
    return p.real(x * p.conj(x))


def _safe_power(x: Value, exponent: float) -> Value:
    """Return `x ** exponent`, with the derivative 0 at 0, as PyTorch's norms have."""
    is_zero = p.eq(x, 0)
    x = p.where(is_zero, 1, x)
    return p.where(is_zero, 0, p.sqrt(x) if exponent == 0.5 else p.power(x, exponent))


def _centred(x: Value, dims: tuple[int, ...]) -> tuple[Value, Value]:
    """Return `x` minus its mean, and the mean."""
    x = p.cast(x, opmath_type(x.type).dtype)
    mean = reduce_sum(x, dims) / _count(x, dims)
    return x - broadcast_new_dims(mean, x.shape, dims), mean


def _freedom(x: Value, dims: tuple[int, ...], correction: Any) -> float:
    return max(_count(x, dims) - (1 if correction is None else correction), 0)


@lowers("var_mean.correction")
def _variance_and_mean(out: Type, x: Value, dims: Any, correction: Any, *_: Any) -> list[Value]:
    dims = axes(x, dims)
    gaps, mean = _centred(x, dims)
    return [reduce_sum(_squared_modulus(gaps), dims) / _freedom(x, dims, correction), mean]


lowers("var.correction")(lambda *args: _variance_and_mean(*args)[0])


@lowers("std_mean.correction")
def _deviation_and_mean(out: Type, x: Value, dims: Any, correction: Any, *_: Any) -> list[Value]:
    """Lower `std_mean`. Equal elements give exactly 0, with the derivative 0, as in PyTorch.

    Their mean is rounded, so the gaps are equal but need not be 0. The squares of gaps add up to
    their sum times their mean only if they are all equal.
    """
    dims = axes(x, dims)
    gaps, mean = _centred(x, dims)
    squares, drift = reduce_sum(_squared_modulus(gaps), dims), reduce_sum(gaps, dims)
    are_equal = p.eq(squares - p.real(drift * p.conj(drift / _count(x, dims))), 0)
    return [_safe_power(p.where(are_equal, 0, squares) / _freedom(x, dims, correction), 0.5), mean]


lowers("std.correction")(lambda *args: _deviation_and_mean(*args)[0])


@lowers("linalg_vector_norm")
def _norm(out: Type, x: Value, order: float, dims: Any, keepdim: bool, dtype: Any) -> Any:
    x, dims = p.cast(x, dtype or opmath_type(x.type).dtype), axes(x, dims)
    if order == 2:
        return _safe_power(reduce_sum(_squared_modulus(x), dims), 0.5)
    if order == 1:
        return reduce_sum(p.absolute(x), dims)
    if math.isinf(order) and x.type.size:
        return _extremum(p.absolute(x), dims, order > 0)
    if 0 < order < math.inf:
        return _safe_power(reduce_sum(_safe_power(p.absolute(x), order), dims), 1 / order)
    return NotImplemented


def _max_shift(x: Value, dims: tuple[int, ...]) -> Value:
    """Return the shift that keeps `exp` in range. It cancels, so it needs no derivative."""
    return _extremum(Detach()(x), dims, True)


@lowers("logsumexp.default")
def _logsumexp(out: Type, x: Value, dims: Any, *_: Any) -> Any:
    if x.type.size == 0 or x.dtype.is_complex:
        return NotImplemented
    x, dims = p.cast(x, opmath_type(out).dtype), axes(x, dims)
    shift = _max_shift(x, dims)
    shift = p.where(p.eq(p.absolute(shift), math.inf), 0, shift)
    return p.log(reduce_sum(p.exp(x - broadcast_new_dims(shift, x.shape, dims)), dims)) + shift


def _shifted(out: Type, x: Value, dims: tuple[int, ...]) -> Value:
    x = p.cast(x, opmath_type(out).dtype)
    return x - broadcast_new_dims(_max_shift(x, dims), x.shape, dims) if x.type.size else x


@lowers("_softmax")
def _softmax(out: Type, x: Value, dim: int, *_: Any) -> Value:
    dims = axes(x, dim)
    weights = p.exp(_shifted(out, x, dims))
    return weights / broadcast_new_dims(reduce_sum(weights, dims), x.shape, dims)


@lowers("_safe_softmax")
def _safe_softmax(out: Type, x: Value, dim: int, *_: Any) -> Value:
    """Lower attention's softmax, which gives zeros where a whole row is masked."""
    x, dims = p.cast(x, opmath_type(out).dtype), axes(x, dim)
    if x.type.size == 0:
        return x
    shift = _max_shift(x, dims)
    is_masked = p.eq(shift, -math.inf)
    weights = p.exp(x - broadcast_new_dims(p.where(is_masked, 0, shift), x.shape, dims))
    return weights / broadcast_new_dims(
        p.where(is_masked, 1, reduce_sum(weights, dims)), x.shape, dims
    )


@lowers("_log_softmax")
def _log_softmax(out: Type, x: Value, dim: int, *_: Any) -> Value:
    dims = axes(x, dim)
    shifted = _shifted(out, x, dims)
    return shifted - broadcast_new_dims(p.log(reduce_sum(p.exp(shifted), dims)), x.shape, dims)


@lowers("mse_loss")
def _mse_loss(out: Type, x: Value, target: Value, reduction: int) -> Value:
    like = opmath_type(out).with_shape(broadcast_shape(x.shape, target.shape))
    squares = p.power(coerce(x, like) - coerce(target, like), 2)
    return [squares, _mean(out, squares, None), reduce_sum(squares)][reduction]
