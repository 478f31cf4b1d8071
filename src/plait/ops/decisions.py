"""The ops with which the traces of a split batch are joined into one graph."""

from dataclasses import dataclass

from torch import Tensor

from plait.ir import Source, Type
from plait.ops.axes import AxisLabels
from plait.ops.checks import Check, Guard
from plait.ops.markers import Marker


@dataclass(frozen=True)
class Decided(Marker, Check):
    """Marks the batched value that Python read as decision `number` of a path through a `vmap`.

    `depth` is how many `vmap`s are nested there.
    """

    depth: int
    number: int

    def run(self, value: Tensor) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class GuardAny(Check):
    """Like `Guard`, but `holds` need only be true somewhere, such as for one example of a batch."""

    source: Source | None

    def axes(self, holds: Type) -> AxisLabels:
        return AxisLabels([range(holds.ndim)], [], mixed=range(holds.ndim))

    def run(self, holds: Tensor) -> tuple[()]:
        return Guard(self.source).run(holds.any())
