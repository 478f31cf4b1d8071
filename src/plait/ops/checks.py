"""Runtime checks: ops that have no result, and raise if their operand's values are wrong."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait._torch import are_values_hidden, aten_operator, check_linalg_info, is_capturing
from plait.ir import Node, Source, Type, Value
from plait.ir.threads import Local
from plait.ops.axes import AxisLabels
from plait.ops.base import Primitive
from plait.ops.printing import holding_output, write

_assert_async = aten_operator("_assert_async.msg")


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


class Assertion(Check):
    """A check that a GPU can make by itself, with a device-side assert.

    That does not wait for the device, but a failure ends the CUDA context. So each check does what
    eager code does for the same mistake: if that raises in Python, the check `waits`, and raises.
    """

    waits = False

    @property
    def problem(self) -> str:
        """The text of the assertion."""
        raise NotImplementedError

    def holds(self, x: Tensor) -> Tensor:
        """Return a mask of the elements that pass."""
        raise NotImplementedError

    def check_on_host(self, x: Tensor) -> None:
        """Read `x`, and raise if an element fails."""
        raise NotImplementedError

    def run(self, x: Tensor) -> tuple[()]:
        is_readable = x.is_cpu or (self.waits and not x.is_meta and not is_capturing())
        if is_readable and not are_values_hidden():  # `make_fx` cannot record an `if`
            self.check_on_host(x)
        else:
            holds = self.holds(x)
            _assert_async(holds.all() if holds.ndim else holds, self.problem)
        return ()


def is_device_assertion(node: Node) -> bool:
    """Return whether `node` is a check that runs on a device, and that the host never reads."""
    op = node.op
    return isinstance(op, Assertion) and not op.waits and node.inputs[0].type.device.type != "cpu"


@dataclass(frozen=True)
class CheckIndex(Assertion):
    """Raise `IndexError` on a negative index, for operators that do not count from the end."""

    function: str

    @property
    def problem(self) -> str:
        return f"{self.function}: index is out of bounds"

    def holds(self, index: Tensor) -> Tensor:
        return index >= 0

    def check_on_host(self, index: Tensor) -> None:
        if index.numel() and (lowest := int(index.min())) < 0:
            raise IndexError(f"{self.function}: index {lowest} is out of bounds")


@dataclass(frozen=True)
class CheckBounds(Assertion):
    """Raise `IndexError` unless `-length <= index < length`.

    Gathers and scatters check this too, but are removed if nothing reads their results.
    """

    length: int
    waits: bool = field(default=False, repr=False)

    @property
    def problem(self) -> str:
        return f"index is out of bounds for size {self.length}"

    def holds(self, index: Tensor) -> Tensor:
        return (index >= -self.length) & (index < self.length)

    def check_on_host(self, index: Tensor) -> None:
        for end in map(int, index.aminmax()) if index.numel() else ():
            if not -self.length <= end < self.length:
                raise IndexError(f"index {end} is out of bounds for size {self.length}")


@dataclass(frozen=True)
class Require(Assertion):
    """Raise a `RuntimeError` unless `holds` is true everywhere."""

    message: str
    waits: bool = field(default=True, repr=False)

    @property
    def problem(self) -> str:
        return self.message

    def holds(self, holds: Tensor) -> Tensor:
        return holds

    def check_on_host(self, holds: Tensor) -> None:
        _assert_async(holds.all().cpu(), self.message)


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
