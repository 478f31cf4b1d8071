"""Taking sums in a cheaper order, so that a huge product is never formed.

A per-example weight gradient is a product of two small tensors, or a few rows scattered into a
large table. Its norm, and a weighted sum of such gradients over the batch, can be had from the
small tensors alone. For the norm of an outer product this is Goodfellow's trick (arXiv:1510.01799).
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.ir import Graph, Node, Value, current_builder
from plait.ops import pointwise as p
from plait.ops.contraction import Contract, contract
from plait.ops.indexing import ScatterAdd
from plait.ops.layout import (
    Broadcast,
    Sum,
    broadcast_in_dim,
    broadcast_new_dims,
    reduce_sum,
    reshape,
)
from plait.transforms.rewrites.matching import unbroadcast
from plait.transforms.simplify import build_flat

# A product is worth avoiding if it has this many elements, and this many times its operands'.
_SMALLEST, _LEAST_GROWTH = 1 << 18, 2
_MOST_TERMS = 4


class _Product(NamedTuple):
    """`a` times `b`. A label is an axis of the result, or negative if it is summed."""

    a: Value
    left: tuple[int, ...]
    b: Value
    right: tuple[int, ...]

    @property
    def shared(self) -> list[int]:
        return sorted(d for d in self.left if d in self.right and d >= 0)

    def scaled(self, op: p.Pointwise, factor: Value, dims: Sequence[int]) -> "_Product":
        if self.b.type.size < self.a.type.size:
            return _Product(self.b, self.right, self.a, self.left).scaled(op, factor, dims)
        return self._replace(
            a=op(self.a, broadcast_in_dim(factor, self.a.shape, map(self.left.index, dims)))
        )

    def summed(self, ndim: int) -> Value:
        rest = [d for d in range(ndim) if d not in self.shared]
        return contract(*self, rest)

    def inner(self, other: Any, size: int) -> Value | None:
        """For each index of the shared axes, the dot product with another term."""
        if not isinstance(other, _Product):
            return None
        for c, above, d, below in other, (*other[2:], *other[:2]):
            if _axes(above) == _axes(self.left) and _axes(below) == _axes(self.right):
                theirs = [[f"other{i}" if i < 0 else i for i in side] for side in (above, below)]
                labels: list[Any] = [*self.shared, *(i for i in self.left if i < 0)]
                labels += [f"other{i}" for i in above if i < 0]
                grams = (
                    contract(self.a, self.left, c, theirs[0], labels),
                    contract(self.b, self.right, d, theirs[1], labels),
                )
                depth = math.prod(n for i, n in zip(above, c.shape) if i < 0)
                if depth * (self.a.type.size + self.b.type.size) > size * self.depth:
                    return None  # forming the product is less work
                return reduce_sum(grams[0] * grams[1], range(len(self.shared), len(labels)))
        return None

    @property
    def depth(self) -> int:
        return math.prod(n for i, n in zip(self.left, self.a.shape) if i < 0)


def _axes(labels: Sequence[int]) -> set[int]:
    return {label for label in labels if label >= 0}


class _Rows(NamedTuple):
    """A `ScatterAdd` by one index tensor, into a table for each example."""

    op: ScatterAdd
    picked: Value
    index: Value  # type: ignore[assignment]

    @property
    def shared(self) -> list[int]:
        return list(range(self.op.shared))

    def scaled(self, op: p.Pointwise, factor: Value, dims: Sequence[int]) -> "_Rows":
        return self._replace(
            picked=op(self.picked, broadcast_in_dim(factor, self.picked.shape, dims))
        )

    def summed(self, ndim: int) -> Value:
        return ScatterAdd(0, self.op.shape[self.op.shared :])(self.picked, self.index)

    def inner(self, other: Any, size: int) -> Value | None:
        if not isinstance(other, _Rows):
            return None
        (rows, at), (others, other_at) = self._flat(), other._flat()
        batch = self.shared
        if rows.type.size * others.shape[-2] > 4 * size:
            return None
        dots = contract(rows, [*batch, "i", "k"], others, [*batch, "j", "k"], [*batch, "i", "j"])
        i, j = len(batch), len(batch) + 1
        collide = p.eq(
            broadcast_new_dims(at, dots.shape, (j,)), broadcast_new_dims(other_at, dots.shape, (i,))
        )
        return reduce_sum(p.keep_where(collide, dots), (i, j))

    def _flat(self) -> tuple[Value, Value]:
        """The rows as `(*shared, picks, width)`, and their positions from the table's start."""
        count = self.op.shared
        shape = (*self.index.shape[:count], math.prod(self.index.shape[count:]))
        at = reshape(self.index, shape)
        rows = reshape(self.picked, (*shape, math.prod(self.op.shape[count + 1 :])))
        return rows, p.where(p.lt(at, 0), at + self.op.shape[count], at)


_Terms = list[Any]  # a sum of products or of scattered rows, all with the same shared axes


def reorder_sums(graph: Graph) -> Graph:
    """A flat graph with the same values, up to rounding."""
    avoided = {
        y
        for node in graph.nodes
        for y in node.outputs
        if y.type.size >= _SMALLEST and y.dtype.is_floating_point
    }
    while avoided:
        reordering = _Reordering(graph, avoided)
        reordered = build_flat(reordering.rebuild, graph.input_types)
        if not reordering.has_reordered:
            break
        # Once a product is formed for any reason, reading it is cheaper than going around it.
        formed = {y for node in reordered.nodes for y in node.outputs}
        unavoidable = {y for y in reordering.terms if reordering.new[y] in formed}
        if not unavoidable:
            return reordered
        avoided -= unavoidable
    return graph


class _Reordering:
    """Rebuilds a graph, keeping beside each avoided value the terms that it is the sum of."""

    def __init__(self, graph: Graph, avoided: set[Value]) -> None:
        self.graph, self.avoided = graph, avoided
        self.new: dict[Value, Value] = {}
        self.terms: dict[Value, _Terms] = {}
        self.squares: dict[Value, tuple[_Terms, _Terms]] = {}  # products of two such sums
        self.has_reordered = False

    def rebuild(self, *inputs: Value) -> list[Value]:
        self.new.update(zip(self.graph.inputs, inputs))
        for node in self.graph.nodes:
            current_builder().source = node.source
            if (result := self.reduced(node)) is not None:
                self.new[node.outputs[0]], self.has_reordered = result, True
                continue
            self.new.update(zip(node.outputs, node.op.emit(*[self.new[x] for x in node.inputs])))
            if len(node.outputs) == 1 and node.outputs[0] in self.avoided:
                if terms := self.factored(node):
                    self.terms[node.outputs[0]] = terms
                elif node.op is p.mul and all(x in self.terms for x in node.inputs):
                    left, right = node.inputs
                    self.squares[node.outputs[0]] = self.terms[left], self.terms[right]
        return [self.new[y] for y in self.graph.outputs]

    def factored(self, node: Node) -> _Terms | None:
        op, (y,) = node.op, node.outputs
        inputs, known = [self.new[x] for x in node.inputs], [self.terms.get(x) for x in node.inputs]
        if not any(known):
            return _single_term(op, inputs, y)
        first, last = known[0], known[-1]
        if op is p.add and first and last:
            is_alike = first[0].shared == last[0].shared and len(first + last) <= _MOST_TERMS
            return first + last if is_alike else None
        if isinstance(op, Broadcast) and not op.new_dims and first:
            return _permuted(first, op.dims)
        if (op is p.mul or op is p.div) and first and not last:
            return _scaled(first, op, *unbroadcast(inputs[1]))
        if op is p.mul and last and not first:
            return _scaled(last, op, *unbroadcast(inputs[0]))
        return None

    def reduced(self, node: Node) -> Value | None:
        """A sum over the shared axes of an avoided value, or over the others of a square."""
        op, inputs = node.op, node.inputs
        if isinstance(op, Sum) and inputs[0] in self.squares:
            return _inner_products(*self.squares[inputs[0]], inputs[0], op.dims)
        if isinstance(op, Sum) and inputs[0] in self.terms:
            return _summed(self.terms[inputs[0]], inputs[0].ndim, op.dims)
        if not isinstance(op, Contract):
            return None
        for (x, labels), (weights, own) in itertools.permutations(zip(inputs, (op.left, op.right))):
            if x in self.terms and set(own) == set(op.summed):
                dims = [labels.index(label) for label in own]
                terms = _scaled(self.terms[x], p.mul, self.new[weights], dims)
                if terms and (result := _summed(terms, x.ndim, sorted(dims))):
                    order = [op.result.index(label) for label in labels if label not in own]
                    return broadcast_in_dim(result, node.outputs[0].shape, order)
        return None


def _single_term(op: Any, inputs: Sequence[Value], y: Value) -> _Terms | None:
    term: Any
    if op is p.mul:
        term = _Product(*unbroadcast(inputs[0]), *unbroadcast(inputs[1]))
        if len({*term.left, *term.right}) < y.ndim:
            return None
    elif isinstance(op, Contract):
        names = {label: d for d, label in enumerate(op.result)}
        names |= {label: -1 - i for i, label in enumerate(op.summed)}
        left, right = (tuple(names[label] for label in side) for side in (op.left, op.right))
        term = _Product(inputs[0], left, inputs[1], right)
    elif isinstance(op, ScatterAdd) and len(inputs) == 2:
        term = _Rows(op, *inputs)
    else:
        return None
    held = sum(part.type.size for part in term if isinstance(part, Value))
    return [term] if term.shared and _LEAST_GROWTH * held <= y.type.size else None


def _permuted(terms: _Terms, dims: Sequence[int]) -> _Terms | None:
    if not all(isinstance(term, _Product) for term in terms):
        return None

    def moved(labels: Sequence[int]) -> tuple[int, ...]:
        return tuple(dims[label] if label >= 0 else label for label in labels)

    return [_Product(a, moved(left), b, moved(right)) for a, left, b, right in terms]


def _scaled(terms: _Terms, op: Any, factor: Value, dims: Sequence[int]) -> _Terms | None:
    if not set(dims) <= set(terms[0].shared):
        return None
    return [term.scaled(op, factor, dims) for term in terms]


def _summed(terms: _Terms, ndim: int, dims: Sequence[int]) -> Value | None:
    return p.add_all(term.summed(ndim) for term in terms) if list(dims) == terms[0].shared else None


def _inner_products(left: _Terms, right: _Terms, x: Value, dims: Sequence[int]) -> Value | None:
    shared = left[0].shared
    if right[0].shared != shared or len({*shared, *dims}) < x.ndim:
        return None
    parts = [a.inner(b, x.type.size) for a, b in itertools.product(left, right)]
    result = p.add_all(parts) if all(parts) else None
    if result is None:
        return None
    if left is right:  # where terms cancel, rounding could give a norm a negative square
        result = p.relu(result)
    return reduce_sum(result, [shared.index(d) for d in dims if d in shared])
