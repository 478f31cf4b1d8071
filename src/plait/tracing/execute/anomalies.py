"""Anomaly mode for a graph: finding the line that made a NaN, once one has been seen."""

from collections.abc import Callable, Sequence

from torch import Tensor

from plait import _torch
from plait.ir import Graph, Node, Value, located, prune
from plait.ops.anomaly import ADVICE, CheckCotangent, NanError
from plait.ops.printing import holding_output
from plait.tracing.core.modes import untraced

# Runs a graph on ATen, given the inputs of the graph that is being checked.
Evaluator = Callable[[Graph], Sequence[Tensor]]


def run_checked(
    graph: Graph, run: Callable[[], Sequence[Tensor]], evaluate: Evaluator, checks_results: bool
) -> Sequence[Tensor]:
    """Return `run()`, which computes `graph`. Raise if that makes a NaN, quoting its first line.

    A NaN in a backward pass always raises. One in a result does if `checks_results`, unless it was
    in an input already, or is a constant of the user's.
    """
    try:
        results = run()
    except NanError as error:
        watched = [x.inputs[0] for x in graph.nodes if isinstance(x.op, CheckCotangent)]
        if (origin := _origin(graph, watched, evaluate)) is None or origin.source == error.source:
            raise
    else:
        bad = [y for y, x in zip(graph.outputs, results) if checks_results and _has_nan(x)]
        if not bad or (origin := _origin(graph, bad, evaluate)) is None:
            return results
    problem = f"Anomaly mode: {origin.op.name} in this line or its derivative returned nan values."
    raise NanError(located(problem, ADVICE, origin.source), origin.source)


def _has_nan(x: Tensor) -> bool:
    is_readable = not (x.is_meta or _torch.are_values_hidden())
    with untraced():
        return is_readable and (x.is_floating_point() or x.is_complex()) and bool(x.isnan().any())


def _origin(graph: Graph, suspects: Sequence[Value], evaluate: Evaluator) -> Node | None:
    """Return the first node that makes a NaN of other numbers, which then reaches a suspect."""
    nodes = [x for x in prune(graph, suspects, effects=False).nodes if x.outputs]
    if not nodes or any(x.op.is_awaited for x in nodes):
        return None  # the other ranks would not join a second run of a collective
    values = [*graph.inputs, *(y for node in nodes for y in node.outputs)]
    with _torch.nan_detection_off(), holding_output():
        found = evaluate(Graph(graph.inputs, nodes, values))
    has_nan = {y for y, x in zip(values, found) if _has_nan(x)}
    reaching, origin = has_nan.intersection(suspects), None
    for node in reversed(nodes):
        if not reaching.isdisjoint(node.outputs):
            reaching |= (causes := has_nan.intersection(node.inputs))
            origin = node if node.inputs and not causes else origin
    return origin
