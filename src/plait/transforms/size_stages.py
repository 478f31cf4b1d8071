"""Running a graph in stages, each of which ends by binding a size that the data decides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait.ir import Graph, Node, Value, prune
from plait.ops.base import Backend, Runner
from plait.ops.checks import Guard
from plait.ops.sizes import BindSize
from plait.transforms.analysis import is_free


def binds_sizes(graph: Graph) -> bool:
    """Return whether a flat graph must be built by `build_in_stages`."""
    return any(map(_is_binding, graph.nodes))


def _is_binding(node: Node) -> bool:
    return isinstance(node.op, BindSize) and not node.op.env.is_exported


def build_in_stages(graph: Graph, backend: Backend) -> Runner:
    """Return a function that runs a flat graph, with its stages compiled by `backend`."""
    steps: list[tuple[Runner, Callable[[Tensor], None]]] = []
    while True:
        at = next((i for i, node in enumerate(graph.nodes) if _is_binding(node)), None)
        if at is None:
            break
        op = graph.nodes[at].op
        first, graph = _cut(graph, at)
        steps.append((backend(first), _binder(op)))
    last = backend(graph)

    def run(*inputs: Tensor) -> Any:
        for stage, bind in steps:
            count, *results = stage(*inputs)
            bind(count)
            inputs = (*inputs, *results)
        return last(*inputs)

    return run


def _cut(graph: Graph, at: int) -> tuple[Graph, Graph]:
    """Split `graph` at the `BindSize` in position `at`.

    The first graph returns the count, and what the second takes after the inputs. It computes no
    more than it must, so that the rest can fuse.
    """
    (count,) = graph.nodes[at].inputs
    early = prune(Graph(graph.inputs, graph.nodes[:at], [count])).nodes
    done = {id(node) for node in early if not is_free(node)}
    rest = [n for i, n in enumerate(graph.nodes) if i != at and id(n) not in done]
    late = prune(Graph((), rest, graph.outputs)).nodes
    read = {*graph.outputs, *(x for node in late for x in node.inputs)}
    passed: list[Value] = [y for n in early if id(n) in done for y in n.outputs if y in read]
    return (
        Graph(graph.inputs, early, [count, *passed]),
        Graph([*graph.inputs, *passed], late, graph.outputs),
    )


def _binder(op: BindSize) -> Callable[[Tensor], None]:
    env, index = op.env, op.index

    def bind(count: Tensor) -> None:
        values = env.bound.values.copy()
        values[index] = int(count)
        if env.holds(values, index):
            env.bound.values = values
        else:
            Guard().run(torch.tensor(False, device="cpu"))

    return bind
