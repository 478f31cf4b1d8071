"""Types, values, operations, nodes and graphs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from plait.ir.printer import format_graph
from plait.ir.source import Source
from plait.ir.threads import Local, cached_property

Shape = tuple[int, ...]


class Type(NamedTuple):
    """What is known of a tensor before it exists. Graphs have no strides and no aliasing."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Type:
        return Type(tuple(tensor.shape), tensor.dtype, tensor.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def with_shape(self, shape: Iterable[int]) -> Type:
        return Type(tuple(shape), self.dtype, self.device)

    def with_dtype(self, dtype: torch.dtype) -> Type:
        return Type(self.shape, dtype, self.device)

    def __str__(self) -> str:
        place = "" if self.device.type == "cpu" else f"@{self.device}"
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{place}"


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    if reflected:
        return lambda self, other: Value.arithmetic[name](other, self)
    return lambda self, other: Value.arithmetic[name](self, other)


class Value:
    """A graph's input or a node's result. It is assigned once and compared by identity."""

    __slots__ = ("type",)

    # Filled in by `plait.ops`, so that rules can be written as formulas.
    arithmetic: ClassVar[dict[str, Callable[..., Value]]] = {}

    def __init__(self, type: Type) -> None:
        self.type = type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def __repr__(self) -> str:
        return f"Value({self.type})"

    def __neg__(self) -> Value:
        return Value.arithmetic["neg"](self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)


class _Emitting(Local):
    """The builder that this thread's operations go to."""

    builder: Any = None


emitting = _Emitting()


class Op:
    """An operation with its static attributes. Equal ops compute equal results.

    Ops are immutable and hashable. One that holds graphs lists them in `subgraphs`.
    """

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        """The graphs that the op runs, such as a loop's body or a conditional's branches."""
        return ()

    @property
    def has_effects(self) -> bool:
        """Whether the op must run, in order, even if nothing reads its results."""
        subgraphs = self.subgraphs
        return any(graph.has_effects for graph in subgraphs) if subgraphs else False

    # Whether other processes wait for it, so that even a derivative, which repeats no other
    # effect of its function, must keep it.
    is_awaited = False

    def infer(self, *inputs: Any, **_: Any) -> Type | list[Type]:
        """The type of the result, or a list for any other number of results."""
        raise NotImplementedError

    def result_types(self, inputs: Sequence[Value]) -> list[Type]:
        types = self.infer(*[value.type for value in inputs])
        return types if isinstance(types, list) else [types]

    def emit(self, *inputs: Value) -> tuple[Value, ...]:
        """Add a node to the graph being built, and return its results."""
        return emitting.builder.emit(self, inputs)

    def __call__(self, *inputs: Value) -> Value:
        """`emit`, for an op with one result."""
        (result,) = emitting.builder.emit(self, inputs)
        return result

    @property
    def name(self) -> str:
        return type(self).__name__

    def attributes(self) -> dict[str, Any]:
        """What the printer shows. Fields declared with `repr=False` are left out."""
        if not dataclasses.is_dataclass(self):
            return {}
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}


class Node(NamedTuple):
    op: Any  # an Op; each pass knows which kinds it can meet
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    source: Source | None

    @property
    def input_types(self) -> list[Type]:
        return [value.type for value in self.inputs]


class Graph:
    """A function as a list of nodes in the order they run. It refers to nothing outside itself.

    Graphs are immutable, and equal when their structure is, so passes can be memoised on them.
    """

    def __init__(
        self, inputs: Iterable[Value], nodes: Iterable[Node], outputs: Iterable[Value]
    ) -> None:
        self.inputs = tuple(inputs)
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)

    @property
    def input_types(self) -> list[Type]:
        return [value.type for value in self.inputs]

    @property
    def output_types(self) -> list[Type]:
        return [value.type for value in self.outputs]

    @cached_property
    def has_effects(self) -> bool:
        return any(node.op.has_effects for node in self.nodes)

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        number = {value: i for i, value in enumerate(self.inputs)}
        structure: list[Any] = [value.type for value in self.inputs]
        for op, inputs, outputs, _ in self.nodes:
            structure.append(op)
            for value in inputs:
                structure.append(number[value])
            for value in outputs:
                number[value] = len(number)
        structure.append(None)
        structure += [number[value] for value in self.outputs]
        return tuple(structure)

    @cached_property
    def _hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._structure == other._structure)

    def __str__(self) -> str:
        return format_graph(self)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"


def prune(graph: Graph, outputs: Sequence[Value] | None = None, *, effects: bool = True) -> Graph:
    """Keep only the nodes that `outputs` need (the graph's own by default), and its effects."""
    outputs = graph.outputs if outputs is None else outputs
    needed = set(outputs)
    kept = []
    for node in reversed(graph.nodes):
        is_needed = not needed.isdisjoint(node.outputs) if node.outputs else node.op.is_awaited
        if is_needed or (effects and node.op.has_effects):
            needed.update(node.inputs)
            kept.append(node)
    return Graph(graph.inputs, reversed(kept), outputs)


def prune_derivative(graph: Graph, outputs: Sequence[Value]) -> Graph:
    """Keep what `outputs` need, without the effects that the function itself has had already."""
    awaited = [y for node in graph.nodes if node.op.is_awaited for y in node.outputs]
    return Graph(graph.inputs, prune(graph, [*outputs, *awaited], effects=False).nodes, outputs)
