"""Reassociation of sums and contractions, so that a large product is never materialized.

Per-example gradients `u ⊗ v` are such products. Three results can be computed from the factors:

- a weighted sum over the batch, which is one matrix product;
- the squared norms `(u · u) (v · v)`, which is Goodfellow's trick (arXiv:1510.01799);
- the Gram matrix `(u uᵀ) * (v vᵀ)`, as in neural tangent kernels and stochastic reconfiguration.

The pass tracks the factored form of each large value, and rewrites the nodes that reduce one. If
nothing else reads the large value, it is removed as dead code.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.ir import Graph, Node, Op, Value, interpret
from plait.ir.sizes import estimate
from plait.ops import pointwise as p
from plait.ops.contraction import Contract
from plait.ops.indexing import ScatterAdd
from plait.ops.layout import Broadcast, Reshape, Sum, broadcast_in_dim, reduce_sum, reshape
from plait.ops.slicing import Concat, split
from plait.transforms.factored import FactoredProduct, FactoredTerm, ScatteredRows
from plait.transforms.rewrites.matching import made_by, unbroadcast
from plait.transforms.simplify import Simplifier

# The fewest elements in a value that is worth factoring for a Gram matrix, and for a sum.
_MIN_GRAM_SIZE, _MIN_SUM_SIZE = 1 << 16, 1 << 18
_MIN_GROWTH = 1  # the least ratio of a product's size to that of its factors
_MIN_GAIN = 4  # the least factor by which a factored Gram matrix must cut multiplications
_MAX_TERMS = 4  # in one factored sum


def reorder_sums(graph: Graph) -> Graph:
    """Return a flat graph with the same values as the flat `graph`, up to rounding."""
    if not any(_may_be_gram(node) or _may_be_sum(node) for node in graph.nodes):
        return graph
    kept: set[Value] = set()
    while True:
        with _Reordering(kept) as builder:
            inputs = list(map(builder.input, graph.input_types))
            reordered = builder.finish(interpret(graph, inputs, builder.reorder))
        # If another node still reads a product, summing it is cheaper than summing its factors.
        # Exclude such sums, and run the pass again.
        materialized = {y for node in reordered.nodes for y in node.outputs}
        unprofitable = {
            y for y, avoided in builder.avoided.items() if not materialized.isdisjoint(avoided)
        }
        if not unprofitable:
            return reordered if builder.avoided else graph
        kept |= unprofitable


def _may_be_gram(node: Node) -> bool:
    """Return whether the node is a contraction that is large enough to compute from factors.

    Unless both operands are large, contracting them takes no longer than materializing one.
    """
    op, types = node.op, node.input_types
    if not isinstance(op, Contract) or not types[0].is_differentiable:
        return False
    sizes = sorted(estimate(x.size) for x in types)
    return sizes[0] >= _MIN_GRAM_SIZE and _multiplications(node) >= _MIN_GAIN * sizes[1]


def _may_be_sum(node: Node) -> bool:
    return isinstance(node.op, Sum | Contract) and any(map(_is_worth_factoring, node.inputs))


def _is_worth_factoring(x: Value) -> bool:
    return estimate(x.type.size) >= _MIN_SUM_SIZE and x.dtype.is_floating_point


def _multiplications(node: Node) -> int:
    return estimate(node.op.flops(*node.input_types)) // 2


class _FactoredSum(NamedTuple):
    """A value as a sum of factored `terms`.

    `values` holds that value and the large intermediates that it is computed from.
    """

    terms: Sequence[Any]  # of FactoredTerm
    values: frozenset[Value] = frozenset()

    @property
    def batch_dims(self) -> list[int]:
        """The batch axes if all terms have the same ones, and otherwise none."""
        first, *others = (term.batch_dims for term in self.terms)
        return first if all(dims == first for dims in others) else []

    @property
    def has_only_products(self) -> bool:
        return all(isinstance(term, FactoredProduct) for term in self.terms)

    def scaled(self, op: p.Pointwise, scale: Value, dims: Sequence[int]) -> "_FactoredSum | None":
        if not self.batch_dims or not set(dims) <= set(self.batch_dims):
            return None
        return self._replace(terms=[term.scaled(op, scale, dims) for term in self.terms])

    def summed(self, dims: Sequence[int]) -> Value | None:
        """Emit the sum over `dims` if they are the batch axes."""
        if not dims or sorted(dims) != self.batch_dims:
            return None
        return p.add_all(term.sum_over_batch() for term in self.terms)


class _Reordering(Simplifier):
    """A builder that tracks the factored form of the large values that it emits.

    It does not rewrite the sums whose results in the old graph are in `kept`.
    """

    def __init__(self, kept: set[Value]) -> None:
        super().__init__()
        self.kept = kept
        self.factored: dict[Value, _FactoredSum] = {}
        # Maps the old result of each rewritten node to values of the new graph. The rewrite saves
        # work only if all of those become dead code.
        self.avoided: dict[Value, frozenset[Value]] = {}

    def reorder(self, old: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        """Emit one node of the old graph, from factors where that is cheaper."""
        node = old._replace(inputs=operands)
        if gram := self._gram(node):
            self.avoided[old.outputs[0]] = frozenset()
            return [gram]
        if _may_be_sum(node) and old.outputs[0] not in self.kept and (found := self._sum(node)):
            result, self.avoided[old.outputs[0]] = found
            return [reshape(result, old.outputs[0].shape)]
        return node.op.emit(*operands)

    def _emit_new(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        outputs = super()._emit_new(op, inputs)
        for y in outputs:
            is_candidate = estimate(y.type.size) >= _MIN_GRAM_SIZE and y not in self.factored
            if is_candidate and y in self.producers and (found := self._factor(self.producers[y])):
                self.factored[y] = found._replace(values=found.values | {y})
        return outputs

    def _factor(self, node: Node) -> _FactoredSum | None:
        """Return the factored form of a node's result, if it has one."""
        op, inputs, y = node.op, node.inputs, node.outputs[0]
        if (term := _single_term(node)) and estimate(
            y.type.size - _MIN_GROWTH * term.stored_size
        ) >= 0:
            return _FactoredSum([term])
        if not inputs:
            return None
        first, last = self.factored.get(inputs[0]), self.factored.get(inputs[-1])
        if op is p.add and first and last:
            terms = [*first.terms, *last.terms]
            return (
                _FactoredSum(terms, first.values | last.values)
                if len(terms) <= _MAX_TERMS
                else None
            )
        if (op is p.mul or op is p.div) and first and not last:
            return first.scaled(op, *unbroadcast(inputs[1]))
        if op is p.mul and last and not first:
            return last.scaled(op, *unbroadcast(inputs[0]))
        if first and first.has_only_products:
            if isinstance(op, Broadcast) and not op.repeats:
                return first._replace(terms=[t.permuted(op.dims, y.ndim) for t in first.terms])
            if isinstance(op, Reshape):
                terms = [term.reshaped(y.shape) for term in first.terms]
                return first._replace(terms=terms) if all(terms) else None
        return None

    def _sum(self, node: Node) -> tuple[Value, frozenset[Value]] | None:
        """Emit a sum, a weighted sum or a norm from factors, or return None.

        Returns the result, and the large values that it does not need to read.
        """
        op, inputs = node.op, node.inputs
        if isinstance(op, Sum):
            if x := self.factored.get(inputs[0]):
                result = x.summed(op.dims)
                return (result, x.values) if result else None
            square = made_by(inputs[0], p.mul)
            a, b = map(self.factored.get, square.inputs) if square else (None, None)
            if a and b and (result := _batched_dot(a, b, inputs[0].shape, op.dims)):
                return result, a.values | b.values
            return None
        for (value, labels), (weights, weight_labels) in itertools.permutations(
            zip(inputs, (op.left, op.right))
        ):
            if (x := self.factored.get(value)) and set(weight_labels) == set(op.summed):
                dims = [labels.index(label) for label in weight_labels]
                if (x := x.scaled(p.mul, weights, dims)) and (result := x.summed(dims)):
                    order = [
                        op.result.index(label) for label in labels if label not in weight_labels
                    ]
                    return broadcast_in_dim(result, node.outputs[0].shape, order), x.values
        return None

    def _gram(self, node: Node) -> Value | None:
        """Emit the contraction of two large values from their factors, if that saves enough."""
        if not _may_be_gram(node):
            return None
        op, (a, b) = node.op, node.inputs
        # The gradients of several weights are flattened and concatenated, so split them again.
        for label in op.summed:
            dims = op.left.index(label), op.right.index(label)
            if lengths := _lengths_of_pieces(a, dims[0]):
                pairs = zip(split(a, dims[0], lengths), split(b, dims[1], lengths))
                pieces = [node._replace(inputs=pair) for pair in pairs]
                results = list(map(self._gram_of_products, pieces))
                if any(results):
                    return p.add_all(
                        y or self._gram(piece) or op(*piece.inputs)
                        for y, piece in zip(results, pieces)
                    )
        return self._gram_of_products(node)

    def _gram_of_products(self, node: Node) -> Value | None:
        op, (a, b) = node.op, map(self.factored.get, node.inputs)
        if not (a and b and a.has_only_products and b.has_only_products):
            return None
        terms = [s.contracted(op.left, t, op.right, op.result) for s in a.terms for t in b.terms]
        if not all(terms) or _MIN_GAIN * sum(
            estimate(t.multiplications) for t in terms
        ) > _multiplications(node):
            return None
        return p.add_all(term.compute() for term in terms)


def _single_term(node: Node) -> FactoredTerm | None:
    """Return the node's result as one term, if the node is a product or a scatter."""
    op, inputs, y = node.op, node.inputs, node.outputs[0]
    if isinstance(op, ScatterAdd):
        return ScatteredRows(op, *inputs) if len(inputs) == 2 else None
    if isinstance(op, Contract):
        return FactoredProduct.of(list(zip(inputs, (op.left, op.right))), op.result, op.precision)
    if op is p.mul:
        term = FactoredProduct.of(list(map(unbroadcast, inputs)), range(y.ndim))
        return term if term.shape == y.shape else None  # both are broadcast along some axis
    return None


def _lengths_of_pieces(x: Value, dim: int) -> list[int]:
    """Return the lengths of the pieces if `x` is a concatenation along `dim`, or else `[]`."""
    if (node := made_by(x, Concat)) and node.op.dim == dim:
        return [piece.shape[dim] for piece in node.inputs]
    if (node := made_by(x, Broadcast)) and dim in node.op.dims:
        return _lengths_of_pieces(node.inputs[0], node.op.dims.index(dim))
    return []


def _batched_dot(
    a: _FactoredSum, b: _FactoredSum, shape: Sequence[int], dims: Sequence[int]
) -> Value | None:
    """Emit the sum of `a * b` over `dims`, if these include all but batch axes."""
    batch = a.batch_dims
    others = math.prod(n for dim, n in enumerate(shape) if dim not in (*batch, *dims))
    if not batch or b.batch_dims != batch or others != 1:
        return None
    parts = [s.batched_dot(t) for s in a.terms for t in b.terms]
    if not all(parts) or (result := p.add_all(parts)) is None:
        return None
    if a is b:  # where terms cancel, rounding could make a squared norm negative
        result = p.relu(result)
    return reduce_sum(result, [batch.index(dim) for dim in dims if dim in batch])
