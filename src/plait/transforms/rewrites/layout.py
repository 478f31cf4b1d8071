"""Rewrites of reshapes, broadcasts, slices and sums."""

import bisect
import itertools
import math
from functools import lru_cache

from plait.ir import Value
from plait.ops.constants import zeros
from plait.ops.layout import (
    Broadcast,
    Diagonal,
    Embed,
    Reshape,
    Sum,
    broadcast_in_dim,
    permute,
    reduce_sum,
    reshape,
    reshape_groups,
    without,
)
from plait.ops.slicing import Concat, Pad, Slice, Update
from plait.transforms.rewrites.matching import (
    made_by,
    merged_axes,
    rewrites,
    unbroadcast,
)


@rewrites(Broadcast)
def join_broadcasts(op: Broadcast, x: Value) -> Value | None:
    core, dims = unbroadcast(x)
    if core is x and op.dims != tuple(range(len(op.shape))):
        return None
    return broadcast_in_dim(core, op.shape, [op.dims[d] for d in dims])


@rewrites(Reshape)
def join_reshapes(op: Reshape, x: Value) -> Value | None:
    if inner := made_by(x, Reshape):
        return reshape(inner.inputs[0], op.shape)
    return x if x.shape == op.shape else None


@rewrites(Reshape)
def add_unit_axes_by_broadcast(op: Reshape, x: Value) -> Value | None:
    """Such an axis then moves past arithmetic like any other broadcast, and is often dropped."""
    dims = [d for d, n in enumerate(op.shape) if n != 1]
    if len(dims) == len(op.shape):
        return None
    return broadcast_in_dim(reshape(x, [op.shape[d] for d in dims]), op.shape, dims)


@rewrites(Reshape)
def reshape_before_broadcast(op: Reshape, x: Value) -> Value | None:
    core, dims = unbroadcast(x)
    if core is x or 0 in op.shape:
        return None
    groups = reshape_groups(x.shape, op.shape)
    if any(len({d in dims for d in olds}) > 1 for olds, _ in groups):
        return None
    kept = [(olds, news) for olds, news in groups if olds[0] in dims]
    if all(len(olds) == 1 for olds, _ in kept):  # no axes merge, so their order can wait too
        kept.sort(key=lambda group: dims.index(group[0][0]))
    elif len(dims) == x.ndim:
        return None
    else:
        core = permute(core, sorted(range(core.ndim), key=dims.__getitem__))
    new_dims = [d for _, news in kept for d in news]
    return broadcast_in_dim(reshape(core, [op.shape[d] for d in new_dims]), op.shape, new_dims)


@rewrites(Sum)
def sum_before_broadcast(op: Sum, x: Value) -> Value | None:
    core, dims = unbroadcast(x)
    repeats = math.prod(x.shape[d] for d in op.dims if d not in dims)
    if core is x or repeats == 0:
        return None
    result = reduce_sum(core, [i for i, d in enumerate(dims) if d in op.dims]) * repeats
    rest = without(range(x.ndim), op.dims)
    return broadcast_in_dim(
        result, without(x.shape, op.dims), [rest.index(d) for d in dims if d in rest]
    )


@rewrites(Sum)
def drop_unit_sums(op: Sum, x: Value) -> Value | None:
    units = [d for d in op.dims if x.shape[d] == 1]
    if not units:
        return None
    rest = without(range(x.ndim), units)
    return reduce_sum(
        reshape(x, without(x.shape, units)), [rest.index(d) for d in op.dims if d in rest]
    )


@rewrites(Sum)
def sum_before_merge(op: Sum, x: Value) -> Value | None:
    """Sum `x.flatten()` over the axes that were flattened."""
    node = made_by(x, Reshape)
    if node is None or x.type.size == 0 or merged_axes(node).keys().isdisjoint(op.dims):
        return None
    (apart,) = node.inputs
    groups = [pair for pair in reshape_groups(apart.shape, x.shape) if {*pair[1]} & {*op.dims}]
    if any(len(news) > 1 for _, news in groups):
        return None
    return reshape(
        reduce_sum(apart, [d for olds, _ in groups for d in olds]), without(x.shape, op.dims)
    )


@rewrites(Slice)
def slice_before_broadcast(op: Slice, x: Value) -> Value | None:
    shape = op.infer(x.type).shape
    core, dims = unbroadcast(x)
    if shape == x.shape:
        return x
    if core is x:
        return None
    if op.dim in dims:
        core = Slice(dims.index(op.dim), op.start, op.stop, op.step)(core)
    return broadcast_in_dim(core, shape, dims)


@rewrites(Slice)
def slice_the_source(op: Slice, x: Value) -> Value | None:
    """Read a slice from the tensor that its elements came from."""
    node = made_by(x, Slice) or made_by(x, Concat) or made_by(x, Pad) or made_by(x, Update)
    if node is None or node.op.dim != op.dim or op.start == op.stop:
        return None
    inner = node.op
    if isinstance(inner, Slice):
        span = range(inner.start, inner.stop, inner.step)[op.start : op.stop : op.step]
        return Slice(op.dim, span[0], span[-1] + 1, span.step)(node.inputs[0])
    if isinstance(inner, Concat):
        return _slice_one_piece(op, x, node.inputs)
    if op == inner.window:
        return node.inputs[-1]
    if isinstance(inner, Pad) and (op.stop <= inner.start or inner.stop <= op.start):
        return zeros(op.infer(x.type))
    return None


def _slice_one_piece(op: Slice, joined: Value, pieces: tuple[Value, ...]) -> Value | None:
    ends = _ends_of_pieces(joined)
    at = bisect.bisect(ends, op.start)
    if ends[at] < op.stop:
        return None
    start = ends[at] - pieces[at].shape[op.dim]
    return Slice(op.dim, op.start - start, op.stop - start, op.step)(pieces[at])


@lru_cache(maxsize=64)
def _ends_of_pieces(joined: Value) -> list[int]:
    """Remembered, or a loop over the rows of a long `stack` would be quadratic."""
    node = made_by(joined, Concat)
    assert node is not None
    return list(itertools.accumulate(piece.shape[node.op.dim] for piece in node.inputs))


@rewrites(Pad, Update)
def drop_whole_windows(op: Pad | Update, *inputs: Value) -> Value | None:
    return inputs[-1] if op.result_types(inputs)[0] == inputs[-1].type else None


@rewrites(Concat)
def drop_empty_pieces(op: Concat, *pieces: Value) -> Value | None:
    kept = [piece for piece in pieces if piece.shape[op.dim]] or pieces[:1]
    if len(kept) == 1:
        return kept[0]
    return op(*kept) if len(kept) < len(pieces) else None


@rewrites(Concat)
def concat_before_broadcast(op: Concat, *pieces: Value) -> Value | None:
    cores = [unbroadcast(piece) for piece in pieces]
    used = sorted({op.dim, *(d for _, dims in cores for d in dims)})
    if len(used) == pieces[0].ndim:
        return None
    small = [
        broadcast_in_dim(core, [piece.shape[d] for d in used], map(used.index, dims))
        for piece, (core, dims) in zip(pieces, cores)
    ]
    return broadcast_in_dim(
        Concat(used.index(op.dim))(*small), op.result_types(pieces)[0].shape, used
    )


@rewrites(Diagonal)
def undo_embed(op: Diagonal, x: Value) -> Value | None:
    node = made_by(x, Embed)
    return node.inputs[0] if node else None


@rewrites(Diagonal)
def diagonal_before_broadcast(op: Diagonal, x: Value) -> Value | None:
    core, dims = unbroadcast(x)
    if x.ndim - 1 in dims and x.ndim - 2 in dims:
        return None
    return broadcast_in_dim(core, x.shape[:-1], [min(d, x.ndim - 2) for d in dims])
