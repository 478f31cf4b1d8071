"""Joining the graphs of several paths through Python's branches into one `Switch`.

Each graph is the whole function for one example, with a guard on every value that Python read. The
joined graph computes just enough to tell the paths apart, and then runs the graph of the one that
the example is on. That graph's guards fail if the example is on none of them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from plait.ir import Graph, Source, Type, Value, inline, prune
from plait.ops import pointwise as p
from plait.ops.checks import Guard
from plait.ops.constants import full
from plait.ops.decisions import Decided, GuardAny
from plait.ops.layout import reshape
from plait.ops.markers import Detach
from plait.ops.slicing import select
from plait.transforms.control.base import graph_may_raise
from plait.transforms.control.switch import Switch, any_of
from plait.transforms.simplify import build_flat

_INDEX = Type((), torch.int64, torch.device("cpu"))
_FLAG = _INDEX.with_dtype(torch.bool)


class TracedPath(NamedTuple):
    """A flat graph, and the elements of each value that Python read while it was traced."""

    graph: Graph
    outcomes: tuple[tuple[Any, ...], ...]


class CannotJoin(Exception):
    """The value at which two paths part is not at the top level of their graphs."""


def joined_graph(
    paths: Sequence[TracedPath],
    depth: int,
    needed: Sequence[Sequence[int]],
    source: Source | None,
) -> Graph:
    """Return a graph that equals that of whichever path its inputs take.

    The graphs have the same types, and mark their decisions with `Decided` ops of this `depth`.
    Each item of `needed` lists paths, and gets a guard that some example takes one of them.
    """

    def apply(*inputs: Value) -> Sequence[Value]:
        constants = [Detach()(x) if x.type.is_differentiable else x for x in inputs]
        index = _emit_index(dict(enumerate(paths)), depth, constants)
        for group in needed:
            GuardAny(source).emit(functools.reduce(p.bitwise_or, [p.eq(index, i) for i in group]))
        branches = tuple(_returning_guards(path.graph, depth) for path in paths)
        *results, holds = Switch(branches).emit(index, *inputs)
        Guard(source).emit(holds)
        return results

    return build_flat(apply, paths[0].graph.input_types)


def _emit_index(paths: dict[int, TracedPath], depth: int, inputs: Sequence[Value]) -> Value:
    """Emit the key of the path that `inputs` take. A value is computed only where it is reached."""
    if len(paths) == 1:
        return full(_INDEX, *paths)
    columns = zip(*[path.outcomes for path in paths.values()])
    number = next((i for i, column in enumerate(columns) if len(set(column)) > 1), None)
    graph = next(iter(paths.values())).graph
    marked = [
        x.inputs for x in graph.nodes if number is not None and x.op == Decided(depth, number)
    ]
    if number is None or not marked:
        raise CannotJoin
    forks: dict[tuple[Any, ...], dict[int, TracedPath]] = {}
    for key, path in paths.items():
        forks.setdefault(path.outcomes[number], {})[key] = path
    (value,) = inline(prune(graph, marked[0], effects=False), inputs)
    if all(len(fork) == 1 for fork in forks.values()):
        return _emit_nearest(value, {outcome: min(fork) for outcome, fork in forks.items()})
    types = [x.type for x in inputs]
    branches = [
        build_flat(lambda *xs, fork=fork: [_emit_index(fork, depth, xs)], types)
        for fork in forks.values()
    ]
    choice = _emit_nearest(value, {outcome: i for i, outcome in enumerate(forks)})
    return Switch(tuple(branches))(choice, *inputs)


def _emit_nearest(value: Value, keys: dict[tuple[Any, ...], int]) -> Value:
    """Emit the key of the outcome that is nearest to `value`.

    Guards are off in the run that follows tracing, where a kernel may round `int(x)` the other way.
    """
    value = p.to_device(value, _INDEX.device)
    if value.dtype == torch.bool and not value.ndim:
        return p.where(value, full(_INDEX, keys[True,]), full(_INDEX, keys[False,]))
    flat = reshape(p.cast(value, torch.float64), (value.type.size,))
    elements = [select(flat, 0, i) for i in range(value.type.size)]
    best: tuple[Value, Value] | None = None
    for outcome, key in keys.items():
        gaps = [p.absolute(x - float(y)) for x, y in zip(elements, outcome)]
        distance, index = functools.reduce(p.add, gaps), full(_INDEX, key)
        if best is not None:
            is_nearer = p.lt(distance, best[0])
            distance, index = (
                p.where(is_nearer, distance, best[0]),
                p.where(is_nearer, index, best[1]),
            )
        best = distance, index
    assert best is not None
    return best[1]


def _returning_guards(graph: Graph, depth: int) -> Graph:
    """Return a path's graph with a last output that must be true for its results to be valid.

    A branch with no guards of its own can fuse with the others. They stay if it could raise.
    """
    nodes = [x for x in graph.nodes if not (isinstance(x.op, Decided) and x.op.depth == depth)]
    flags = [x.inputs[0] for x in nodes if isinstance(x.op, Guard)]
    others = [x for x in nodes if not isinstance(x.op, Guard)]
    body = Graph(graph.inputs, others, [*graph.outputs, *flags])
    if graph_may_raise(body):
        body = Graph(graph.inputs, nodes, graph.outputs)

    def apply(*inputs: Value) -> Sequence[Value]:
        results = inline(body, inputs)
        count = len(graph.outputs)
        holds = [p.to_device(_all_of(x), _FLAG.device) for x in results[count:]]
        return [*results[:count], functools.reduce(p.bitwise_and, holds or [full(_FLAG, True)])]

    return build_flat(apply, graph.input_types)


def _all_of(flags: Value) -> Value:
    return p.eq(any_of(p.eq(flags, False)), False) if flags.ndim else flags
