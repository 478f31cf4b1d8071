"""Reductions and cumulative ops. The plain `Sum` is in `layout.py`, beside its transpose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import LinearOp, Primitive, shifted
from plait.ops.constants import full
from plait.ops.layout import broadcast_new_dims, permute, reduce_sum, reshape, without
from plait.ops.pointwise import cast, eq
from plait.ops.slicing import concat, narrow, resized, select


@dataclass(frozen=True)
class Extremum(Primitive):
    """The maximum or minimum over `dims`, which must be sorted and are dropped. NaN propagates."""

    dims: tuple[int, ...]
    largest: bool

    def infer(self, x: Type) -> Type:
        return x.with_shape(without(x.shape, self.dims))

    def axes(self, x: Type) -> AxisLabels:
        return AxisLabels([range(x.ndim)], [without(range(x.ndim), self.dims)], self.dims)

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def flops(self, x: Type) -> int:
        return x.size

    def run(self, x: Tensor) -> Tensor:
        return x.amax(self.dims) if self.largest else x.amin(self.dims)

    def batch(self, x: Value) -> Value:
        return Extremum(shifted(self.dims), self.largest)(x)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        (x,) = inputs
        ties = cast(eq(x, broadcast_new_dims(outputs[0], x.shape, self.dims)), x.dtype)
        return reduce_sum(tangents[0] * ties, self.dims) / reduce_sum(ties, self.dims)


@dataclass(frozen=True)
class ArgExtremum(Primitive):
    """The first index along `dim` of the maximum or minimum, or of a NaN if there is one."""

    dim: int
    largest: bool

    def infer(self, x: Type) -> Type:
        return Type(without(x.shape, (self.dim,)), torch.int64, x.device)

    def axes(self, x: Type) -> AxisLabels:
        return AxisLabels([range(x.ndim)], [without(range(x.ndim), [self.dim])], [self.dim])

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def flops(self, x: Type) -> int:
        return x.size

    def run(self, x: Tensor) -> Tensor:
        return x.argmax(self.dim) if self.largest else x.argmin(self.dim)

    def batch(self, x: Value) -> Value:
        return ArgExtremum(self.dim + 1, self.largest)(x)


@dataclass(frozen=True)
class Cumsum(LinearOp):
    """The cumulative sum along `dim`, starting from the end if `reverse`."""

    dim: int
    reverse: bool = False

    def infer(self, x: Type) -> Type:
        return x

    def axes(self, x: Type) -> AxisLabels:
        return AxisLabels([range(x.ndim)], [range(x.ndim)], [self.dim])

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def flops(self, x: Type) -> int:
        return x.size

    def run(self, x: Tensor) -> Tensor:
        if self.reverse:
            return x.flip(self.dim).cumsum(self.dim, dtype=x.dtype).flip(self.dim)
        return x.cumsum(self.dim, dtype=x.dtype)

    def batch(self, x: Value) -> Value:
        return Cumsum(self.dim + 1, self.reverse)(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return Cumsum(self.dim, not self.reverse)(cotangent)


def merge_to_last(x: Value, dims: Sequence[int]) -> Value:
    """Return `x` with the axes `dims` flattened into one last axis."""
    merged = math.prod(x.shape[d] for d in dims)
    order = [*without(range(x.ndim), dims), *dims]
    return reshape(permute(x, order), (*without(x.shape, dims), merged))


def reduce_prod(x: Value, dims: Sequence[int]) -> Value:
    """Return the product over `dims`, as a tree of multiplications.

    Its derivatives contain no division, so they are correct where a factor is zero.
    """
    x = merge_to_last(x, dims)
    if x.shape[-1] == 0:
        return full(x.type.with_shape(x.shape[:-1]), 1)
    while (length := x.shape[-1]) > 1:
        half = length // 2
        pairs = narrow(x, -1, 0, half) * narrow(x, -1, half, half)
        x = concat([pairs, narrow(x, -1, length - 1, 1)], -1) if length % 2 else pairs
    return select(x, -1, 0)


def running_product(x: Value, dim: int) -> Value:
    """Return the cumulative product along `dim`, as a Hillis-Steele scan of multiplications.

    Its derivatives contain no division, so they are correct where a factor is zero.
    """
    length, offset = x.shape[dim], 1
    while offset < length:
        ones = full(resized(x.type, dim, offset), 1)
        x = x * concat([ones, narrow(x, dim, 0, length - offset)], dim)
        offset *= 2
    return x
