"""Ops that slice, pad and concatenate along one axis, at static positions."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.ir import Type, Value
from plait.ir.sizes import hint
from plait.ir.threads import cached_property
from plait.ops.axes import AxisLabels, Label, relabelled
from plait.ops.base import DataMovement, LinearOp, Tangent, type_of
from plait.ops.constants import or_zeros, zeros
from plait.ops.layout import broadcast_new_dims, reshape, without


def resized(x: Type, dim: int, length: int) -> Type:
    """Return the type `x` with `length` as the length of axis `dim`."""
    return x.with_shape((*x.shape[:dim], length, *x.shape[dim + 1 :]))


def _window_axes(ndim: int, dim: int, offset: int, step: int) -> AxisLabels:
    """Return the labels of an op that moves position `i` along `dim` to `i + offset`.

    That holds only if `step` is 1. For any other step the axis is just mixed.
    """
    shifts: dict[Label, tuple[Label, int]] = {"window": (dim, offset)} if step == 1 else {}
    operand = relabelled(range(ndim), dim, "window")
    return AxisLabels([operand], [range(ndim)], (dim, "window"), shifts)


@dataclass(frozen=True)
class Slice(DataMovement, LinearOp):
    """The positions `range(start, stop, step)` of axis `dim`, which must ascend within bounds."""

    dim: int
    start: int
    stop: int
    step: int = 1

    is_view = True

    @cached_property
    def index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.dim, slice(self.start, self.stop, self.step))

    def infer(self, x: Type) -> Type:
        assert 0 <= hint(self.start) <= hint(self.stop) <= hint(x.shape[self.dim]), (x, self)
        return resized(x, self.dim, (self.stop - self.start + self.step - 1) // self.step)

    def axes(self, x: Type) -> AxisLabels:
        return _window_axes(x.ndim, self.dim, -self.start, self.step)

    def run(self, x: Tensor) -> Tensor:
        return x[self.index]

    def batch(self, x: Value) -> Value:
        return Slice(self.dim + 1, self.start, self.stop, self.step)(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return Pad(self.dim, self.start, self.stop, self.step, x.shape[self.dim])(cotangent)


@dataclass(frozen=True)
class Pad(DataMovement, LinearOp):
    """The transpose of `Slice`: pad axis `dim` to `length` with structural zeros.

    The operand lands at the positions `range(start, stop, step)`.
    """

    dim: int
    start: int
    stop: int
    step: int
    length: int

    @cached_property
    def window(self) -> Slice:
        return Slice(self.dim, self.start, self.stop, self.step)

    def infer(self, x: Type) -> Type:
        result = resized(x, self.dim, self.length)
        assert self.window.infer(result) == x, (x, self)
        return result

    def axes(self, x: Type) -> AxisLabels:
        return _window_axes(x.ndim, self.dim, self.start, self.step)

    def run(self, x: Tensor) -> Tensor:
        result = x.new_zeros((*x.shape[: self.dim], self.length, *x.shape[self.dim + 1 :]))
        result[self.window.index] = x
        return result

    def batch(self, x: Value) -> Value:
        return Pad(self.dim + 1, self.start, self.stop, self.step, self.length)(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return self.window(cotangent)


@dataclass(frozen=True)
class Update(DataMovement):
    """`base` with the positions `range(start, stop, step)` of axis `dim` replaced by `new`."""

    dim: int
    start: int
    stop: int
    step: int = 1

    @cached_property
    def window(self) -> Slice:
        return Slice(self.dim, self.start, self.stop, self.step)

    def infer(self, base: Type, new: Type) -> Type:
        assert self.window.infer(base) == new, (base, new, self)
        return base

    def axes(self, base: Type, new: Type) -> AxisLabels:
        (window,), (whole,), mixed, shifts = _window_axes(new.ndim, self.dim, self.start, self.step)
        return AxisLabels([whole, window], [whole], mixed, {**shifts, self.dim: (self.dim, 0)})

    def run(self, base: Tensor, new: Tensor) -> Tensor:
        result = base.clone(memory_format=torch.contiguous_format)
        result[self.window.index] = new
        return result

    def batch(self, base: Value, new: Value) -> Value:
        return Update(self.dim + 1, self.start, self.stop, self.step)(base, new)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(*[or_zeros(t, x.type) for t, x in zip(tangents, inputs)])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return [self(cotangents[0], zeros(type_of(inputs[1]))), self.window(cotangents[0])]


@dataclass(frozen=True)
class Concat(DataMovement):
    """The operands, concatenated along `dim`."""

    dim: int

    def infer(self, *pieces: Type) -> Type:
        assert all(resized(x, self.dim, 0) == resized(pieces[0], self.dim, 0) for x in pieces), (
            pieces
        )
        return resized(pieces[0], self.dim, sum(piece.shape[self.dim] for piece in pieces))

    def axes(self, *pieces: Type) -> AxisLabels:
        whole, own = range(pieces[0].ndim), [("piece", i) for i in range(len(pieces))]
        starts = itertools.accumulate((piece.shape[self.dim] for piece in pieces), initial=0)
        return AxisLabels(
            [relabelled(whole, self.dim, label) for label in own],
            [whole],
            {self.dim, *own},
            {label: (self.dim, start) for label, start in zip(own, starts)},
        )

    def run(self, *pieces: Tensor) -> Tensor:
        return torch.cat(pieces, self.dim)

    def batch(self, *pieces: Value) -> Value:
        return Concat(self.dim + 1)(*pieces)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        return self(*[or_zeros(t, x.type) for t, x in zip(tangents, inputs)])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return split(cotangents[0], self.dim, [type_of(x).shape[self.dim] for x in inputs])


def narrow(x: Value, dim: int, start: int, length: int) -> Value:
    return x if length == x.shape[dim] else Slice(dim % x.ndim, start, start + length)(x)


def select(x: Value, dim: int, index: int) -> Value:
    return reshape(narrow(x, dim, index, 1), without(x.shape, (dim % x.ndim,)))


def split(x: Value, dim: int, lengths: Sequence[int]) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, dim, start, length) for start, length in zip(starts, lengths)]


def concat(pieces: Sequence[Value], dim: int) -> Value:
    return pieces[0] if len(pieces) == 1 else Concat(dim % pieces[0].ndim)(*pieces)


def stack(pieces: Sequence[Value], dim: int) -> Value:
    dim %= pieces[0].ndim + 1
    shape = (*pieces[0].shape[:dim], 1, *pieces[0].shape[dim:])
    return concat([broadcast_new_dims(piece, shape, (dim,)) for piece in pieces], dim)
