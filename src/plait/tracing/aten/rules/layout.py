"""Lowerings of views, and of the operators that join and rearrange tensors."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from plait.ir import Type, Value
from plait.ir.sizes import equal, guarded, hint, is_symbolic
from plait.ops import pointwise as p
from plait.ops.constants import full, positions
from plait.ops.indexing import Gather
from plait.ops.layout import (
    Diagonal,
    Embed,
    Flip,
    broadcast_in_dim,
    broadcast_new_dims,
    expand,
    move_axis,
    permute,
    reduce_sum,
    reshape,
    without,
)
from plait.ops.slicing import Pad, Slice, Update, concat, narrow, resized, select, split, stack
from plait.tracing.aten.rules.registry import axes, axis, coerce, lowers

# These rules need not do anything, since every rule's result is reshaped to its type.
lowers("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")(
    lambda out, x, *_: x
)
lowers("expand")(lambda out, x, *_: expand(x, out.shape))
lowers("permute")(lambda out, x, order: permute(x, [axis(x, dim) for dim in order]))
lowers("t")(lambda out, x: permute(x, range(x.ndim)[::-1]))
lowers("select.int")(lambda out, x, dim, index: select(x, dim, _position(x, dim, index)))
lowers("unbind.int")(lambda out, x, dim: [select(x, dim, i) for i in range(x.shape[dim])])
lowers("flip")(lambda out, x, dims: Flip(axes(x, dims))(x) if dims and x.ndim else x)
lowers("stack")(lambda out, xs, dim: stack([p.cast(x, out.dtype) for x in xs], dim))


@lowers("transpose.int")
def _transpose(out: Type, x: Value, first: int, second: int) -> Value:
    swap = {axis(x, first): axis(x, second), axis(x, second): axis(x, first)}
    return permute(x, [swap.get(dim, dim) for dim in range(x.ndim)])


def _window(x: Value, dim: int, start: int | None, end: int | None, step: int) -> tuple[int, ...]:
    """Return a Python slice as the `(dim, start, stop, step)` that `Slice` and `Update` take."""
    length = x.shape[dim]

    def position(index: int | None, default: int) -> int:
        if index is None or hint(index) >= sys.maxsize:
            return default if index is None else length
        return max(index + length, 0) if index < 0 else min(index, length)

    first, stop = position(start, 0), position(end, length)
    if stop <= first:
        return axis(x, dim), 0, 0, 1
    return axis(x, dim), first, first + (stop - first - 1) // step * step + 1, step


def _position(x: Value, dim: int, index: int) -> int:
    """Return an index, which is in bounds, as counted from the start."""
    return index + x.shape[dim] if index < 0 else index


@lowers("slice.Tensor")
def _slice(out: Type, x: Value, *window: Any) -> Value:
    return Slice(*_window(x, *window))(x)


@lowers("slice_scatter")
def _slice_scatter(out: Type, x: Value, new: Value, *window: Any) -> Value:
    return Update(*_window(x, *window))(x, coerce(new, out.with_shape(new.shape)))


@lowers("select_scatter")
def _select_scatter(out: Type, x: Value, new: Value, dim: int, index: int) -> Value:
    new, index = reshape(new, resized(out, axis(x, dim), 1).shape), _position(x, dim, index)
    return _slice_scatter(out, x, new, dim, index, index + 1, 1)


@lowers("slice_backward")
def _slice_backward(out: Type, grad: Value, shape: Any, *window: Any) -> Value:
    return _slice_scatter(out, full(out, 0), grad, *window)


@lowers("select_backward")
def _select_backward(out: Type, grad: Value, shape: Any, dim: int, index: int) -> Value:
    return _select_scatter(out, full(out, 0), grad, dim, index)


@lowers("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(out: Type, x: Value, lengths: Sequence[int], dim: int) -> list[Value]:
    return split(x, dim, lengths)


@lowers("split.Tensor", "unsafe_split.Tensor")
def _split(out: Type, x: Value, length: int, dim: int) -> list[Value]:
    total = x.shape[dim]
    whole = guarded((total - 1) // length) if total else 0
    return split(x, dim, [*[length] * whole, total - whole * length])


@lowers("cat")
def _cat(out: Type, pieces: Sequence[Value], dim: int) -> Value:
    kept = [p.cast(piece, out.dtype) for piece in pieces if piece.type.size]
    return concat(kept, dim) if kept else full(out, 0)


@lowers("repeat")
def _repeat(out: Type, x: Value, counts: Sequence[int]) -> Value:
    lengths = (1,) * (len(counts) - x.ndim) + x.shape
    shape = tuple(n for pair in zip(counts, lengths) for n in pair)
    return broadcast_new_dims(reshape(x, lengths), shape, range(0, len(shape), 2))


@lowers("constant_pad_nd", floats=True)
def _pad(out: Type, x: Value, widths: Sequence[int], value: Any) -> Value:
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        dim = x.ndim - 1 - i
        x = narrow(x, dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        left, right = (coerce(value, resized(x.type, dim, max(n, 0))) for n in (before, after))
        x = concat([left, x, right], dim)
    return x


def _padded_with(x: Value, widths: Sequence[int], border: Callable[..., Value]) -> Value:
    """Pad `x` with the pieces that `border(x, dim, width, at_end)` takes from it."""
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        dim, length = x.ndim - 1 - i, x.shape[-1 - i] + before + after
        left, right = border(x, dim, max(before, 0), False), border(x, dim, max(after, 0), True)
        x = narrow(concat([left, x, right], dim), dim, max(-before, 0), length)
    return x


def _mirror(x: Value, dim: int, width: int, at_end: bool) -> Value:
    return Flip((dim,))(narrow(x, dim, x.shape[dim] - 1 - width if at_end else 1, width))


def _edge(x: Value, dim: int, width: int, at_end: bool) -> Value:
    edge = select(x, dim, x.shape[dim] - 1 if at_end else 0)
    return broadcast_new_dims(edge, resized(x.type, dim, width).shape, (dim,))


for _rank in "123":
    lowers(f"reflection_pad{_rank}d")(lambda out, x, widths: _padded_with(x, widths, _mirror))
    lowers(f"replication_pad{_rank}d")(lambda out, x, widths: _padded_with(x, widths, _edge))


@lowers("roll")
def _roll(out: Type, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    x = x if dims and x.ndim else reshape(x, [out.size])
    for shift, dim in zip(shifts, dims or [0]) if out.size else ():
        length = x.shape[dim]
        cut = _position(x, dim, -shift) if -length < shift < length else -shift % length
        x = concat(split(x, dim, [cut, x.shape[dim] - cut])[::-1], dim)
    return x


@lowers("diag_embed")
def _diag_embed(out: Type, x: Value, offset: int, first: int, second: int) -> Value:
    matrix, length = Embed()(x), x.shape[-1]
    for dim, start in (out.ndim - 2, max(-offset, 0)), (out.ndim - 1, max(offset, 0)):
        matrix = Pad(dim, start, start + length, 1, length + abs(offset))(matrix)
    pair = axis(matrix, first), axis(matrix, second)
    return broadcast_in_dim(matrix, out.shape, [*without(range(out.ndim), pair), *pair])


@lowers("diagonal.default")
def _diagonal(out: Type, x: Value, offset: int, first: int, second: int) -> Value:
    if out.size == 0:
        return reshape(narrow(x, first, 0, 0), out.shape)
    x = narrow(x, first, max(-offset, 0), out.shape[-1])
    x = narrow(x, second, max(offset, 0), out.shape[-1])
    pair = axis(x, first), axis(x, second)
    return Diagonal()(permute(x, [*without(range(x.ndim), pair), *pair]))


@lowers("diagonal_scatter")
def _diagonal_scatter(out: Type, x: Value, new: Value, offset: int, first: int, second: int) -> Any:
    """PyTorch's decomposition fixes symbolic sizes, and hides from kernels where elements go."""
    if not is_symbolic(out.size) and (new.type.size == 0 or new.shape[-1] > 32):
        return NotImplemented
    pair = axis(x, first), axis(x, second)
    length = min(x.shape[first] - max(-offset, 0), x.shape[second] - max(offset, 0))
    for size, wanted in zip(new.shape, [*without(x.shape, pair), max(length, 0)]):
        equal(size, wanted)  # a guard, which PyTorch's meta function does not add
    is_on = p.eq(positions(out, pair[1]) - positions(out, pair[0]), offset)
    along = pair[0] if offset >= 0 else pair[1]  # the axis whose positions number the diagonal
    new = coerce(new, out.with_shape(new.shape))
    line = Pad(new.ndim - 1, 0, new.shape[-1], 1, out.shape[along])(new)
    dims = [*without(range(x.ndim), pair), along]
    return p.where(is_on, broadcast_in_dim(line, out.shape, dims), x)


@lowers("trace")
def _trace(out: Type, x: Value) -> Value:
    return reduce_sum(_diagonal(out.with_shape([min(x.shape)]), p.cast(x, out.dtype), 0, 0, 1))


@lowers("unfold")
def _unfold(out: Type, x: Value, dim: int, size: int, step: int) -> Value:
    if x.ndim == 0:
        return expand(x, out.shape)
    dim = axis(x, dim)
    windows = out.with_shape((out.shape[dim], size))
    picked = Gather(0)(move_axis(x, dim, 0), positions(windows, 0) * step + positions(windows, 1))
    return move_axis(move_axis(picked, 1, -1), 0, dim)


def _diagonal_offsets(x: Value) -> Value:
    """Return the column minus the row, for each element of the matrices in `x`."""
    return positions(x.type, -1) - positions(x.type, -2)


lowers("triu")(lambda out, x, offset: p.where(p.ge(_diagonal_offsets(x), offset), x, 0))
lowers("tril")(lambda out, x, offset: p.where(p.le(_diagonal_offsets(x), offset), x, 0))
