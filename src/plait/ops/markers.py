"""Ops that return an operand unchanged and affect only derivatives, like `stop_gradient` in JAX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait.ir import Type, Value
from plait.ops.base import Primitive, Tangent
from plait.ops.constants import or_zeros
from plait.ops.pointwise import Elementwise


class Marker(Primitive):
    """An op whose results equal its first operands. It is dropped before a graph is compiled."""

    is_view = True


@dataclass(frozen=True)
class Detach(Marker, Elementwise):
    """Stops derivatives in both forward and reverse mode."""

    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        return x.detach()

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        return None


@dataclass(frozen=True)
class NoGrad(Detach):
    """Stops derivatives in reverse mode only. It marks a value read under `torch.no_grad()`."""

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        return self(*tangents)

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> None:
        return None


@dataclass(frozen=True)
class NoTangent(Marker, Elementwise):
    """Stops derivatives in forward mode only. It marks a value read while that mode is disabled."""

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        return x

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        return None

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return tangents[0]


@dataclass(frozen=True)
class Overwrite(Marker, Elementwise):
    """An in-place write that autograd does not record: the value of `new`, the gradient of `old`.

    A write through a `detached` alias leaves the tangent alone. A write under `no_grad` also
    overwrites the tangent, and autograd does not record that either.
    """

    detached: bool

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, new: Type, old: Type) -> Type:
        assert new == old, (new, old)
        return new

    def run(self, new: Tensor, old: Tensor) -> Tensor:
        return new

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        if self.detached:
            return tangents[1]
        return self(*[or_zeros(t, outputs[0].type) for t in tangents])

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return tangents[1]
