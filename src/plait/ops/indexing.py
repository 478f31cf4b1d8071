"""Ops that read and write at positions held in tensors.

All three share one layout. The table has shape `(*shared, *indexed, *rest)`, with `shared` axes in
front and one indexed axis for each index tensor. The indices are int64, all of shape
`(*shared, *picks)`, and may be negative. The picked elements have shape `(*shared, *picks, *rest)`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.ir import Shape, Type, Value
from plait.ops.axes import AxisLabels, Labels
from plait.ops.base import Groups, Primitive, Tangent, type_of
from plait.ops.constants import or_zeros, zeros
from plait.ops.layout import move_axis


def _full_index(shared: int, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The indices, after a count along each shared axis."""
    like = indices[0]
    counts = [
        torch.arange(like.shape[d], device=like.device).view(-1, *[1] * (like.ndim - d - 1))
        for d in range(shared)
    ]
    return (*counts, *indices)


def _picked(shared: int, table: Type, indices: Sequence[Type]) -> Type:
    assert all(index == indices[0] for index in indices), indices
    assert table.shape[:shared] == indices[0].shape[:shared], (table, indices)
    return table.with_shape((*indices[0].shape, *table.shape[shared + len(indices) :]))


class _IndexLabels(NamedTuple):
    """The labels of a table, of its picked elements and of each index tensor."""

    table: Labels
    picked: Labels
    indices: list[Labels]
    indexed: Labels  # the table's axes that the indices point into
    picks: Labels  # the indices' own axes

    @staticmethod
    def of(shared: int, table_rank: int, indices: Sequence[Type]) -> "_IndexLabels":
        index = range(indices[0].ndim)
        indexed = [("indexed", i) for i in range(len(indices))]
        rest = [("rest", i) for i in range(table_rank - shared - len(indices))]
        table, picked = [*index[:shared], *indexed, *rest], [*index, *rest]
        return _IndexLabels(table, picked, [index] * len(indices), indexed, index[shared:])


@dataclass(frozen=True)
class Gather(Primitive):
    """`table[indices]`."""

    shared: int

    def infer(self, table: Type, *indices: Type) -> Type:
        return _picked(self.shared, table, indices)

    def axes(self, table: Type, *indices: Type) -> AxisLabels:
        labels = _IndexLabels.of(self.shared, table.ndim, indices)
        return AxisLabels([labels.table, *labels.indices], [labels.picked], labels.indexed)

    def linear_in(self, *inputs: Type) -> Groups:
        return ((0,),)

    def flops(self, *inputs: Type) -> int:
        return 0

    def run(self, table: Tensor, *indices: Tensor) -> Tensor:
        # The leading axis keeps PyTorch from taking an index with no axes for a plain integer.
        return table[tuple(index[None] for index in _full_index(self.shared, indices))][0]

    def batch(self, table: Value, *indices: Value) -> Value:
        return Gather(self.shared + 1)(table, *indices)

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        table, *indices = inputs
        if not any(batched[1:]):  # the examples become one more of the `rest` axes
            return move_axis(self(move_axis(table, 0, -1), *indices), -1, 0)
        if not batched[0] and all(batched[1:]):  # or one more of the `picks` axes
            picks = [move_axis(index, 0, self.shared) for index in indices]
            return move_axis(self(table, *picks), self.shared, 0)
        return NotImplemented

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(tangents[0], *inputs[1:])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        table, *indices = inputs
        summed = ScatterAdd(self.shared, table.shape)(cotangents[0], *indices)
        return [summed, *[None] * len(indices)]


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """A table of structural zeros of `shape`, with `picked` added at the indices."""

    shared: int
    shape: Shape

    def infer(self, picked: Type, *indices: Type) -> Type:
        table = picked.with_shape(self.shape)
        assert _picked(self.shared, table, indices) == picked, (picked, indices, self)
        return table

    def axes(self, picked: Type, *indices: Type) -> AxisLabels:
        labels = _IndexLabels.of(self.shared, len(self.shape), indices)
        mixed = [*labels.indexed, *labels.picks]
        return AxisLabels([labels.picked, *labels.indices], [labels.table], mixed)

    def linear_in(self, *inputs: Type) -> Groups:
        return ((0,),)

    def run(self, picked: Tensor, *indices: Tensor) -> Tensor:
        table = picked.new_zeros(self.shape)
        if math.prod(picked.shape) == 0:
            return table
        return table.index_put_(_full_index(self.shared, indices), picked, accumulate=True)

    def batch(self, picked: Value, *indices: Value) -> Value:
        return ScatterAdd(self.shared + 1, (picked.shape[0], *self.shape))(picked, *indices)

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        if any(batched[1:]):
            return NotImplemented
        scatter = ScatterAdd(self.shared, (*self.shape, size))
        return move_axis(scatter(move_axis(inputs[0], 0, -1), *inputs[1:]), -1, 0)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(tangents[0], *inputs[1:])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return [Gather(self.shared)(cotangents[0], *inputs[1:]), *[None] * len(inputs[1:])]


@dataclass(frozen=True)
class Scatter(Primitive):
    """`table` with `picked` written at the indices. Of duplicates, any one may win."""

    shared: int

    def infer(self, table: Type, picked: Type, *indices: Type) -> Type:
        assert _picked(self.shared, table, indices) == picked, (table, picked, indices)
        return table

    def axes(self, table: Type, picked: Type, *indices: Type) -> AxisLabels:
        labels = _IndexLabels.of(self.shared, table.ndim, indices)
        return AxisLabels(
            [labels.table, labels.picked, *labels.indices],
            [labels.table],
            [*labels.indexed, *labels.picks],
            {label: (label, 0) for label in labels.indexed},
        )

    def linear_in(self, *inputs: Type) -> Groups:
        return ((0, 1),)

    def run(self, table: Tensor, picked: Tensor, *indices: Tensor) -> Tensor:
        result = table.clone(memory_format=torch.contiguous_format)
        return result.index_put_(_full_index(self.shared, indices), picked)

    def batch(self, *inputs: Value) -> Value:
        return Scatter(self.shared + 1)(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(*[or_zeros(t, x.type) for t, x in zip(tangents[:2], inputs)], *inputs[2:])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        _, picked, *indices = inputs
        rest = self(cotangents[0], zeros(type_of(picked)), *indices)
        return [rest, Gather(self.shared)(cotangents[0], *indices), *[None] * len(indices)]


def take_along(x: Value, dim: int, index: Value) -> Value:
    """Like `torch.gather`, where `index` matches `x` on every other axis."""
    picked = Gather(x.ndim - 1)(move_axis(x, dim, -1), move_axis(index, dim, -1))
    return move_axis(picked, -1, dim)
