"""Ops that rearrange a tensor's axes, and `Sum`, which is the transpose of a broadcast."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.ir import Shape, Type, Value
from plait.ir.sizes import estimate
from plait.ir.threads import cached_property
from plait.ops.axes import AxisLabels
from plait.ops.base import DataMovement, LinearOp, shifted


@dataclass(frozen=True)
class Broadcast(DataMovement, LinearOp):
    """XLA's `broadcast_in_dim`: axis `i` of the operand becomes axis `dims[i]` of `shape`.

    The operand is repeated along the other axes. Unlike in XLA, an axis of length 1 is never
    stretched. `dims` may be in any order, so with no new axes this is a permutation.
    """

    shape: Shape
    dims: tuple[int, ...]

    is_view = True

    @cached_property
    def new_dims(self) -> tuple[int, ...]:
        return tuple(d for d in range(len(self.shape)) if d not in self.dims)

    @cached_property
    def repeats(self) -> bool:
        """Whether an element of the operand appears other than exactly once in the result."""
        return any(self.shape[d] != 1 for d in self.new_dims)

    @cached_property
    def _order(self) -> list[int] | None:
        """The permutation that puts the operand's axes in the result's order, if one is needed."""
        order = sorted(range(len(self.dims)), key=self.dims.__getitem__)
        return None if order == sorted(order) else order

    @cached_property
    def _aligned(self) -> list[int] | None:
        """The shape to view before `expand`, or None if all the new axes are in front."""
        if self.new_dims == tuple(range(len(self.new_dims))):
            return None
        return [n if d in self.dims else 1 for d, n in enumerate(self.shape)]

    def infer(self, x: Type) -> Type:
        assert x.shape == tuple(self.shape[d] for d in self.dims), (x, self)
        return x.with_shape(self.shape)

    def axes(self, x: Type) -> AxisLabels:
        return AxisLabels([self.dims], [range(len(self.shape))])

    def run(self, x: Tensor) -> Tensor:
        if self._order:
            x = x.permute(self._order)
        if self._aligned:
            x = x.view(self._aligned)
        return x.expand(self.shape) if self.new_dims else x

    def batch(self, x: Value) -> Value:
        return Broadcast((x.shape[0], *self.shape), (0, *shifted(self.dims)))(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        kept = sorted(self.dims)
        return permute(reduce_sum(cotangent, self.new_dims), [kept.index(d) for d in self.dims])


@dataclass(frozen=True)
class Sum(LinearOp):
    """The sum over `dims`, which are dropped. They must be sorted and not empty.

    Unlike in `torch.sum`, the result always has the operand's dtype.
    """

    dims: tuple[int, ...]

    def infer(self, x: Type) -> Type:
        return x.with_shape(without(x.shape, self.dims))

    def axes(self, x: Type) -> AxisLabels:
        is_logical = x.dtype == torch.bool  # a logical "or" is not additive, so its axes are mixed
        kept = without(range(x.ndim), self.dims)
        return AxisLabels([range(x.ndim)], [kept], self.dims if is_logical else ())

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def flops(self, x: Type) -> int:
        return x.size

    def run(self, x: Tensor) -> Tensor:
        return x.sum(self.dims, dtype=x.dtype)

    def batch(self, x: Value) -> Value:
        return Sum(shifted(self.dims))(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return broadcast_new_dims(cotangent, x.shape, self.dims)


@dataclass(frozen=True)
class Reshape(DataMovement, LinearOp):
    """The same elements in row-major order, with a new shape."""

    shape: Shape

    is_view = True

    def infer(self, x: Type) -> Type:
        assert x.size == math.prod(self.shape), (x, self)
        return x.with_shape(self.shape)

    def axes(self, x: Type) -> AxisLabels | None:
        if not x.size:
            return None
        groups = reshape_groups(x.shape, self.shape)
        same = {olds[0]: news[0] for olds, news in groups if len(olds) == len(news) == 1}
        old, new = [same.get(d, ("old", d)) for d in range(x.ndim)], range(len(self.shape))
        return AxisLabels([old], [new], set(old) ^ set(new))

    def run(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)

    def batch(self, x: Value) -> Value:
        return Reshape((x.shape[0], *self.shape))(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return Reshape(x.shape)(cotangent)


@dataclass(frozen=True)
class Flip(DataMovement, LinearOp):
    """The operand with the axes `dims` reversed."""

    dims: tuple[int, ...]

    def infer(self, x: Type) -> Type:
        return x

    def axes(self, x: Type) -> AxisLabels:
        return AxisLabels([range(x.ndim)], [range(x.ndim)], self.dims)

    def run(self, x: Tensor) -> Tensor:
        return x.flip(self.dims)

    def batch(self, x: Value) -> Value:
        return Flip(shifted(self.dims))(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return self(cotangent)


@dataclass(frozen=True)
class Diagonal(DataMovement, LinearOp):
    """The diagonal of the last two axes, which have equal length."""

    is_view = True

    def infer(self, x: Type) -> Type:
        assert x.shape[-1] == x.shape[-2], x
        return x.with_shape(x.shape[:-1])

    def axes(self, x: Type) -> AxisLabels:
        kept = range(x.ndim - 1)
        return AxisLabels([[*kept, "column"]], [kept], (kept[-1], "column"))

    def run(self, x: Tensor) -> Tensor:
        return x.diagonal(0, -2, -1)

    def batch(self, x: Value) -> Value:
        return self(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return Embed()(cotangent)


@dataclass(frozen=True)
class Embed(DataMovement, LinearOp):
    """Matrices with the operand's last axis on the diagonal, and structural zeros elsewhere."""

    def infer(self, x: Type) -> Type:
        return x.with_shape((*x.shape, x.shape[-1]))

    def axes(self, x: Type) -> AxisLabels:
        row, column = x.ndim - 1, x.ndim
        return AxisLabels([range(x.ndim)], [range(x.ndim + 1)], (row, column), {row: (row, 0)})

    def run(self, x: Tensor) -> Tensor:
        return torch.diag_embed(x)

    def batch(self, x: Value) -> Value:
        return self(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return Diagonal()(cotangent)


@dataclass(frozen=True)
class Copy(DataMovement, LinearOp):
    """A copy in new, contiguous memory. It keeps a graph's outputs from aliasing other tensors."""

    def infer(self, x: Type) -> Type:
        return x

    def axes(self, x: Type) -> AxisLabels:
        return AxisLabels([range(x.ndim)], [range(x.ndim)])

    def run(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def batch(self, x: Value) -> Value:
        return self(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return cotangent


def without(items: Iterable[int], dims: Sequence[int]) -> tuple[int, ...]:
    """Return `items` without those at the positions `dims`."""
    return tuple(item for d, item in enumerate(items) if d not in dims)


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Split a reshape into the smallest `(old axes, new axes)` groups that hold the same elements.

    From `(6, 4)` to `(2, 3, 4)`, the groups are `([0], [0, 1])` and `([1], [2])`. Axes of length 1
    are left out. No axis may have length 0.
    """
    olds = [d for d in reversed(range(len(old))) if old[d] != 1]
    news = [d for d in reversed(range(len(new))) if new[d] != 1]
    groups = []
    while olds:
        left, right = [olds.pop()], [news.pop()]
        left_size, right_size = old[left[0]], new[right[0]]
        while left_size != right_size:
            if not news or (olds and _needs_more(left_size, right_size)):
                left.append(olds.pop())
                left_size *= old[left[-1]]
            else:
                right.append(news.pop())
                right_size *= new[right[-1]]
        groups.append((left, right))
    return groups


def _needs_more(left: int, right: int) -> bool:
    """Return whether a group of `left` elements must grow to match one of `right` elements.

    For symbolic sizes this adds no guard. A wrong answer would only make the groups larger.
    """
    return estimate(right - left) > 0


def reshape(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(shape)
    return x if x.shape == shape else Reshape(shape)(x)


def broadcast_in_dim(x: Value, shape: Iterable[int], dims: Iterable[int]) -> Value:
    """Return `Broadcast(shape, dims)(x)`, or `x` if that would change nothing."""
    shape, dims = tuple(shape), tuple(dims)
    return x if dims == tuple(range(len(shape))) else Broadcast(shape, dims)(x)


def permute(x: Value, order: Sequence[int]) -> Value:
    """Like `torch.permute`: axis `i` of the result is axis `order[i]` of `x`."""
    return broadcast_in_dim(x, [x.shape[d] for d in order], [order.index(d) for d in range(x.ndim)])


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(x.ndim))
    order.insert(target % x.ndim, order.pop(source))
    return permute(x, order)


def matrix_transpose(x: Value) -> Value:
    return move_axis(x, -1, -2)


def broadcast_new_dims(x: Value, shape: Shape, new_dims: Sequence[int]) -> Value:
    """Broadcast `x` to `shape`, of which `new_dims` are the axes that `x` lacks."""
    return broadcast_in_dim(x, shape, without(range(len(shape)), new_dims))


def repeat_in_front(x: Value, size: int) -> Value:
    """Broadcast `x` along a new first axis of length `size`."""
    return broadcast_new_dims(x, (size, *x.shape), (0,))


def expand(x: Value, shape: Iterable[int]) -> Value:
    """Broadcast by PyTorch's rule: shapes align on the right, and axes of length 1 stretch."""
    shape = tuple(shape)
    dims = [d for d, n in enumerate(x.shape, len(shape) - x.ndim) if n == shape[d]]
    return broadcast_in_dim(reshape(x, [shape[d] for d in dims]), shape, dims)


def reduce_sum(x: Value, dims: Iterable[int] | None = None) -> Value:
    """Sum over `dims`, or over every axis."""
    dims = range(x.ndim) if dims is None else [d % x.ndim for d in dims]
    return Sum(tuple(sorted(dims)))(x) if dims else x
