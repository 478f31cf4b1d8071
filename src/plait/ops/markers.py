"""Ops that compute nothing, and only steer derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait.ir import Type, Value
from plait.ops.base import Primitive, Tangent
from plait.ops.pointwise import Elementwise


class Marker(Primitive):
    """An op whose results are its first inputs. Code that needs only values drops it."""

    is_view = True


@dataclass(frozen=True)
class Detach(Marker, Elementwise):
    """A constant, in both modes."""

    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        return x.detach()

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        return None


@dataclass(frozen=True)
class NoGrad(Detach):
    """A value read under `torch.no_grad()`: a constant for reverse mode only."""

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        return self(*tangents)

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> None:
        return None


@dataclass(frozen=True)
class NoTangent(Marker, Elementwise):
    """A value read while forward mode is switched off: a constant for forward mode only."""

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
    """A write that autograd does not see: the value of `new` with the history of `old`.

    Forward mode does see a write under `no_grad`, but not one that is `detached`.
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
