"""Types, values, operations, nodes and graphs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from plait.ir.printer import format_graph
from plait.ir.sizes import unwrap
from plait.ir.source import Source
from plait.ir.threads import Local, cached_property

# Wherever a size is annotated as an int, it may also be a `sizes.Dim`.
Shape = tuple[int, ...]
# One flag for each input, or for each output, of a graph or a node.
Flags = tuple[bool, ...]


class Type(NamedTuple):
    """The shape, dtype and device of a tensor. The IR has no strides and no aliasing."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Type:
        shape = tensor.shape if type(tensor) is torch.Tensor else map(unwrap, tensor.shape)
        return Type(tuple(shape), tensor.dtype, tensor.device)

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
        sizes = map(unwrap, shape) if type(shape) is torch.Size else shape
        return Type(tuple(sizes), self.dtype, self.device)

    def with_dtype(self, dtype: torch.dtype) -> Type:
        return Type(self.shape, dtype, self.device)

    def __str__(self) -> str:
        place = "" if self.device.type == "cpu" else f"@{self.device}"
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{place}"


def _arithmetic_method(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    """Return a method such as `__add__`, which finds its op in `Value.arithmetic`."""
    if reflected:
        return lambda self, other: Value.arithmetic[name](other, self)
    return lambda self, other: Value.arithmetic[name](self, other)


class Value:
    """A graph's input or a node's result. It is assigned once and compared by identity."""

    __slots__ = ("type",)

    # The ops behind `+ - * /`, which let rules be written as formulas. `plait.ops` fills this in,
    # because the IR cannot import it.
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

    __add__, __radd__ = _arithmetic_method("add"), _arithmetic_method("add", reflected=True)
    __sub__, __rsub__ = _arithmetic_method("sub"), _arithmetic_method("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic_method("mul"), _arithmetic_method("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic_method("div"), _arithmetic_method("div", reflected=True)


class _Emitting(Local):
    """Holds this thread's current builder, to which ops add their nodes."""

    builder: Any = None


emitting = _Emitting()


class Op:
    """An operation with its static attributes, such as the axes of a sum.

    Ops are immutable and hashable. Equal ops must compute equal results from equal operands,
    because common subexpressions are merged and passes are memoised. An op that holds graphs must
    list them in `subgraphs`.
    """

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        """The nested graphs, such as a loop's body. By default there are none."""
        return ()

    @property
    def has_effects(self) -> bool:
        """Whether the op must run, in program order, even if its results are unused.

        Checks and collectives have effects. By default an op has them if one of its subgraphs does.
        """
        subgraphs = self.subgraphs
        return any(graph.has_effects for graph in subgraphs) if subgraphs else False

    # Whether the op's effect must stay in a derivative's graph, from which `prune_derivative` drops
    # the others. This holds for a collective, since other processes wait for it, and for a check
    # that belongs to a backward formula.
    is_awaited = False

    # Whether its results are those of one of its subgraphs, on the operands after the first.
    is_conditional = False
    # Whether the user would see a second run of the op, as of a print. When only the results of a
    # loop or a branch are wanted, `prune` removes such ops from its subgraphs.
    is_visible = False

    def infer(self, *inputs: Any, **_: Any) -> Type | list[Type]:
        """Given a `Type` for each operand, return the type of the result. Every op defines this.

        An op with no result or several returns a list of types. So does one whose `run` returns a
        sequence of one tensor.
        """
        raise NotImplementedError

    def result_types(self, inputs: Sequence[Value]) -> list[Type]:
        """Return the types of the results for these operands, always as a list."""
        types = self.infer(*[value.type for value in inputs])
        return types if isinstance(types, list) else [types]

    def emit(self, *inputs: Value) -> tuple[Value, ...]:
        """Add a node to the current builder, and return its results as a tuple."""
        return emitting.builder.emit(self, inputs)

    def __call__(self, *inputs: Value) -> Value:
        """Like `emit`, for an op with one result, which it returns."""
        (result,) = emitting.builder.emit(self, inputs)
        return result

    @property
    def name(self) -> str:
        return type(self).__name__

    def attributes(self) -> dict[str, Any]:
        """Return the attributes to print: the dataclass fields, except those with `repr=False`."""
        if not dataclasses.is_dataclass(self):
            return {}
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}


class Node(NamedTuple):
    """One application of an op, with the line of the user's program that it came from."""

    op: Any  # an `Op`, typed loosely so that passes can call the methods of its subclasses
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    source: Source | None

    @property
    def input_types(self) -> list[Type]:
        return [value.type for value in self.inputs]


class Graph:
    """A function, as a list of nodes in execution order. It has no free variables.

    Graphs are immutable. They compare and hash by structure, ignoring source lines, so passes can
    be memoised on them.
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
        """The input types, ops and wiring, with each value replaced by a serial number."""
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
    """Eliminate dead code: return `graph` with only the nodes that `outputs` need.

    `outputs` become the new graph's outputs, and default to the old ones. Nodes with effects are
    kept too, unless `effects` is False. An `is_awaited` node with no results is always kept.
    """
    outputs = graph.outputs if outputs is None else outputs
    needed = set(outputs)
    kept = []
    for node in reversed(graph.nodes):
        is_needed = not needed.isdisjoint(node.outputs) if node.outputs else node.op.is_awaited
        if is_needed or (effects and node.op.has_effects):
            needed.update(node.inputs)
            is_rerun = not effects and node.op.has_effects
            kept.append(node._replace(op=_muted(node.op)) if is_rerun else node)
    return Graph(graph.inputs, reversed(kept), outputs)


def _muted(part: Any) -> Any:
    """Return an op, or one of its attributes, without the `is_visible` nodes of its graphs."""
    if isinstance(part, Graph):
        if not part.has_effects:
            return part
        quiet = [x for x in part.nodes if x.op.is_awaited or not x.op.is_visible]
        nodes = tuple([x._replace(op=_muted(x.op)) for x in quiet])
        return part if nodes == part.nodes else Graph(part.inputs, nodes, part.outputs)
    if isinstance(part, tuple):
        items = [*map(_muted, part)]
        if all(a is b for a, b in zip(items, part)):
            return part
        return getattr(part, "_make", tuple)(items)
    if isinstance(part, Op) and dataclasses.is_dataclass(part) and part.subgraphs:
        old = {x.name: getattr(part, x.name) for x in dataclasses.fields(part)}
        new = {name: y for name, x in old.items() if (y := _muted(x)) is not x}
        return dataclasses.replace(part, **new) if new else part
    return part


def prune_derivative(graph: Graph, outputs: Sequence[Value]) -> Graph:
    """Like `prune`, for a derivative's graph: drop all effects but those that are `is_awaited`.

    The others have already happened, when the primal function ran.
    """
    awaited = [y for node in graph.nodes if node.op.is_awaited for y in node.outputs]
    return Graph(graph.inputs, prune(graph, [*outputs, *awaited], effects=False).nodes, outputs)
