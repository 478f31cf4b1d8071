"""`StencilIR`: one pass over a grid, in place of a `KernelIR`.

At each point of the grid it loads elements, computes on them, and writes elements. Rolls, slices,
pads and concatenations are no instructions: they are in the positions that the loads read. Like a
`KernelIR`, it is a key of the kernel caches.
"""

import math
from typing import Any, NamedTuple

from plait.backends.native.kernel_ir import ElementType

# Rows longer than this are cut into pieces, so that a grid with few rows can use all threads.
PIECE = 4096


class Run(NamedTuple):
    """For `start <= i < stop`, the position `base + step * i`."""

    start: int
    stop: int
    base: int
    step: int


class Positions(NamedTuple):
    """A position for each index along one `axis` of the grid, as runs in increasing order.

    Where there is no run, nothing uses the element.
    """

    axis: int
    runs: tuple[Run, ...]

    @staticmethod
    def of(axis: int, runs: list[Run]) -> "Positions":
        """Return the positions with adjacent runs joined, so that equal ones compare equal."""
        joined: list[Run] = []
        for run in sorted(runs):
            if run.stop - run.start == 1:
                run = run._replace(base=run.base + (run.step - 1) * run.start, step=1)
            if joined and joined[-1].stop == run.start and joined[-1][2:] == run[2:]:
                run = run._replace(start=joined.pop().start)
            joined.append(run)
        return Positions(axis, tuple(joined))

    def mapped(self, offset: int, factor: int = 1) -> "Positions":
        """Return `offset + factor * position`."""
        runs = [Run(a, b, offset + factor * base, factor * step) for a, b, base, step in self.runs]
        return Positions.of(self.axis, runs)

    def within(self, low: int, high: int) -> "Positions":
        """Return only the positions from `low` up to `high`."""
        runs = []
        for start, stop, base, step in self.runs:
            if step:
                first, last = (low, high - 1)[:: 1 if step > 0 else -1]
                start, stop = (
                    max(start, -((base - first) // step)),
                    min(stop, (last - base) // step + 1),
                )
            if start < stop and low <= base + step * start < high:
                runs.append(Run(start, stop, base, step))
        return Positions.of(self.axis, runs)


class Element(NamedTuple):
    """An element of a tensor: `offset` plus the `terms`, which are for different axes."""

    tensor: int  # among the inputs, or for a write among the outputs
    offset: int
    terms: tuple[Positions, ...]


class Operation(NamedTuple):
    """A value at each point of the grid. Its `operands` are the numbers of earlier operations.

    | `kind` | `data` | Value |
    |---|---|---|
    | "load" | An `Element` | That element |
    | "literal" | A number's `repr` | That number |
    | "zero" | | A structural zero |
    | "position" | `Positions` | The position, as int64 |
    | "covers" | `Positions` | Whether there is a position |
    | "sum" | | The sum of the operands |
    | "cast" | | The operand in `dtype` |
    | "power" | The exponent | That power of the operand |
    | "function" | A name in `scalarize/elementary.py` | That function of the operands |
    """

    kind: str
    data: Any
    operands: tuple[int, ...]
    dtype: ElementType


class Write(NamedTuple):
    """Store an operation's value at each point, or store its reduction over the grid."""

    operation: int
    element: Element
    reduction: str  # "sum", "maximum", "minimum", or empty


class StencilIR(NamedTuple):
    """The grid's shape, how many inputs the kernel has, and what it does at each point."""

    shape: tuple[int, ...]
    inputs: int
    operations: tuple[Operation, ...]
    writes: tuple[Write, ...]

    @property
    def pieces(self) -> int:
        """Into how many pieces each row is cut."""
        return -(-self.shape[-1] // PIECE)

    def may_overwrite(self, input: int, output: int) -> bool:
        """Return whether each point reads only elements of `input` that it writes in `output`."""
        own = [x for x in self.writes if x.element.tensor == output and not x.reduction]
        loads = [x.data for x in self.operations if x.kind == "load" and x.data.tensor == input]
        return bool(own) and {x[1:] for x in loads} <= {x.element[1:] for x in own}

    @property
    def batch(self) -> int:
        """The number of pieces of rows, which is what threads divide."""
        return math.prod(self.shape[:-1]) * self.pieces
