"""The op that gives a symbolic size its value from a tensor's data."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait.ir import Type, Value, located
from plait.ir.sizes import ShapeEnv
from plait.ops.base import Primitive


@dataclass(frozen=True)
class BindSize(Primitive):
    """Binds symbol `index` to its operand, an integer with no axes, and checks its guards.

    No op before it may use the symbol. `transforms.size_stages` cuts a graph at each of these, and
    does the binding. Where a graph only repeats a call that has run, the symbol is bound already.
    """

    index: int
    size: Any  # the symbol, or what the guards say that it equals
    env: ShapeEnv = field(repr=False)

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, count: Type) -> list[Type]:
        return []

    def run(self, count: Tensor) -> tuple[()]:
        return ()

    def batch(self, count: Value) -> Any:
        # Only under `torch.export`, where tracing cannot compare the examples' values.
        problem = "vmap: dynamic shape. The data decides a size, which may differ between examples."
        raise RuntimeError(located(problem, "Keep the size fixed, with torch.where."))
