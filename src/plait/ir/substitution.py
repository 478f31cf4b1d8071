"""Finding the symbolic sizes in ops and graphs, and giving them values."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from plait.ir.graph import Graph, Node, Type, Value
from plait.ir.sizes import ShapeEnv, Symbolic, resolved

T = TypeVar("T")
_ATOMS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})


@functools.cache
def _fields(kind: type) -> tuple[str, ...]:
    """Return the names that a dataclass is made from. Any other class has none."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return tuple([field.name for field in fields if field.init])


def _parts(x: Any) -> Sequence[Any]:
    """Return what a tuple, a list or a dataclass holds. Anything else is opaque."""
    if isinstance(x, (tuple, list)):
        return x
    return [getattr(x, name) for name in _fields(type(x))]  # type: ignore[arg-type]


def _map_parts(x: Any, function: Callable[[Any], Any]) -> Any:
    """Return `x` with `function` applied to each of its `_parts`, or itself if none changes."""
    old = _parts(x)
    new = [function(part) for part in old]
    if all(a is b for a, b in zip(old, new)):
        return x
    if isinstance(x, tuple | list):
        return x._make(new) if hasattr(x, "_make") else type(x)(new)
    return dataclasses.replace(x, **dict(zip(_fields(type(x)), new)))  # type: ignore[arg-type]


def map_subgraphs(x: Any, function: Callable[[Graph], Graph]) -> Any:
    """Return an op with `function` applied to each graph among its attributes."""
    if type(x) is Graph:
        return function(x)
    return _map_parts(x, lambda part: map_subgraphs(part, function))


def symbolic_numbers(x: Any) -> list[Symbolic]:
    """Return the `Symbolic`s in a type, an op, a graph or a tuple of them."""
    found: dict[int, Symbolic] = {}
    todo = [x]
    for part in todo:
        kind = type(part)
        if kind in _ATOMS:
            continue
        if kind is Graph:
            if "_symbolic_numbers" not in vars(part):
                ops = {id(node.op): node.op for node in part.nodes}
                inside = [*[value.type.shape for value in part.inputs], *ops.values()]
                vars(part)["_symbolic_numbers"] = symbolic_numbers(inside)
            todo += vars(part)["_symbolic_numbers"]
        elif isinstance(part, Symbolic):
            found[id(part)] = part
        else:
            todo += _parts(part)
    return [*found.values()]


def env_of(x: Any) -> ShapeEnv | None:
    """Return the owner of the symbolic sizes in a type, an op or a graph, if it has any."""
    found = symbolic_numbers(x)
    return found[0].env if found else None


def substitute(x: T, values: Sequence[Any]) -> T:
    """Return a type, an op, a graph or a tuple of them, with these `values` for the symbols.

    The values may be ints, or the sizes of another `ShapeEnv` or of PyTorch.
    """
    return map_numbers(x, lambda number: number.at(values))


def map_numbers(x: T, function: Callable[[Symbolic], Any]) -> T:
    """Return `x` with `function` applied to each `Symbolic` in it. What has none is not copied."""
    done: dict[int, tuple[Any, Any]] = {}  # each with the original, which keeps its `id` in use

    def visit(x: Any) -> Any:
        if type(x) in _ATOMS:
            return x
        if id(x) not in done:
            done[id(x)] = x, rebuild(x)
        return done[id(x)][1]

    def rebuild(x: Any) -> Any:
        if isinstance(x, Symbolic):
            return function(x)
        if type(x) is Graph:
            return x if env_of(x) is None else rebuild_graph(x)
        return _map_parts(x, visit)

    def rebuild_graph(graph: Graph) -> Graph:
        defined = [*graph.inputs, *(y for node in graph.nodes for y in node.outputs)]
        new = {x: Value(visit(x.type)) for x in defined}.__getitem__
        nodes = [
            Node(visit(op), tuple(map(new, inputs)), tuple(map(new, outputs)), source)
            for op, inputs, outputs, source in graph.nodes
        ]
        return Graph(map(new, graph.inputs), nodes, map(new, graph.outputs))

    return visit(x)


def binder(env: ShapeEnv, types: Sequence[Type]) -> Callable[[Sequence[Any]], None]:
    """Return a function that binds the symbols of `env` to the sizes of tensors of these types.

    A symbol that is no axis's length keeps its value.
    """
    axes = [(i, dim, n) for i, x in enumerate(types) for dim, n in enumerate(x.shape)]
    places = []
    for index, symbol in enumerate(env.symbols):
        if isinstance(resolved(symbol), Symbolic):
            places += [(index, i, dim) for i, dim, n in axes if symbol == n][:1]
    bound = env.bound

    def bind(tensors: Sequence[Any]) -> None:
        values = bound.values = bound.values.copy()
        for index, i, dim in places:
            values[index] = tensors[i].shape[dim]

    return bind
