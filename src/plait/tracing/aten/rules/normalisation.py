"""Lowerings of the normalising layers. PyTorch's own third derivatives of these are wrong."""

import math
from collections.abc import Sequence
from typing import Any

from plait.ir import Type, Value
from plait.ops import pointwise as p
from plait.ops.layout import broadcast_in_dim, broadcast_new_dims, reduce_sum, reshape, without
from plait.tracing.aten.rules.registry import UNUSED, lowers, opmath_type


def _standardised(x: Value, dims: Sequence[int], eps: float) -> list[Value]:
    """Return `x` with zero mean and unit variance over `dims`, the mean, and the scale used."""
    x, count = p.cast(x, opmath_type(x.type).dtype), math.prod(x.shape[dim] for dim in dims)
    mean = reduce_sum(x, dims) / count
    centred = x - broadcast_new_dims(mean, x.shape, dims)
    scale = p.rsqrt(reduce_sum(centred * centred, dims) / count + eps)
    return [centred * broadcast_new_dims(scale, x.shape, dims), mean, scale]


def _affine(x: Value, weight: Value | None, bias: Value | None, dims: Sequence[int]) -> Value:
    for function, factor in (p.mul, weight), (p.add, bias):
        if factor is not None:
            factor = reshape(p.cast(factor, x.dtype), [x.shape[dim] for dim in dims])
            x = function(x, broadcast_in_dim(factor, x.shape, dims))
    return x


@lowers("native_layer_norm")
def _layer_norm(out: Type, x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> list[Value]:
    dims = range(x.ndim - len(shape), x.ndim)
    x, *statistics = _standardised(x, dims, eps)
    return [_affine(x, weight, bias, dims), *statistics]


@lowers("native_group_norm")
def _group_norm(out: Type, x: Value, weight: Any, bias: Any, *settings: Any) -> list[Value]:
    size, channels, pixels, groups, eps = settings
    grouped = reshape(x, (size, groups, channels // groups, pixels))
    grouped, *statistics = _standardised(grouped, (2, 3), eps)
    return [_affine(grouped, weight, bias, (1, 2)), *statistics]


@lowers("native_batch_norm")
def _batch_norm(out: Type, x: Value, weight: Any, bias: Any, *settings: Any) -> list[Any]:
    """Leave out the update of the running statistics, which `layers` traces as a write."""
    mean, variance, training, _, eps = settings
    if training:
        x, *statistics = _standardised(x, without(range(x.ndim), (1,)), eps)
        return [_affine(x, weight, bias, (1,)), *statistics]
    dtype = opmath_type(out).dtype
    scale = _affine(p.rsqrt(p.cast(variance, dtype) + eps), weight, None, (0,))
    shift = _affine(-p.cast(mean, dtype), scale, bias, (0,))
    return [_affine(p.cast(x, dtype), scale, shift, (1,)), UNUSED, UNUSED]
