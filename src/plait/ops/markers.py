"""Ops that return an operand unchanged and affect only derivatives, like `stop_gradient` in JAX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait.ir import Type, Value
from plait.ops.base import Primitive, Tangent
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

    Forward mode takes the tangent of `new` for a write under `no_grad`, and that of `old` for a
    write through a `detached` alias.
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
        return tangents[1] if self.detached else tangents[0]

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return tangents[1]
