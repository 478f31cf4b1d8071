"""The NaN checks of PyTorch's anomaly mode, as ops in the graph of a backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait import _torch
from plait.ir import Source, Type, Value, located
from plait.ops.base import Groups, Tangent
from plait.ops.checks import Check
from plait.ops.markers import Marker
from plait.ops.pointwise import Elementwise

ADVICE = "If torch.where masks the result, mask the operand too."


class NanError(RuntimeError):
    """Anomaly mode has found a NaN, and blames the line `source`."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message)
        self.source = source


@dataclass(frozen=True)
class CheckCotangent(Check):
    """Raise if a cotangent has a NaN, provided that anomaly mode is on when this runs.

    With `always` it need not be on. That is for a `with` block inside a traced function, which has
    ended before the graph runs.
    """

    source: Source | None  # the line whose backward computed the cotangent
    always: bool = False

    is_awaited = True

    def run(self, cotangent: Tensor) -> tuple[()]:
        has_values = not (cotangent.is_meta or _torch.are_values_hidden())
        if has_values and (self.always or _torch.detects_nan()) and cotangent.isnan().any():
            problem = "Anomaly mode: the backward pass of this line returned nan values."
            raise NanError(located(problem, ADVICE, self.source), self.source)
        return ()


@dataclass(frozen=True)
class Watched(Marker, Elementwise):
    """Marks an operand of an operator. Reverse mode applies `check` to the operand's cotangent."""

    check: CheckCotangent

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, x: Type) -> Type:
        return x

    def linear_in(self, x: Type) -> Groups:
        return ((0,),)

    def run(self, x: Tensor) -> Tensor:
        return x

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        return self(*tangents)

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        self.check.emit(*cotangents)
        return cotangents


def checked_for_nan(gradient: Tensor) -> Tensor:
    """Return `gradient`, but in anomaly mode raise if it is a real tensor with a NaN.

    This is for a backward pass whose function was traced before the mode was switched on.
    """
    if _torch.detects_nan() and not _torch.dispatch_mode_count():
        CheckCotangent(None).run(gradient)
    return gradient
