"""Lowerings of the operators that index with tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from plait.ir import Type, Value
from plait.ops import pointwise as p
from plait.ops.checks import CheckBounds, CheckIndex
from plait.ops.constants import full, positions
from plait.ops.indexing import Gather, Scatter, ScatterAdd, take_along
from plait.ops.layout import broadcast_in_dim, move_axis, permute, reshape, without
from plait.ops.markers import NoGrad, Overwrite
from plait.ops.slicing import narrow
from plait.tracing.aten.rules.registry import axis, broadcast_shape, coerce, lowers


def checked_index(index: Value, length: int, function: str) -> Value:
    """Emit checks that `0 <= index < length`. Unlike `x[index]`, `function` does not wrap."""
    index = p.cast(index, torch.int64)
    CheckIndex(function).emit(index)
    CheckBounds(length).emit(index)
    return index


class _AdvancedIndexing:
    """NumPy's advanced indexing, as a gather from the leading axes of a permuted table.

    `table_order` moves the indexed axes to the front. `result_order` puts the gathered axes in
    place.
    """

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        index_shape = broadcast_shape(*[index.shape for index in given.values()])
        self.indices = [
            coerce(i, Type(index_shape, torch.int64, x.type.device)) for i in given.values()
        ]
        dims = list(given)
        for dim, index in zip(dims, self.indices) if 0 not in without(x.shape, dims) else ():
            CheckBounds(x.shape[dim]).emit(index)
        self.table_order = [*dims, *without(range(x.ndim), dims)]
        # The gathered axes replace the indexed axes if those are adjacent, and otherwise go first.
        before = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
        order = list(range(len(index_shape) + x.ndim - len(dims)))
        end = len(index_shape) + before
        self.result_order = order[len(index_shape) : end] + order[: len(index_shape)] + order[end:]


def _inverted(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(out: Type, x: Value, indices: Sequence[Value | None]) -> Value:
    plan = _AdvancedIndexing(x, indices)
    return permute(Gather(0)(permute(x, plan.table_order), *plan.indices), plan.result_order)


@lowers("index_put.default")
def _index_put(out: Type, x: Value, indices: Any, new: Value, accumulate: bool) -> Value:
    plan = _AdvancedIndexing(x, indices)
    table = permute(x, plan.table_order)
    (gathered,) = Gather(0).result_types([table, *plan.indices])
    new = reshape(new, new.shape[max(new.ndim - gathered.ndim, 0) :])
    new = coerce(new, gathered.with_shape(gathered.shape[dim] for dim in plan.result_order))
    new = permute(new, _inverted(plan.result_order))
    return permute(_scattered(table, new, plan.indices, accumulate), _inverted(plan.table_order))


@lowers("index_add.default")
def _index_add(out: Type, x: Value, dim: int, index: Value, new: Value, alpha: Any) -> Value:
    """Lower the usual case. PyTorch's decomposition imports SymPy, which takes about a second."""
    if index.ndim != 1 or not x.ndim == new.ndim > 0 or isinstance(alpha, Value) or alpha != 1:
        return NotImplemented
    return _index_put(out, x, [*[None] * axis(x, dim), index], new, True)


def _scattered(table: Value, new: Value, indices: Any, accumulate: bool, shared: int = 0) -> Value:
    """Return `table` with `new` written or added at `indices`, after `shared` batch axes."""
    if accumulate:
        return table + ScatterAdd(shared, table.shape)(new, *indices)
    return Scatter(shared)(table, new, *indices)


def _at_least_1d(x: Value) -> Value:
    return reshape(x, x.shape or (1,))


@lowers("index_select")
def _index_select(out: Type, x: Value, dim: int, index: Value) -> Value:
    x = _at_least_1d(x)
    index = checked_index(_at_least_1d(index), x.shape[dim], "index_select")
    return move_axis(Gather(0)(move_axis(x, dim, 0), index), 0, dim)


@lowers("embedding")
def _embedding(
    out: Type, table: Value, index: Value, padding: int, by_frequency: bool, _: Any
) -> Any:
    index = checked_index(index, table.shape[0], "embedding")
    rows, dims = Gather(0)(table, index), range(index.ndim)
    if by_frequency:  # only the gradient is divided
        counts = ScatterAdd(0, table.shape[:1])(full(out.with_shape(index.shape), 1), index)
        shares = rows / broadcast_in_dim(Gather(0)(counts, index), rows.shape, dims)
        rows = Overwrite(detached=False)(rows, shares)
    if padding >= 0:
        rows = p.where(
            broadcast_in_dim(p.eq(index, padding), rows.shape, dims), NoGrad()(rows), rows
        )
    return rows


def _cropped(x: Value, like: Value, spared: int | None = None) -> Value:
    """Cut each axis of `x` but `spared` to the length that it has in `like`."""
    for dim, length in enumerate(like.shape):
        x = x if dim == spared else narrow(x, dim, 0, length)
    return x


@lowers("gather.default")
def _gather(out: Type, x: Value, dim: int, index: Value, *_: Any) -> Any:
    if out.size == 0:
        return full(out, 0)
    x = _at_least_1d(x)
    index = checked_index(_at_least_1d(index), x.shape[dim], "gather")
    return take_along(_cropped(x, index, axis(x, dim)), axis(x, dim), index)


def _scatter(accumulate: bool, x: Value, dim: int, index: Value, new: Any) -> Value:
    if index.type.size == 0:
        return x
    x = _at_least_1d(x)
    index = checked_index(_at_least_1d(index), x.shape[dim], "scatter")
    new = _cropped(_at_least_1d(new), index) if isinstance(new, Value) else new
    new, dim = coerce(new, x.type.with_shape(index.shape)), axis(x, dim)
    if without(index.shape, (dim,)) != without(x.shape, (dim,)):
        indices = [index if d == dim else positions(index.type, d) for d in range(x.ndim)]
        return _scattered(x, new, indices, accumulate)
    table, new, index = (move_axis(value, dim, -1) for value in (x, new, index))
    return move_axis(_scattered(table, new, [index], accumulate, x.ndim - 1), -1, dim)


lowers("scatter.src", "scatter.value")(lambda out, *args: _scatter(False, *args))
lowers("scatter_add.default")(lambda out, *args: _scatter(True, *args))
