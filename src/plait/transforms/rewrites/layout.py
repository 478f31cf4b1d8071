"""Rewrites of reshapes, broadcasts, slices and sums."""

import bisect
import itertools
import math
from functools import lru_cache

from plait.ir import Value
from plait.ir.sizes import hint, is_known_less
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
    base, dims = unbroadcast(x)
    if base is x and op.dims != tuple(range(len(op.shape))):
        return None
    return broadcast_in_dim(base, op.shape, [op.dims[d] for d in dims])


@rewrites(Reshape)
def join_reshapes(op: Reshape, x: Value) -> Value | None:
    if inner := made_by(x, Reshape):
        return reshape(inner.inputs[0], op.shape)
    return x if x.shape == op.shape else None


@rewrites(Reshape)
def add_unit_axes_by_broadcast(op: Reshape, x: Value) -> Value | None:
    """Add axes of length 1 by a broadcast rather than by a reshape.

    They then sink past arithmetic like any other broadcast, and are often dropped.
    """
    dims = [d for d, n in enumerate(op.shape) if n != 1]
    if len(dims) == len(op.shape):
        return None
    return broadcast_in_dim(reshape(x, [op.shape[d] for d in dims]), op.shape, dims)


@rewrites(Reshape)
def reshape_before_broadcast(op: Reshape, x: Value) -> Value | None:
    base, dims = unbroadcast(x)
    if base is x or 0 in op.shape:
        return None
    groups = reshape_groups(x.shape, op.shape)
    if any(len({d in dims for d in olds}) > 1 for olds, _ in groups):
        return None
    kept = [(olds, news) for olds, news in groups if olds[0] in dims]
    if all(len(olds) == 1 for olds, _ in kept):  # no axes merge, so the broadcast can permute them
        kept.sort(key=lambda group: dims.index(group[0][0]))
    elif len(dims) == x.ndim:
        return None
    else:
        base = permute(base, sorted(range(base.ndim), key=dims.__getitem__))
    new_dims = [d for _, news in kept for d in news]
    return broadcast_in_dim(reshape(base, [op.shape[d] for d in new_dims]), op.shape, new_dims)


@rewrites(Sum)
def sum_before_broadcast(op: Sum, x: Value) -> Value | None:
    """Sum the operand of a broadcast. A sum along a broadcast axis becomes a multiplication."""
    base, dims = unbroadcast(x)
    repeats = math.prod(x.shape[d] for d in op.dims if d not in dims)
    if base is x or repeats == 0:
        return None
    result = reduce_sum(base, [i for i, d in enumerate(dims) if d in op.dims]) * repeats
    rest = without(range(x.ndim), op.dims)
    return broadcast_in_dim(
        result, without(x.shape, op.dims), [rest.index(d) for d in dims if d in rest]
    )


@rewrites(Sum)
def drop_unit_sums(op: Sum, x: Value) -> Value | None:
    """Replace a sum over axes of length 1 by a reshape."""
    units = [d for d in op.dims if x.shape[d] == 1]
    if not units:
        return None
    rest = without(range(x.ndim), units)
    return reduce_sum(
        reshape(x, without(x.shape, units)), [rest.index(d) for d in op.dims if d in rest]
    )


@rewrites(Sum)
def sum_before_merge(op: Sum, x: Value) -> Value | None:
    """Rewrite a sum over a flattened axis as a sum over the original axes."""
    node = made_by(x, Reshape)
    if node is None or x.type.size == 0 or merged_axes(node).keys().isdisjoint(op.dims):
        return None
    (unmerged,) = node.inputs
    groups = [pair for pair in reshape_groups(unmerged.shape, x.shape) if {*pair[1]} & {*op.dims}]
    if any(len(news) > 1 for _, news in groups):
        return None
    return reshape(
        reduce_sum(unmerged, [d for olds, _ in groups for d in olds]), without(x.shape, op.dims)
    )


@rewrites(Slice)
def slice_before_broadcast(op: Slice, x: Value) -> Value | None:
    shape = op.infer(x.type).shape
    base, dims = unbroadcast(x)
    if shape == x.shape:
        return x
    if base is x:
        return None
    if op.dim in dims:
        base = Slice(dims.index(op.dim), op.start, op.stop, op.step)(base)
    return broadcast_in_dim(base, shape, dims)


@rewrites(Slice)
def slice_the_source(op: Slice, x: Value) -> Value | None:
    """Rewrite a slice of a `Slice`, `Concat`, `Pad` or `Update` to read that op's operand."""
    node = made_by(x, Slice) or made_by(x, Concat) or made_by(x, Pad) or made_by(x, Update)
    if node is None or node.op.dim != op.dim or op.start == op.stop:
        return None
    inner = node.op
    if isinstance(inner, Slice):
        start, step = inner.start + op.start * inner.step, inner.step * op.step
        stop = start + (op.infer(x.type).shape[op.dim] - 1) * step + 1
        joined = Slice(op.dim, start, stop, step)
        return joined(node.inputs[0])
    if isinstance(inner, Concat):
        return _slice_one_piece(op, x, node.inputs)
    if op == inner.window:
        return node.inputs[-1]
    if isinstance(inner, Pad) and (
        is_known_less(op.stop - 1, inner.start) or is_known_less(inner.stop - 1, op.start)
    ):
        return zeros(op.infer(x.type))
    return None


def _slice_one_piece(op: Slice, joined: Value, pieces: tuple[Value, ...]) -> Value | None:
    """Emit the slice from one piece of a concatenation, or return None if it spans several."""
    ends = _ends_of_pieces(joined)
    at = bisect.bisect(ends, hint(op.start), key=hint)
    start = ends[at] - pieces[at].shape[op.dim]
    if not (is_known_less(start - 1, op.start) and is_known_less(op.stop - 1, ends[at])):
        return None
    return Slice(op.dim, op.start - start, op.stop - start, op.step)(pieces[at])


@lru_cache(maxsize=64)
def _ends_of_pieces(joined: Value) -> list[int]:
    """Return the offset at which each piece of a concatenation ends.

    It is cached, because slicing each row of a long `stack` would otherwise take quadratic time.
    """
    node = made_by(joined, Concat)
    assert node is not None
    return list(itertools.accumulate(piece.shape[node.op.dim] for piece in node.inputs))


@rewrites(Pad, Update)
def drop_whole_windows(op: Pad | Update, *inputs: Value) -> Value | None:
    """Drop a `Pad` that adds nothing, or an `Update` that overwrites everything."""
    return inputs[-1] if op.result_types(inputs)[0] == inputs[-1].type else None


@rewrites(Concat)
def drop_empty_pieces(op: Concat, *pieces: Value) -> Value | None:
    kept = [piece for piece in pieces if piece.shape[op.dim] != 0] or pieces[:1]
    if len(kept) == 1:
        return kept[0]
    return op(*kept) if len(kept) < len(pieces) else None


@rewrites(Concat)
def concat_before_broadcast(op: Concat, *pieces: Value) -> Value | None:
    bases = [unbroadcast(piece) for piece in pieces]
    used = sorted({op.dim, *(d for _, dims in bases for d in dims)})
    if len(used) == pieces[0].ndim:
        return None
    small = [
        broadcast_in_dim(base, [piece.shape[d] for d in used], map(used.index, dims))
        for piece, (base, dims) in zip(pieces, bases)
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
    base, dims = unbroadcast(x)
    if x.ndim - 1 in dims and x.ndim - 2 in dims:
        return None
    return broadcast_in_dim(base, x.shape[:-1], [min(d, x.ndim - 2) for d in dims])
