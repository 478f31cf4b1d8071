"""Runtime checks: ops that have no result, and raise if their operand's values are wrong."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait._torch import aten_operator, check_linalg_info, dispatch_mode_count
from plait.ir import Source, Type, Value
from plait.ir.threads import Local
from plait.ops.axes import AxisLabels
from plait.ops.base import Primitive
from plait.ops.printing import holding_output, write


class Check(Primitive):
    """An op that tests every element of its operand. Batching therefore leaves it unchanged."""

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, *inputs: Type) -> list[Type]:
        return []

    def axes(self, x: Type) -> AxisLabels:
        return AxisLabels([range(x.ndim)], [])

    def batch(self, *inputs: Value) -> Any:
        return self.emit(*inputs)


@dataclass(frozen=True)
class CheckInfo(Check):
    """Raise PyTorch's `LinAlgError`, naming `function`, if a LAPACK `info` code is not zero."""

    function: str

    def run(self, info: Tensor) -> tuple[()]:
        check_linalg_info(info, self.function, is_matrix=info.ndim == 0)
        return ()


@dataclass(frozen=True)
class CheckIndex(Check):
    """Raise `IndexError` on a negative index, for operators that do not count from the end."""

    function: str

    def run(self, index: Tensor) -> tuple[()]:
        if dispatch_mode_count():  # `make_fx` can record an assertion, but not an `if`
            return Require(f"{self.function}: index is out of bounds").run(index >= 0)
        if index.numel() and not index.is_meta and (lowest := int(index.min())) < 0:
            raise IndexError(f"{self.function}: index {lowest} is out of bounds")
        return ()


@dataclass(frozen=True)
class CheckBounds(Check):
    """Raise `IndexError` unless `-length <= index < length`.

    Gathers and scatters check this too, but are removed if nothing reads their results.
    """

    length: int

    def run(self, index: Tensor) -> tuple[()]:
        if dispatch_mode_count() or not index.is_cpu:  # reading a value would wait for the device
            is_inside = (index >= -self.length) & (index < self.length)
            return Require(f"index is out of bounds for size {self.length}").run(is_inside)
        for end in map(int, index.aminmax()) if index.numel() else ():
            if not -self.length <= end < self.length:
                raise IndexError(f"index {end} is out of bounds for size {self.length}")
        return ()


@dataclass(frozen=True)
class Require(Check):
    """Raise a `RuntimeError` unless `holds` is true everywhere."""

    message: str

    def run(self, holds: Tensor) -> tuple[()]:
        aten_operator("_assert_async.msg")(holds.all(), self.message)
        return ()


class RequireOfCotangent(Require):
    """A `Require` inside a backward formula. It stays in the derivative's graph."""

    is_awaited = True


class GuardMiss(Exception):
    """A value that Python read during tracing has changed, so the graph does not apply."""


class _Guarding(Local):
    is_on = False


_guarding = _Guarding()


@contextlib.contextmanager
def guarding() -> Iterator[None]:
    """Enable `Guard` checks on this thread.

    They are off in the run that follows tracing, where only rounding could make one fail. If the
    block raises, the call will be made again, so what it printed is dropped.
    """
    was_on, _guarding.is_on = _guarding.is_on, True
    try:
        with holding_output() as lines:
            yield
    finally:
        _guarding.is_on = was_on
    write(lines)


@dataclass(frozen=True)
class Guard(Check):
    """Inside `guarding()`, raise `GuardMiss` unless `holds` is true everywhere."""

    source: Source | None = field(default=None, repr=False)  # the line that read the value

    def run(self, holds: Tensor) -> tuple[()]:
        if _guarding.is_on and not holds.all():
            raise GuardMiss(self.source)
        return ()
