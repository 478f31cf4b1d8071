"""Gathers and scatters: ops that read and write at indices held in tensors.

All three ops use the same layout. The `table` is the tensor that is indexed, and `picked` holds the
elements that are read or written:

    table       (*batch, *indexed, *rest)
    each index  (*batch, *picks)
    picked      (*batch, *picks, *rest)

There are `batch_rank` batch axes, and one indexed axis for each index tensor. The indices are
int64, and negative ones count from the end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._torch import dispatch_mode_count
from plait._torch.tensors import is_ordinary
from plait.ir import Shape, Type, Value
from plait.ops.axes import AxisLabels, Labels
from plait.ops.base import Groups, Primitive, Tangent, type_of
from plait.ops.constants import or_zeros, zeros
from plait.ops.layout import move_axis


def _full_index(batch_rank: int, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the index tuple for ATen: an `arange` for each batch axis, and then `indices`."""
    like = indices[0]
    ranges = [
        torch.arange(like.shape[d], device=like.device).view(-1, *[1] * (like.ndim - d - 1))
        for d in range(batch_rank)
    ]
    return (*ranges, *indices)


def _row_numbers(shape: Shape, batch_rank: int, indices: Sequence[Tensor]) -> Tensor | None:
    """Return the indices as one vector, for a table whose batch and indexed axes are flattened.

    ATen's kernels for such a vector are several times as fast as its general ones, and add in a
    fixed order. The result is None for a bad index, which those must handle.
    """
    if dispatch_mode_count() or not all(map(is_ordinary, indices)) or not indices[0].numel():
        return None
    wrapped = []
    for index, length in zip(indices, shape[batch_rank:]):
        least, most = map(int, index.aminmax())
        if least < -length or most >= length:
            return None
        wrapped.append(index % length if least < 0 else index)
    rows, *others = _full_index(batch_rank, wrapped)
    for index, length in zip(others, shape[1:]):
        rows = torch.add(index, rows, alpha=length)
    return rows.reshape(-1)


def _picked_type(batch_rank: int, table: Type, indices: Sequence[Type]) -> Type:
    assert all(index == indices[0] for index in indices), indices
    assert table.shape[:batch_rank] == indices[0].shape[:batch_rank], (table, indices)
    return table.with_shape((*indices[0].shape, *table.shape[batch_rank + len(indices) :]))


class _IndexLabels(NamedTuple):
    """The labels of a table, of its picked elements and of each index tensor."""

    table: Labels
    picked: Labels
    indices: list[Labels]
    indexed: Labels  # the table's axes that the indices point into
    picks: Labels  # the indices' own axes

    @staticmethod
    def of(batch_rank: int, table_rank: int, indices: Sequence[Type]) -> "_IndexLabels":
        index = range(indices[0].ndim)
        indexed = [("indexed", i) for i in range(len(indices))]
        rest = [("rest", i) for i in range(table_rank - batch_rank - len(indices))]
        table, picked = [*index[:batch_rank], *indexed, *rest], [*index, *rest]
        return _IndexLabels(table, picked, [index] * len(indices), indexed, index[batch_rank:])


@dataclass(frozen=True)
class Gather(Primitive):
    """`table[indices]`, for each position along the batch axes."""

    batch_rank: int

    def infer(self, table: Type, *indices: Type) -> Type:
        return _picked_type(self.batch_rank, table, indices)

    def axes(self, table: Type, *indices: Type) -> AxisLabels:
        labels = _IndexLabels.of(self.batch_rank, table.ndim, indices)
        return AxisLabels([labels.table, *labels.indices], [labels.picked], labels.indexed)

    def linear_in(self, *inputs: Type) -> Groups:
        return ((0,),)

    def flops(self, *inputs: Type) -> int:
        return 0

    def run(self, table: Tensor, *indices: Tensor) -> Tensor:
        rank = self.batch_rank + len(indices)
        rest = table.shape[rank:]
        has_rows = rank == 1 or (math.prod(rest) > 1 and table.is_contiguous())
        if has_rows and (rows := _row_numbers(table.shape, self.batch_rank, indices)) is not None:
            picked = table.flatten(0, rank - 1).index_select(0, rows)
            return picked if indices[0].ndim == 1 else picked.view((*indices[0].shape, *rest))
        # Add a leading axis, or PyTorch would treat a 0-d index as a Python integer.
        return table[tuple(index[None] for index in _full_index(self.batch_rank, indices))][0]

    def batch(self, table: Value, *indices: Value) -> Value:
        return Gather(self.batch_rank + 1)(table, *indices)

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        table, *indices = inputs
        if not any(batched[1:]):  # the new batch axis becomes a `rest` axis
            return move_axis(self(move_axis(table, 0, -1), *indices), -1, 0)
        if not batched[0] and all(batched[1:]):  # it becomes a `picks` axis
            picks = [move_axis(index, 0, self.batch_rank) for index in indices]
            return move_axis(self(table, *picks), self.batch_rank, 0)
        return NotImplemented

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(tangents[0], *inputs[1:])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        table, *indices = inputs
        summed = ScatterAdd(self.batch_rank, table.shape)(cotangents[0], *indices)
        return [summed, *[None] * len(indices)]


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """A table of structural zeros of `shape`, with `picked` added at the indices."""

    batch_rank: int
    shape: Shape

    def infer(self, picked: Type, *indices: Type) -> Type:
        table = picked.with_shape(self.shape)
        assert _picked_type(self.batch_rank, table, indices) == picked, (picked, indices, self)
        return table

    def axes(self, picked: Type, *indices: Type) -> AxisLabels:
        labels = _IndexLabels.of(self.batch_rank, len(self.shape), indices)
        mixed = [*labels.indexed, *labels.picks]
        return AxisLabels([labels.picked, *labels.indices], [labels.table], mixed)

    def linear_in(self, *inputs: Type) -> Groups:
        return ((0,),)

    def run(self, picked: Tensor, *indices: Tensor) -> Tensor:
        table = picked.new_zeros(self.shape)
        if math.prod(picked.shape) == 0:
            return table
        if (rows := _row_numbers(self.shape, self.batch_rank, indices)) is None:
            return table.index_put_(_full_index(self.batch_rank, indices), picked, accumulate=True)
        width = math.prod(self.shape[self.batch_rank + len(indices) :])
        shape = (-1, width) if width > 1 else (-1,)
        table.view(shape).index_add_(0, rows, picked.reshape(shape).contiguous())
        return table

    def batch(self, picked: Value, *indices: Value) -> Value:
        return ScatterAdd(self.batch_rank + 1, (picked.shape[0], *self.shape))(picked, *indices)

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        if any(batched[1:]):
            return NotImplemented
        scatter = ScatterAdd(self.batch_rank, (*self.shape, size))
        return move_axis(scatter(move_axis(inputs[0], 0, -1), *inputs[1:]), -1, 0)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(tangents[0], *inputs[1:])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return [Gather(self.batch_rank)(cotangents[0], *inputs[1:]), *[None] * len(inputs[1:])]


@dataclass(frozen=True)
class Scatter(Primitive):
    """`table` with `picked` written at the indices. For a repeated index, any one write may win."""

    batch_rank: int

    def infer(self, table: Type, picked: Type, *indices: Type) -> Type:
        assert _picked_type(self.batch_rank, table, indices) == picked, (table, picked, indices)
        return table

    def axes(self, table: Type, picked: Type, *indices: Type) -> AxisLabels:
        labels = _IndexLabels.of(self.batch_rank, table.ndim, indices)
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
        return result.index_put_(_full_index(self.batch_rank, indices), picked)

    def batch(self, *inputs: Value) -> Value:
        return Scatter(self.batch_rank + 1)(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(*[or_zeros(t, x.type) for t, x in zip(tangents[:2], inputs)], *inputs[2:])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        _, picked, *indices = inputs
        rest = self(cotangents[0], zeros(type_of(picked)), *indices)
        return [rest, Gather(self.batch_rank)(cotangents[0], *indices), *[None] * len(indices)]


def take_along(x: Value, dim: int, index: Value) -> Value:
    """Like `torch.gather`, where `index` matches `x` on every other axis."""
    picked = Gather(x.ndim - 1)(move_axis(x, dim, -1), move_axis(index, dim, -1))
    return move_axis(picked, -1, dim)
