"""Loops whose trip count depends on the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from plait.ir import Flags, Graph, Type, Value
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.base import Backend, Runner, Tangent
from plait.ops.constants import Iota
from plait.transforms.analysis import outputs_depending_on, outputs_with_tangent, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.control.base import (
    Control,
    Trimmed,
    derivatives_only,
    graph_may_raise,
    present,
    simplified_body,
    trim,
)
from plait.transforms.control.scan import Recurrence, Scan, own_copies
from plait.transforms.control.switch import Switch
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.inputs_outputs import with_own_outputs
from plait.transforms.simplify import build_flat


@dataclass(frozen=True)
class While(Recurrence):
    """A loop that runs while any element of its first carry, the predicate, is true.

    It has no slices. The second carry counts the steps, which the VJP needs.

    Under a `vmap` whose examples may differ in their trip counts, both carries get a batch axis.
    The body is then a `MappedSwitch` on the predicate, which leaves finished examples unchanged.
    """

    is_finite: bool = field(default=False, repr=False)  # whether it ends for any inputs

    def may_raise(self, *inputs: Type) -> bool:
        return not self.is_finite or graph_may_raise(self.body)

    def infer(self, *inputs: Type) -> list[Type]:
        assert list(inputs) == self.body.input_types, inputs
        return self.body.output_types

    @property
    def is_masked(self) -> bool:
        """Whether each example has its own predicate."""
        return self.body.inputs[0].ndim > 0

    def bind(self, backend: Backend) -> Callable[..., list[Tensor]]:
        prepare, step = map(backend, self.hoist_invariants())
        should_continue = torch.any if self.is_masked else bool

        def run(*inputs: Tensor) -> list[Tensor]:
            carries, _, constants = self.grouped(inputs)
            if should_continue(carries[0]):
                constants = prepare(*constants)
                while should_continue((carries := step(*carries, *constants))[0]):
                    pass
            return own_copies(carries)

        return run

    def step_if(self, predicate: Value, *inputs: Value) -> Sequence[Value]:
        """Emit the carries after one step if `predicate` is true, and unchanged if it is not."""
        identity = Graph(self.body.inputs, (), self.body.inputs[: self.carries])
        return Switch((identity, self.body)).emit(predicate, *inputs)

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        loop = self
        if not self.is_masked and self.propagate_flags(tuple(batched), outputs_depending_on)[0][0]:
            body = build_flat(lambda *xs: self.step_if(xs[0], *xs), self.body.input_types)
            loop = replace(self, body=body)
        return Recurrence.batch_some(loop, inputs, batched, size)

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        steps = outputs[1]
        replay = Replay(self, steps.type, _as_scan(self, steps.type, 2))
        return replay.vjp([steps, *inputs], outputs, cotangents, [False, *wanted])[1:]

    def trimmed(self, needed: Flags) -> Trimmed:
        return super().trimmed((True, *needed[1:]))


@dataclass(frozen=True)
class Replay(Control):
    """Reruns `loop` as a scan, transformed by `passes`. It gives a `While` its reverse mode.

    Reverse mode stores each step's carries, and graphs have static shapes, so it needs a trip count
    that is known only at run time. The first input is that count, of type `steps`. When the op
    runs, it builds and caches a scan that is long enough, and applies `passes` to it. Transforming
    the op only appends to `passes`, which supports derivatives of every order and any nesting.
    """

    loop: While = field(repr=False)
    steps: Type = field(repr=False)
    sample: Graph = field(compare=False)  # the graph of length 2. All lengths have its types.
    # Each is `(graph_pass, *arguments)`, and is applied as `graph_pass(graph, *arguments)`.
    passes: tuple[tuple[Any, ...], ...] = field(default=(), repr=False)

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.sample,)

    @property
    def has_effects(self) -> bool:
        return False  # the primal loop has already run them

    @property
    def modes_agree(self) -> bool:
        return False  # `passes` may differentiate in either mode

    def infer(self, *inputs: Type) -> list[Type]:
        return self.sample.output_types

    def then(self, graph_pass: Callable[..., Graph], *arguments: Any) -> "Replay":
        """Return this op with `graph_pass(graph, *arguments)` appended to its passes."""
        sample = graph_pass(self.sample, *arguments)
        return replace(self, sample=sample, passes=(*self.passes, (graph_pass, *arguments)))

    def as_scan(self, length: Any) -> Graph:
        """Return the op as a graph for a back end, valid for trip counts of at most `length`."""
        graph = _as_scan(self.loop, self.steps, length)
        for graph_pass, *arguments in self.passes:
            graph = graph_pass(graph, *arguments)
        return with_own_outputs(simplified_body(graph))

    def bind(self, backend: Backend) -> Callable[..., Sequence[Tensor]]:
        @lru_cache(maxsize=16)
        def built(length: int) -> Runner:
            return backend(self.as_scan(length))

        def run(steps: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
            return built(_rounded_up(int(steps.max()) if steps.numel() else 0))(steps, *inputs)

        return run

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        return self.then(batch_graph, tuple(batched), size).emit(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        wrt = present(tangents)
        of = outputs_with_tangent(self.sample, wrt)
        jvp_op = self.then(jvp_graph, wrt, of).then(derivatives_only, len(of))
        return unpick(jvp_op.emit(*inputs, *filter(None, tangents)), of)

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        of = present(cotangents)
        vjp_op = self.then(vjp_graph, tuple(wanted), of).then(derivatives_only, len(of))
        return unpick(vjp_op.emit(*inputs, *filter(None, cotangents)), wanted)

    def trimmed(self, needed: Flags) -> Trimmed:
        smaller = self if all(needed) else self.then(trim, needed)
        return Trimmed(smaller, (True,) * len(self.sample.inputs), needed)


def _rounded_up(steps: int) -> int:
    """Round a trip count up to one of 0, 1, 2, 3, 4, 6, 8, 12, ...

    Few graphs are then built, and at most a third of the steps are padding.
    """
    unit = 1 << max(steps.bit_length() - 2, 0)
    return -(-steps // unit) * unit


@memoised
def _as_scan(loop: While, steps: Type, length: int) -> Graph:
    """Return `loop` as a scan of `length` steps, with the inputs `(trip count, *loop inputs)`.

    The trip count must be at most `length`. Steps past it leave the carries unchanged.
    """
    count = loop.carries
    carries, _, constants = loop.grouped(loop.body.input_types)

    def step(*values: Value) -> Sequence[Value]:
        position, steps = values[count : count + 2]
        return loop.step_if(p.lt(position, steps), *values[:count], *values[count + 2 :])

    def scan(steps: Value, *inputs: Value) -> Sequence[Value]:
        if loop.is_masked:  # the body already leaves finished examples unchanged
            return Scan(loop.body, count, 0, length).with_history().emit(*inputs)[:count]
        body = build_flat(step, [*carries, steps.type, steps.type, *constants])
        operands = [*inputs[:count], Iota(length, steps.type.device)(), steps, *inputs[count:]]
        return Scan(body, count, 1, length).with_history().emit(*operands)[:count]

    return build_flat(scan, [steps, *loop.body.input_types])
