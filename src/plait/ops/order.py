"""Sorting and selection along one axis, and the data movements that are their derivatives.

All of them order NaN after every number, and treat -0 as equal to 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from plait._torch import are_values_hidden
from plait.ir import Type, Value
from plait.ops.axes import AxisLabels, relabelled
from plait.ops.base import Groups, Primitive, Tangent
from plait.ops.slicing import resized

LONGEST_STABLE = 1024  # beyond this length `Ties.STABLE` leaves the choice to ATen


class Ties(Enum):
    """How an op chooses among equal elements, where PyTorch leaves that unspecified."""

    ANY = auto()  # as the back end likes, and on ATen as the operator does
    STABLE = auto()  # as a stable sort does, which also puts the results in order
    ATEN = auto()  # as the operator does, on every back end


def _must_be_stable(op: "Sort | TopK | KthValue", x: Tensor) -> bool:
    is_short = x.shape[op.dim] <= LONGEST_STABLE
    return op.ties is Ties.STABLE and is_short and x.is_cpu and x.dtype.itemsize >= 4


def _ranks(x: Tensor, dim: int, descending: bool, start: int, count: int) -> tuple[Tensor, ...]:
    """Return a range of the values and of the indices of a stable sort."""
    ordered = x.sort(dim=dim, descending=descending, stable=True)
    return tuple(y.narrow(dim, start, count) for y in ordered)


def _on_next_axis(op: Any) -> Primitive:
    return replace(op, dim=op.dim + 1)


class ByRank(Primitive):
    """An op that chooses distinct elements along `dim` by rank, and gives their values and indices.

    Both results keep that axis. The derivative goes to the returned indices, also among ties.
    """

    dim: int

    def chosen(self, length: int) -> int:
        """Return how many of `length` elements the op chooses."""
        return 1

    def infer(self, x: Type) -> list[Type]:
        values = resized(x, self.dim, self.chosen(x.shape[self.dim]))
        return [values, values.with_dtype(torch.int64)]

    def axes(self, x: Type) -> AxisLabels:
        ranked = relabelled(range(x.ndim), self.dim, "rank")
        return AxisLabels([range(x.ndim)], [ranked, ranked], (self.dim, "rank"))

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def batch(self, x: Value) -> Any:
        return _on_next_axis(self).emit(x)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return Take(self.dim)(tangents[0], outputs[1]), None


@dataclass(frozen=True)
class Sort(ByRank):
    """All elements in order. Equal ones keep their order if `stable`, and else `ties` decides."""

    dim: int
    descending: bool = False
    stable: bool = True
    ties: Ties = Ties.ANY

    def chosen(self, length: int) -> int:
        return length

    def run(self, x: Tensor) -> tuple[Tensor, ...]:
        stable = self.stable or _must_be_stable(self, x)
        return tuple(x.sort(dim=self.dim, descending=self.descending, stable=stable))


@dataclass(frozen=True)
class TopK(ByRank):
    """The `count` largest or smallest elements."""

    dim: int
    count: int
    largest: bool = True
    is_sorted: bool = True
    ties: Ties = Ties.ANY

    def chosen(self, length: int) -> int:
        return self.count

    def run(self, x: Tensor) -> tuple[Tensor, ...]:
        if not _must_be_stable(self, x):
            return tuple(x.topk(self.count, self.dim, self.largest, self.is_sorted))
        if are_values_hidden():
            return _ranks(x, self.dim, self.largest, 0, self.count)
        # Sorting is several times slower, and one more element shows whether there is any tie.
        found = x.topk(min(self.count + 1, x.shape[self.dim]), self.dim, self.largest)
        values = found.values.movedim(self.dim, 0)
        if not (torch.gt if self.largest else torch.lt)(values[:-1], values[1:]).all():
            return _ranks(x, self.dim, self.largest, 0, self.count)
        return tuple(y.narrow(self.dim, 0, self.count) for y in found)


@dataclass(frozen=True)
class KthValue(ByRank):
    """The element at `rank`, counted from 1."""

    dim: int
    rank: int
    ties: Ties = Ties.ANY

    def run(self, x: Tensor) -> tuple[Tensor, ...]:
        value, index = x.kthvalue(self.rank, self.dim, keepdim=True)
        if _must_be_stable(self, x) and (
            are_values_hidden() or ((x == value).sum(self.dim) != 1).any()
        ):
            return _ranks(x, self.dim, False, self.rank - 1, 1)
        return value, index


@dataclass(frozen=True)
class Median(ByRank):
    """The lower median of a stable sort. Unless it `skips_nan`, it is the first NaN, if any."""

    dim: int
    skips_nan: bool = False

    def run(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x.contiguous() if 0 in x.stride() else x  # the kernel misreads a broadcast tensor
        return tuple((x.nanmedian if self.skips_nan else x.median)(self.dim, keepdim=True))


class _ByIndices(Primitive):
    """An op that moves elements along `dim`, by `indices` that are in range and distinct."""

    dim: int

    def linear_in(self, *inputs: Type) -> Groups:
        return ((0,),)

    def flops(self, *inputs: Type) -> int:
        return 0

    def batch(self, x: Value, indices: Value) -> Value:
        return _on_next_axis(self)(x, indices)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(tangents[0], inputs[1])


@dataclass(frozen=True)
class Take(_ByIndices):
    """`x.gather(dim, indices)`, for the indices of a `ByRank`."""

    dim: int

    def infer(self, x: Type, indices: Type) -> Type:
        return x.with_shape(indices.shape)

    def axes(self, x: Type, indices: Type) -> AxisLabels:
        ranked = relabelled(range(x.ndim), self.dim, "rank")
        return AxisLabels([range(x.ndim), ranked], [ranked], (self.dim, "rank"))

    def run(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.gather(self.dim, indices)

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        x, indices = inputs
        return [Put(self.dim, x.shape[self.dim])(cotangents[0], indices), None]


@dataclass(frozen=True)
class Put(_ByIndices):
    """The transpose of `Take`: `length` zeros along `dim`, with `x` written at the indices."""

    dim: int
    length: int

    def infer(self, x: Type, indices: Type) -> Type:
        assert x.shape == indices.shape, (x, indices)
        return resized(x, self.dim, self.length)

    def axes(self, x: Type, indices: Type) -> AxisLabels:
        ranked = relabelled(range(x.ndim), self.dim, "rank")
        return AxisLabels([ranked, ranked], [range(x.ndim)], (self.dim, "rank"))

    def run(self, x: Tensor, indices: Tensor) -> Tensor:
        shape = (*x.shape[: self.dim], self.length, *x.shape[self.dim + 1 :])
        return x.new_zeros(shape).scatter_(self.dim, indices, x)

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return [Take(self.dim)(cotangents[0], inputs[1]), None]
