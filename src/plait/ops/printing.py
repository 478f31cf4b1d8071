"""The op behind `debug.print`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from plait import _torch
from plait.ir import Graph, Type, Value
from plait.ir.memo import memoised
from plait.ir.threads import Local
from plait.ops.base import Primitive
from plait.ops.constants import Iota
from plait.ops.layout import broadcast_in_dim, repeat_in_front


class _Output(Local):
    held: list[str] | None = None


_output = _Output()


@contextlib.contextmanager
def holding_output() -> Iterator[list[str]]:
    """Collect the lines that graphs print on this thread, instead of printing them."""
    outer, _output.held = _output.held, (lines := list[str]())
    try:
        yield lines
    finally:
        _output.held = outer


def write(lines: Sequence[str]) -> None:
    """Print `lines`, or add them to those that are being held."""
    if _output.held is not None:
        _output.held += lines
    elif lines:
        print(*lines, sep="\n", flush=True)


@dataclass(frozen=True)
class LineFormat:
    """A line of text with a gap for each of some tensors."""

    texts: tuple[str, ...]  # before, between and after the gaps
    specs: tuple[str, ...]  # each gap's replacement field, such as `{:.3f}`

    def fill(self, tensors: Sequence[Tensor]) -> str:
        """Return the line. A tensor with one element is formatted as a number."""
        values = [x.item() if x.numel() == 1 and not x.is_meta else x.detach() for x in tensors]
        parts = [spec.format(x) + text for spec, x, text in zip(self.specs, values, self.texts[1:])]
        return self.texts[0] + "".join(parts)


@dataclass(frozen=True)
class Print(Primitive):
    """Print a line for each example. It has no result.

    The operands are a tensor for each gap of the template, and then the example's position in each
    enclosing `vmap`. All have the same `batch_axes` leading axes. Padding and masked branches fill
    rows with copies of another example's operands. Those repeat its positions, and are skipped.
    """

    template: LineFormat = field(repr=False)
    serial: tuple[int, ...] = field(repr=False)  # keeps equal statements from being merged
    is_awaited: bool = field(default=False, repr=False)  # whether it is in a derivative rule
    batch_axes: int = 0

    is_visible = True

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, *inputs: Type) -> list[Type]:
        return []

    def run(self, *inputs: Tensor) -> tuple[()]:
        if _torch.are_values_hidden() or any(x.is_meta for x in inputs[len(self.template.specs) :]):
            return ()
        count, axes = len(self.template.specs), self.batch_axes
        size = math.prod(inputs[0].shape[:axes]) if axes else 1
        rows = [x.reshape(size, *x.shape[axes:]) for x in inputs]
        examples: dict[tuple[int, ...], int] = {}
        for row, *positions in zip(range(size), *[x.tolist() for x in rows[count:]]):
            examples.setdefault(tuple(positions), row)
        chosen = [examples[key] for key in sorted(examples)]
        write([self.template.fill([x[row] for x in rows[:count]]) for row in chosen])
        return ()

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        operands = [x if flag else repeat_in_front(x, size) for x, flag in zip(inputs, batched)]
        if not any(batched[len(self.template.specs) :]):
            # The batch is not the user's. It holds a Jacobian's rows, for example.
            first = operands[0]
            positions = Iota(size, first.type.device)()
            operands.append(broadcast_in_dim(positions, first.shape[: self.batch_axes + 1], (0,)))
        return replace(self, batch_axes=self.batch_axes + 1).emit(*operands)


@memoised
def prints(graph: Graph) -> bool:
    """Return whether `graph` or one of its subgraphs has a `Print`."""
    ops = [node.op for node in graph.nodes] if graph.has_effects else []
    return any(isinstance(op, Print) or any(map(prints, op.subgraphs)) for op in ops)
