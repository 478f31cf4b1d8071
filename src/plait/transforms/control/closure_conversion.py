"""The graphs of `switch`, `scan` and `while_loop`, put together from their traced bodies.

Each graph takes the Python floats of all bodies, the op's own operands, and the tensors that the
bodies close over. The floats and those tensors together are the closure.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from plait.ir import Graph, Type, Value, build_graph, inline
from plait.ir.memo import memoised
from plait.ops.constants import full
from plait.transforms.analysis import Flags, pick
from plait.transforms.control.scan import Scan
from plait.transforms.control.switch import Switch
from plait.transforms.control.while_loop import While
from plait.transforms.simplify import build_flat

STEPS = Type((), torch.int64, torch.device("cpu"))


class ClosedBody(NamedTuple):
    """A body. Its inputs are its arguments, and for the rest a selection from the closure."""

    graph: Graph
    is_argument: Flags
    closure: tuple[int, ...]
    numbers: int  # how many of those are Python floats

    @property
    def argument_types(self) -> list[Type]:
        return pick(self.graph.input_types, self.is_argument)

    def __call__(self, arguments: Sequence[Value], closure: Sequence[Value]) -> list[Value]:
        own, rest = iter(arguments), iter([closure[i] for i in self.closure])
        return inline(self.graph, [next(own if flag else rest) for flag in self.is_argument])

    def flat(self, closure: Sequence[Value]) -> Graph:
        """The body as a function of its arguments and the whole closure."""
        count = sum(self.is_argument)
        types = self.argument_types + [x.type for x in closure]
        return build_flat(lambda *values: self(values[:count], values[count:]), types)


def _assembled(
    parts: Sequence[ClosedBody], own: Sequence[Type], emit: Callable[..., Sequence[Value]]
) -> Graph:
    """The graph of `emit(own operands, closure)`."""
    types: dict[int, Type] = {}
    for part in parts:
        types.update(
            zip(part.closure, pick(part.graph.input_types, [not f for f in part.is_argument]))
        )
    closure = [types[i] for i in range(len(types))]
    start = sum(part.numbers for part in parts)
    end = start + len(own)
    return build_graph(
        lambda *values: emit(values[start:end], values[:start] + values[end:]),
        [*closure[:start], *own, *closure[start:]],
    )


@memoised
def switch_graph(branches: tuple[ClosedBody, ...], own: tuple[Type, ...]) -> Graph:
    """The own operands are the index, and the arguments of a branch."""

    def emit(operands: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        return Switch(tuple(part.flat(closure) for part in branches)).emit(*operands, *closure)

    return _assembled(branches, own, emit)


@memoised
def scan_graph(
    carries: int, length: int, reverse: bool, parts: tuple[ClosedBody], own: tuple[Type, ...]
) -> Graph:
    """The own operands are the first carries, and what is sliced."""
    (step,) = parts

    def emit(operands: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        scan = Scan(step.flat(closure), carries, len(own) - carries, length, reverse)
        return scan.with_history().emit(*operands, *closure)[: len(step.graph.outputs)]

    return _assembled(parts, own, emit)


@memoised
def while_graph(parts: tuple[ClosedBody, ClosedBody], own: tuple[Type, ...]) -> Graph:
    """The own operands are the first carries. Both parts take the step's number before them."""
    test, step = parts

    def next_state(goes_on: Value, steps: Value, *values: Value) -> list[Value]:
        closure = values[len(own) :]
        state = [steps + 1, *step([steps, *values[: len(own)]], closure)]
        return test(state, closure) + state

    def emit(carries: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        state = [full(STEPS, 0), *carries]
        state = test(state, closure) + state
        body = build_flat(next_state, [x.type for x in (*state, *closure)])
        return While(body, len(state), 0).emit(*state, *closure)[2:]

    return _assembled(parts, own, emit)
