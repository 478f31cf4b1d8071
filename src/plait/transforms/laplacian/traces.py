"""Turning a Hessian of which only the trace is read into a forward Laplacian.

The readers are left as they are. They get a matrix that has the right trace and takes no memory,
the Laplacian divided by `n` at every position, and the usual rewrites fold them away.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Builder, Graph, Node, Op, Type, Value, inline, prune
from plait.ops import pointwise as p
from plait.ops.contraction import Contract
from plait.ops.indexing import Gather
from plait.ops.layout import Broadcast, Copy, Diagonal, Flip, Reshape, Sum, reshape, spread
from plait.ops.markers import NoGrad
from plait.ops.slicing import Concat, Slice
from plait.transforms.analysis import Flags, dependents, evaluated, pick
from plait.transforms.batching import batch_graph, stacked
from plait.transforms.jacobians import Jacobian
from plait.transforms.laplacian.operator import Laplacian
from plait.transforms.modes import suits_forward_mode
from plait.transforms.simplify import (
    Call,
    Composite,
    Simplifier,
    flatten,
    memoised,
    restatements,
)


@dataclass(frozen=True)
class Mapped(Composite):
    """`batch_graph`, put off until it is known what reads the Hessians in `body`."""

    body: Graph
    mapped: Flags
    size: int
    shared: Flags
    chunk: int | None

    @property
    def has_effects(self) -> bool:
        return self.body.has_effects

    def infer(self, *inputs: Type) -> list[Type]:
        return stacked(self.body.output_types, [not flag for flag in self.shared], self.size)

    def expand(self, *inputs: Value) -> list[Value]:
        graph = batch_graph(self.body, self.mapped, self.size, self.shared, self.chunk)
        return inline(graph, inputs)


@memoised
def mapped_graph(graph: Graph, mapped: Flags, size: int, shared: Flags, chunk: int | None) -> Graph:
    """Like `batch_graph`, but a Hessian's trace can still be found when it is taken outside."""
    if _depth(graph) < 2:
        return batch_graph(graph, mapped, size, shared, chunk)
    with Builder() as builder:
        inputs = map(builder.input, stacked(graph.input_types, mapped, size))
        return builder.finish(Mapped(graph, mapped, size, shared, chunk).emit(*inputs))


def _depth(graph: Graph) -> int:
    """How deeply Jacobians are nested."""
    ops = [node.op for node in graph.nodes if isinstance(node.op, Call | Mapped | Jacobian)]
    return max((_depth(op.body) + isinstance(op, Jacobian) for op in ops), default=0)


class _Opening(Simplifier):
    """Simplifies all but the Jacobians, which stay whole."""

    def _emit_new(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if isinstance(op, Jacobian | Mapped):
            return Builder.emit(self, op, inputs)
        return super()._emit_new(op, inputs)


def _opened(graph: Graph) -> Graph:
    with _Opening() as builder:
        return builder.finish(inline(graph, [builder.input(type) for type in graph.input_types]))


@dataclass(frozen=True)
class _Hessian:
    """Result `at` of a node is a stack of Hessians of `size` rows. `stand_in` has their traces."""

    at: int
    size: int
    stand_in: Op


def with_laplacians(graph: Graph) -> Graph:
    if _depth(graph) < 2:
        return graph
    opened = _opened(graph)
    nodes = list(opened.nodes)
    for i, node in enumerate(nodes):
        found = _hessian(node.op)
        if found and _reads_only_trace(opened, node.outputs[found.at], found.size):
            nodes[i] = node._replace(op=found.stand_in)
    return Graph(opened.inputs, nodes, opened.outputs)


restatements.append(with_laplacians)


def _hessian(op: Op) -> _Hessian | None:
    if isinstance(op, Mapped):
        return _mapped_hessian(op)
    if not _is_plain(op) or _depth(op.body) < 1:  # type: ignore[attr-defined]
        return None
    assert isinstance(op, Jacobian)
    body = _opened(op.body)
    (x,), (slope,) = pick(body.inputs, op.wrt), pick(body.outputs, op.of)
    producers = {y: node for node in body.nodes for y in node.outputs}
    slope = _origin(slope, producers, not op.reverse)
    first = producers.get(slope)
    if first is None or not _is_plain(first.op) or slope is not first.outputs[-1]:
        return None
    inner, varying = first.op, dependents(body, op.wrt)
    (point,) = pick(first.inputs, inner.wrt)
    if (
        tuple(operand in varying for operand in first.inputs) != inner.wrt
        or _origin(point, producers, not op.reverse) is not x
        or x.type.size < 2
        or any(y.dtype != x.dtype for y in pick(first.outputs, inner.of))
        or not suits_forward_mode(flatten(inner.body), inner.wrt, inner.of)
    ):
        return None
    with Builder() as builder:
        *_, trace = Laplacian(inner.body, inner.wrt, inner.of).emit(*first.inputs)
        shape = (*trace.shape, x.type.size, x.type.size)
        matrix = spread(trace / x.type.size, shape, (trace.ndim, trace.ndim + 1))
        matrix = reshape(matrix, op.result_types(body.inputs)[-1].shape)
    builder.nodes[0] = builder.nodes[0]._replace(outputs=(*first.outputs, trace))
    nodes = [new for node in body.nodes for new in (builder.nodes if node is first else [node])]
    stand_in = Call(Graph(body.inputs, nodes, [*body.outputs, matrix]))
    return _Hessian(len(body.outputs), x.type.size, stand_in)


def _mapped_hessian(op: Mapped) -> _Hessian | None:
    """A Hessian that the body does nothing with but return."""
    body = _opened(op.body)
    producers = {y: node for node in body.nodes for y in node.outputs}
    for at, y in enumerate(body.outputs):
        origin = _origin(y, producers)
        node = producers.get(origin)
        if node is None or not (found := _hessian(node.op)) or node.outputs[found.at] is not origin:
            continue
        others = prune(body, [*body.outputs[:at], *body.outputs[at + 1 :]])
        if _reads_only_trace(others, origin, found.size):
            nodes = [n._replace(op=found.stand_in) if n is node else n for n in body.nodes]
            graph = Graph(body.inputs, nodes, body.outputs)
            return _Hessian(at, found.size, Mapped(graph, op.mapped, op.size, op.shared, op.chunk))
    return None


def _is_plain(op: Op) -> bool:
    """Whether `op` is one block, with no bound on its memory."""
    return isinstance(op, Jacobian) and sum(op.wrt) == sum(op.of) == 1 and op.chunk is None


def _origin(value: Value, producers: dict[Value, Node], is_forward: bool = False) -> Value:
    """The first value that has the same elements in the same order, and the same derivative."""
    while node := producers.get(value):
        op = node.op
        is_view = isinstance(op, Broadcast) and not op.repeats and sorted(op.dims) == [*op.dims]
        if not (is_view or isinstance(op, Reshape | Copy) or (is_forward and op == NoGrad())):
            break
        value = node.inputs[0]
    return value


_REARRANGING = (Broadcast, Reshape, Copy, Diagonal, Slice, Flip, Sum, Concat)


def _reads_only_trace(graph: Graph, hessians: Value, size: int) -> bool:
    """Whether adding any matrices of trace zero to `hessians` leaves the graph's results alone.

    One random such change is followed through the linear ops that read it, with random factors
    for the unknown ones, and must cancel. In wrapping integer arithmetic that test is exact, and
    the chance that anything cancels by accident is negligible.
    """
    if hessians in graph.outputs:
        return False
    with _torch.pristine_dispatcher():
        probe = _Probe(graph, hessians, size)
        for node in graph.nodes:
            if any(x in probe.changes for x in node.inputs):
                change = probe.follow(node)
                if change is None:
                    return False
                if change.any():
                    probe.changes[node.outputs[0]] = change
    return probe.changes.keys().isdisjoint(graph.outputs)


class _Probe:
    def __init__(self, graph: Graph, hessians: Value, size: int) -> None:
        self._producers = {y: node for node in graph.nodes for y in node.outputs}
        self._graph = graph
        self._generator = random.Random(0)
        self._factors: dict[Any, Tensor] = {}
        change = self._draw(hessians.shape).view(-1, size, size)
        change[:, 0, 0] -= change.diagonal(0, 1, 2).sum(1)
        self.changes = {hessians: change.view(hessians.shape)}

    def _draw(self, shape: Sequence[int]) -> Tensor:
        generator = torch.Generator().manual_seed(self._generator.getrandbits(32))
        return torch.randint(2**62, shape, generator=generator, device="cpu") * 2 + 1

    def follow(self, node: Node) -> Tensor | None:
        """The change in the node's result, or None unless it is linear in the changed operands."""
        op, inputs = node.op, node.inputs
        changed = [x in self.changes for x in inputs]
        if isinstance(op, _REARRANGING) or op in (p.add, p.sub, p.neg):
            return op.run(*map(self._change, inputs))
        if op == NoGrad():
            return self._change(inputs[0]) * self._draw(())
        if (op is p.mul or isinstance(op, Contract)) and not all(changed):
            return op.run(
                *[self._change(x) if x in self.changes else self._factor(x) for x in inputs]
            )
        if op is p.div and not changed[1]:
            return self.changes[inputs[0]] * self._factor(inputs[1], inverted=True)
        if op is p.where and (mask := self._constant(inputs[0])) is not None:
            return torch.where(mask, *map(self._change, inputs[1:]))
        if isinstance(op, Gather):
            indices = [index for x in inputs[1:] if (index := self._constant(x)) is not None]
            if len(indices) == len(inputs) - 1:
                return op.run(self.changes[inputs[0]], *indices)
        return None

    def _change(self, x: Value) -> Tensor:
        nothing = torch.zeros((), dtype=torch.int64, device="cpu")
        return self.changes.get(x, nothing.expand(x.shape))

    def _factor(self, x: Value, inverted: bool = False) -> Tensor:
        node = self._producers.get(x)
        if node and isinstance(node.op, Broadcast):
            return node.op.run(self._factor(node.inputs[0], inverted))
        known = None if inverted else self._constant(x)
        if known is not None and ((known == 0) | (known == 1)).all():
            return known.long()
        if (x, inverted) not in self._factors:
            self._factors[x, inverted] = self._draw(x.shape)
        return self._factors[x, inverted]

    @cached_property
    def _unknown(self) -> set[Value]:
        return dependents(self._graph, [True] * len(self._graph.inputs))

    def _constant(self, x: Value) -> Tensor | None:
        return None if x in self._unknown else evaluated(self._graph, x, {})
