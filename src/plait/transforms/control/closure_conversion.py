"""Closure conversion: the graphs of `switch`, `scan` and `while_loop`, from their traced bodies.

The inputs of each graph are the Python floats that the bodies use, the op's explicit operands, and
the tensors that the bodies close over. The floats and those tensors together are the *closure*.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from plait.ir import Flags, Graph, Type, Value, build_graph, inline
from plait.ir.memo import memoised
from plait.ops.constants import full
from plait.transforms.analysis import pick
from plait.transforms.control.scan import Scan
from plait.transforms.control.switch import Switch
from plait.transforms.control.while_loop import While
from plait.transforms.simplify import build_flat

STEPS = Type((), torch.int64, torch.device("cpu"))  # of a while loop's step counter


class ClosedBody(NamedTuple):
    """A traced body, whose inputs are its arguments and some values of the closure.

    `is_argument` flags the arguments. `closure` gives each other input's position in the closure.
    """

    graph: Graph
    is_argument: Flags
    closure: tuple[int, ...]
    numbers: int  # how many of its closure values are Python floats

    @property
    def argument_types(self) -> list[Type]:
        return pick(self.graph.input_types, self.is_argument)

    def __call__(self, arguments: Sequence[Value], closure: Sequence[Value]) -> list[Value]:
        remaining, rest = iter(arguments), iter([closure[i] for i in self.closure])
        return inline(self.graph, [next(remaining if flag else rest) for flag in self.is_argument])

    def flat(self, closure: Sequence[Value]) -> Graph:
        """Return the body as a flat graph of `(*arguments, *whole closure)`."""
        count = sum(self.is_argument)
        types = self.argument_types + [x.type for x in closure]
        return build_flat(lambda *values: self(values[:count], values[count:]), types)


def with_closure(
    bodies: Sequence[ClosedBody],
    operand_types: Sequence[Type],
    emit: Callable[..., Sequence[Value]],
) -> Graph:
    """Return the graph of `emit(operands, closure)`, with the inputs in this module's order."""
    types: dict[int, Type] = {}
    for traced in bodies:
        types.update(
            zip(traced.closure, pick(traced.graph.input_types, [not f for f in traced.is_argument]))
        )
    closure = [types[i] for i in range(len(types))]
    start = sum(traced.numbers for traced in bodies)
    end = start + len(operand_types)
    return build_graph(
        lambda *values: emit(values[start:end], values[:start] + values[end:]),
        [*closure[:start], *operand_types, *closure[start:]],
    )


@memoised
def switch_graph(branches: tuple[ClosedBody, ...], operand_types: tuple[Type, ...]) -> Graph:
    """Return the graph of a `switch`. Its operands are the index and the branches' arguments."""

    def emit(operands: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        return Switch(tuple(traced.flat(closure) for traced in branches)).emit(*operands, *closure)

    return with_closure(branches, operand_types, emit)


@memoised
def scan_graph(
    carries: int,
    length: int,
    reverse: bool,
    bodies: tuple[ClosedBody],
    operand_types: tuple[Type, ...],
) -> Graph:
    """Return the graph of a `scan`. Its operands are the initial carries and the scanned inputs."""
    (step,) = bodies

    def emit(operands: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        scan = Scan(step.flat(closure), carries, len(operand_types) - carries, length, reverse)
        return scan.with_history().emit(*operands, *closure)[: len(step.graph.outputs)]

    return with_closure(bodies, operand_types, emit)


@memoised
def while_graph(bodies: tuple[ClosedBody, ClosedBody], operand_types: tuple[Type, ...]) -> Graph:
    """Return the graph of a `while_loop`. Its operands are the initial carries.

    `bodies` are the condition and the step. Both take `(step number, *carries)`.
    """
    condition, step = bodies

    def next_state(predicate: Value, steps: Value, *values: Value) -> list[Value]:
        closure = values[len(operand_types) :]
        state = [steps + 1, *step([steps, *values[: len(operand_types)]], closure)]
        return condition(state, closure) + state

    def emit(carries: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        state = [full(STEPS, 0), *carries]
        state = condition(state, closure) + state
        body = build_flat(next_state, [x.type for x in (*state, *closure)])
        return While(body, len(state), 0).emit(*state, *closure)[2:]

    return with_closure(bodies, operand_types, emit)
