"""Convolution, and its transposes with respect to the signal and to the kernel.

A convolution relates three tensors: the signal (input), the kernel (weight) and the response
(output). Each of the three ops is bilinear and computes one of them from the other two, so one
class covers them all and is closed under differentiation. The layouts are PyTorch's.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from plait.ir import Shape, Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Groups, Tangent, is_linear
from plait.ops.constants import zeros
from plait.ops.contraction import contract
from plait.ops.layout import move_axis, reshape
from plait.ops.pointwise import add_all
from plait.ops.precision import AMBIENT, FlagValues, ReadsFlags, layer_flags, with_flags
from plait.ops.slicing import select, stack
from plait.ops.windows import Window

# The most weights in one group for `decompose`. With more, ATen's kernel runs near peak speed.
_MOST_WEIGHTS = 2**14


class Role(enum.IntEnum):
    """Which of a convolution's three tensors a value is."""

    SIGNAL = 0
    KERNEL = 1
    RESPONSE = 2


# The labels that are flattened into each of a tensor's two leading axes. "ins" and "outs" are the
# input and output channels of one group. The spatial axes follow.
_AXES = {
    Role.SIGNAL: (("examples",), ("groups", "ins")),
    Role.KERNEL: (("groups", "outs"), ("ins",)),
    Role.RESPONSE: (("examples",), ("groups", "outs")),
}


def _labels(role: Role) -> list[str]:
    return [label for axis in _AXES[role] for label in axis]


@dataclass(frozen=True)
class Convolve(ReadsFlags):
    """Compute the tensor with the role `result`, of `shape`, from the other two.

    The operands are real, and come in the order of `Role`.
    """

    result: Role
    shape: Shape
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    precision: FlagValues = field(default=AMBIENT, repr=False)

    @property
    def operands(self) -> list[Role]:
        return [role for role in Role if role != self.result]

    def infer(self, a: Type, b: Type) -> Type:
        assert a.dtype == b.dtype and a.ndim == b.ndim == len(self.shape), (a, b, self)
        return a.with_shape(self.shape)

    def axes(self, a: Type, b: Type) -> AxisLabels:
        labels = {role: [(role, dim) for dim in range(a.ndim)] for role in Role}
        labels[Role.RESPONSE][0] = examples = labels[Role.SIGNAL][0]
        mixed = {label for own in labels.values() for label in own} - {examples}
        return AxisLabels([labels[role] for role in self.operands], [labels[self.result]], mixed)

    def linear_in(self, a: Type, b: Type) -> Groups:
        return (0,), (1,)

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def flops(self, a: Type, b: Type) -> int:
        shapes = {self.result: self.shape, **dict(zip(self.operands, (a.shape, b.shape)))}
        return 2 * math.prod(shapes[Role.RESPONSE]) * math.prod(shapes[Role.KERNEL][1:])

    def flags(self, a: Type, b: Type) -> tuple[str, ...]:  # type: ignore[override]
        return layer_flags(a)

    def run(self, a: Tensor, b: Tensor) -> Tensor:
        return with_flags(self.overrides(a, b), self._convolve, a, b)

    def _convolve(self, a: Tensor, b: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation
        no_output_padding = [0] * len(self.stride)
        if self.result is Role.RESPONSE:
            return torch.convolution(a, b, None, *window, False, no_output_padding, self.groups)
        if self.result is Role.SIGNAL:
            sides = zip(self.shape[2:], a.shape[2:], *window)
            output_padding = [
                (n + 2 * pad - gap * (k - 1) - 1) % step for n, k, step, pad, gap in sides
            ]
            return torch.convolution(b, a, None, *window, True, output_padding, self.groups)
        kernel = a.new_empty(self.shape)  # only its shape is read
        return torch.ops.aten.convolution_backward.default(
            b, a, kernel, None, *window, False, no_output_padding, self.groups, (False, True, False)
        )[1]

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Value:
        """Fold the batch axis into an axis of the convolution.

        It takes the one label that the result and the batched operands have, and an unbatched
        operand lacks. For the response, that is the examples if only the signal is batched, the
        output channels if only the kernel is, and the groups if both are.
        """
        if size == 0:
            return zeros(inputs[0].type.with_shape((0, *self.shape)))
        (label,) = [
            label
            for label in _labels(self.result)
            if all((label in _labels(role)) == flag for role, flag in zip(self.operands, batched))
        ]
        folded = [
            self._fold_batch(x, role, label) if flag else x
            for x, role, flag in zip(inputs, self.operands, batched)
        ]
        groups = self.groups * size if label == "groups" else self.groups
        op = replace(self, shape=_folded_shape(self.shape, self.result, label, size), groups=groups)
        split_shape, at = (
            self._split_groups(self.shape, self.result),
            _labels(self.result).index(label),
        )
        result = reshape(op(*folded), (*split_shape[:at], size, *split_shape[at:]))
        return reshape(move_axis(result, at, 0), (size, *self.shape))

    def _split_groups(self, shape: Shape, role: Role) -> Shape:
        """Return `shape` with its grouped axis split into `(groups, channels per group)`."""
        at = _labels(role).index("groups")
        return (*shape[:at], self.groups, shape[at] // self.groups, *shape[at + 1 :])

    def _fold_batch(self, x: Value, role: Role, label: str) -> Value:
        """Return `x` with its batch axis merged into `label`, as the more significant part."""
        size, shape = x.shape[0], x.shape[1:]
        x = move_axis(
            reshape(x, (size, *self._split_groups(shape, role))), 0, _labels(role).index(label)
        )
        return reshape(x, _folded_shape(shape, role, label, size))

    def decompose(self, a: Value, b: Value) -> Any:
        """Rewrite a small convolution as a contraction over the window's taps (im2col)."""
        shapes = {self.result: self.shape} | {r: x.shape for r, x in zip(self.operands, (a, b))}
        signal, kernel, response = (shapes[role] for role in Role)
        settings = self.stride, self.padding, self.dilation
        window = Window(signal[2:], response[2:], kernel[2:], *settings)
        if not window.is_small(kernel[1]) or math.prod(kernel) > _MOST_WEIGHTS * self.groups:
            return NotImplemented
        space = list(range(len(self.stride)))
        ends: dict[Role, list[Any]]
        ends = {Role.SIGNAL: ["taps", *space], Role.KERNEL: ["taps"], Role.RESPONSE: space}
        labels = {role: [*_labels(role), *ends[role]] for role in Role}

        def arranged(x: Value, role: Role) -> Value:
            x = reshape(x, self._split_groups(x.shape, role))
            if role is Role.KERNEL:
                return reshape(x, (*x.shape[:3], math.prod(window.size)))
            return stack(window.taps(x), 3) if role is Role.SIGNAL else x

        first, second = self.operands
        a, b = arranged(a, first), arranged(b, second)
        y = contract(a, labels[first], b, labels[second], labels[self.result])
        if self.result is Role.SIGNAL:
            y = window.overlaid([select(y, 3, tap) for tap in range(y.shape[3])])
        return reshape(y, self.shape)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        (a, b), (da, db) = inputs, tangents
        return add_all([da and self(da, b), db and self(a, db)])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        known = {**dict(zip(self.operands, inputs)), self.result: cotangents[0]}
        op = replace(self, precision=self.backward_precision)
        return [
            op.solve_for(role, x.shape, known) if is_linear(x) else None
            for role, x in zip(self.operands, inputs)
        ]

    def solve_for(self, role: Role, shape: Shape, known: dict[Role, Value]) -> Value:
        """Return this convolution's tensor with `role` and `shape`, from the two in `known`."""
        op = replace(self, result=role, shape=shape)
        return op(*[known[other] for other in op.operands])


def _folded_shape(shape: Shape, role: Role, label: str, size: int) -> Shape:
    """Return `shape` with the axis that holds `label` made `size` times as long."""
    at = 0 if label in _AXES[role][0] else 1
    return (*shape[:at], shape[at] * size, *shape[at + 1 :])
