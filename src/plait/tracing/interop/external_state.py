"""What a Function's `forward` or a rule reads and stores, apart from its arguments and results."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from plait import _torch
from plait.ir import Graph, Node, Value, prune
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer, materialize
from plait.tracing.execute.program import Program
from plait.tracing.interop.eager_calls import eager_calls, reaches_replacements


class ExternalState:
    """Marks a point in a trace, to analyse later the nodes that were emitted after it."""

    def __init__(self, trace: Trace, inputs: Sequence[Tensor]) -> None:
        views = [trace.view_of(x) for x in inputs]
        self._given = {value for view in views for value in (view.read(), view.storage.value)}
        self._takes_parameters = any(isinstance(x, nn.Parameter) for x in inputs)
        self._trace = trace
        self._nodes, self._operands = len(trace.nodes), len(trace.bindings.operands)

    def has_hidden_inputs(self, others: Sequence[Any]) -> bool:
        """Return whether the code reached traced tensors other than through its `inputs`.

        Calling it later on copies of the inputs would then not be the same call. It may close over
        tracers, be given a module together with that module's parameters, or reach a module whose
        state `functional_call` will restore. `others` are its arguments that are not tensors.
        """
        trace, nodes = self._trace, self._trace.nodes[self._nodes :]
        free = {x for node in nodes for x in node.inputs if x not in trace.bindings.floats}
        free -= self._given.union(y for node in nodes for y in node.outputs)
        lent = {id(value) for _, _, value in eager_calls.replacements}
        if lent and reaches_replacements(others):
            return True
        for i, x in enumerate(trace.bindings.operands if free else ()):
            is_lasting = not isinstance(x.tensor, Tracer) and id(x.tensor) not in lent
            if is_lasting and (i >= self._operands or trace.captures(x.tensor)):
                free.discard(x.value)
            if _is_python_number(trace, i):
                free.discard(x.value)
        owners = [getattr(item, "__self__", item) for item in others]
        weights = (x for m in owners if isinstance(m, nn.Module) for x in m.parameters())
        is_handed_twice = self._takes_parameters and any(map(callable, others))
        return bool(free) or is_handed_twice or any(isinstance(x, Tracer) for x in weights)

    def materialize_constants(self, own: Sequence[Any]) -> None:
        """Materialize the constants that the code stored, for example in a cache.

        A later call on real tensors needs them to be real. The tracers in the tree `own` are left.
        """
        trace = self._trace
        constant: set[Value] = set()
        nodes: list[Node] = []
        for node in trace.nodes[self._nodes :]:
            if all(x in constant or x in trace.bindings.floats for x in node.inputs):
                constant.update(node.outputs)
                nodes.append(node)
        if not constant:
            return
        constant -= {
            x.traced_view.storage.value
            for x in _torch.flatten_tree(own)[0]
            if isinstance(x, Tracer)
        }
        kept = [x for x in trace.live_tracers() if x.traced_view.storage.value in constant]
        kept = [x for x in kept if not x.traced_view.path and x.traced_view.storage.origin is None]
        if kept:
            used = {x for node in nodes for x in node.inputs}
            floats = {x: number for x, number in trace.bindings.floats.items() if x in used}
            graph = prune(Graph(floats, nodes, [x.traced_view.storage.value for x in kept]))
            with untraced():
                for tracer, value in zip(kept, Program(graph, tuple(floats.values()), None)()):
                    materialize(tracer, value)


def _is_python_number(trace: Trace, position: int | None) -> bool:
    """Return whether an operand stands for a number, which another call finds in its own place."""
    while position is not None and isinstance(
        x := trace.bindings.operands[position].tensor, Tracer
    ):
        trace = x.traced_view.storage.trace
        position = trace.bindings.positions.get(x.traced_view.storage.value)
    draw = None if position is None else trace.bindings.draws.get(position)
    return draw is not None and not draw.is_random
