"""Contracting huge products through their factors, where that takes far less arithmetic.

The Gram matrix of per-example gradients `u ⊗ v` is `(u uᵀ) * (v vᵀ)`. Neural tangent kernels and
stochastic reconfiguration are such matrices, of gradients that were flattened and concatenated.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from plait.ir import Graph, Node, Op, Value, rebuilt
from plait.ops import pointwise as p
from plait.ops.contraction import Contract, contract
from plait.ops.layout import Broadcast, Reshape, reshape
from plait.ops.slicing import Concat, split
from plait.transforms.rewrites.matching import unbroadcast
from plait.transforms.simplify import Simplifier

_SMALLEST = 1 << 16  # elements in a product that is worth taking apart
_LEAST_GAIN = 4
_MOST_TERMS = 4


class _Index:
    """One axis of a factor. Factors that share the axis share the object."""

    def __init__(self, length: int) -> None:
        self.length = length


class _Factor(NamedTuple):
    value: Value
    indices: Sequence[_Index]  # for its elements in order, with none of length 1


class _Term(NamedTuple):
    """The product of `factors`, summed over the indices that none of its `axes` runs through."""

    factors: list[_Factor]
    axes: list[list[_Index]]

    @property
    def indices(self) -> list[_Index]:
        return [index for axis in self.axes for index in axis]


def regroup_products(graph: Graph) -> Graph:
    """A flat graph with the same values, up to rounding."""
    if not any(_is_candidate(node.op, node.inputs) for node in graph.nodes):
        return graph
    return rebuilt(graph, _Regrouping())


def _is_candidate(op: Op, inputs: Sequence[Value]) -> bool:
    """Unless both operands are huge, their contraction takes no longer than forming one."""
    is_huge = (x.type.size >= _SMALLEST and x.type.is_differentiable for x in inputs)
    if not isinstance(op, Contract) or not all(is_huge):
        return False
    work = math.prod(op.lengths(inputs[0].shape, inputs[1].shape).values())
    return work >= _LEAST_GAIN * max(x.type.size for x in inputs)


class _Regrouping(Simplifier):
    def emit(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        result = None
        if isinstance(op, Contract) and _is_candidate(op, inputs):
            result = self._by_pieces(op, *inputs) or self._by_factors(op, *inputs)
        return (result,) if result else super().emit(op, inputs)

    def _by_pieces(self, op: Contract, a: Value, b: Value) -> Value | None:
        """A sum along a concatenation on both sides, if some piece gains from being alone."""
        for label in op.summed:
            dims = op.left.index(label), op.right.index(label)
            if lengths := self._lengths_of_pieces(a, dims[0]):
                pairs = list(zip(split(a, dims[0], lengths), split(b, dims[1], lengths)))
                results = [self._by_factors(op, *pair) for pair in pairs]
                if any(results):
                    return p.add_all(y or op(*pair) for y, pair in zip(results, pairs))
        return None

    def _lengths_of_pieces(self, x: Value, dim: int) -> list[int]:
        match self.producers.get(x):
            case Node(Concat() as op, pieces) if op.dim == dim:
                return [piece.shape[dim] for piece in pieces]
            case Node(Broadcast() as op, (source,)) if dim in op.dims:
                return self._lengths_of_pieces(source, op.dims.index(dim))
        return []

    def _by_factors(self, op: Contract, a: Value, b: Value) -> Value | None:
        terms = [_joined(op, *pair) for pair in itertools.product(self._terms(a), self._terms(b))]
        if not terms or None in terms:
            return None
        plans = [(term, _cheapest_steps(term)) for term in terms if term]
        lengths = op.lengths(a.shape, b.shape)
        work = sum(step.work for _, steps in plans for step in steps)
        if _LEAST_GAIN * work > math.prod(lengths.values()):
            return None
        shape = [lengths[label] for label in op.result]
        return p.add_all(reshape(_computed(*plan), shape) for plan in plans)

    def _terms(self, x: Value, most: int = _MOST_TERMS) -> list[_Term]:
        """`x` as a sum of products of smaller tensors, or nothing."""
        node = self.producers.get(x)
        if node is None or x.type.size < _SMALLEST or not most:
            return []
        op, inputs = node.op, node.inputs
        if op is p.add:
            first, second = (self._terms(y, most - 1) for y in inputs)
            return first + second if first and second and len(first + second) <= most else []
        if op is p.mul:
            return _product(x, [unbroadcast(y) for y in inputs], range(x.ndim))
        if isinstance(op, Contract):
            return _product(x, list(zip(inputs, (op.left, op.right))), op.result)
        if isinstance(op, Reshape) or (isinstance(op, Broadcast) and not op.repeats):
            terms = [_viewed(term, op, x) for term in self._terms(inputs[0], most)]
            return [term for term in terms if term] if all(terms) else []
        return []


def _volume(indices: Iterable[_Index]) -> int:
    return math.prod(index.length for index in indices)


_Operand = tuple[Value, Sequence[int]]  # with a label on each axis


def _product(x: Value, operands: list[_Operand], result: Sequence[int]) -> list[_Term]:
    lengths = {label: n for y, labels in operands for label, n in zip(labels, y.shape)}
    indices = {label: _Index(n) for label, n in lengths.items() if n > 1}
    factors = [
        _Factor(y, [indices[label] for label in labels if label in indices])
        for y, labels in operands
    ]
    term = _Term(factors, [[indices[label]] if label in indices else [] for label in result])
    is_huge = 2 * sum(y.type.size for y, _ in operands) <= x.type.size
    return [term] if is_huge and _volume(term.indices) == x.type.size else []


def _viewed(term: _Term, op: Reshape | Broadcast, x: Value) -> _Term | None:
    """The term of `x`, a view of the term's value. None if the view cuts through an index."""
    if isinstance(op, Broadcast):
        moved = dict(zip(op.dims, term.axes))
        return term._replace(axes=[moved.get(dim, []) for dim in range(x.ndim)])
    rest, axes = iter(term.indices), []
    for length in x.shape:
        axis: list[_Index] = []
        while _volume(axis) < length:
            axis.append(next(rest))
        if _volume(axis) != length:
            return None
        axes.append(axis)
    return term._replace(axes=axes)


def _joined(op: Contract, a: _Term, b: _Term) -> _Term | None:
    """The two terms' contraction. None if they divide a common axis in different ways."""
    left, right = dict(zip(op.left, a.axes)), dict(zip(op.right, b.axes))
    same: dict[_Index, _Index] = {}
    for label in left.keys() & right.keys():
        if [i.length for i in left[label]] != [j.length for j in right[label]]:
            return None
        same.update(zip(right[label], left[label]))
    renamed = [_Factor(x, [same.get(i, i) for i in indices]) for x, indices in b.factors]
    return _Term(a.factors + renamed, [(right | left)[label] for label in op.result])


class _Step(NamedTuple):
    """The contraction of two factors, by their numbers. Its result gets the next number."""

    first: int
    second: int
    indices: list[_Index]
    work: int


def _cheapest_steps(term: _Term) -> list[_Step]:
    def plans(sides: dict[int, Sequence[_Index]]) -> Iterator[list[_Step]]:
        if len(sides) == 1:
            yield []
        for pair in itertools.combinations(sides, 2):
            own = {i for number in pair for i in sides[number]}
            others = {number: side for number, side in sides.items() if number not in pair}
            needed = dict.fromkeys(itertools.chain(term.indices, *others.values()))
            step = _Step(*pair, [i for i in needed if i in own], _volume(own))
            yield from ([step, *rest] for rest in plans(others | {max(sides) + 1: step.indices}))

    sides = dict(enumerate(factor.indices for factor in term.factors))
    return min(plans(sides), key=lambda steps: sum(step.work for step in steps))


def _computed(term: _Term, steps: list[_Step]) -> Value:
    factors = [_Factor(reshape(x, [i.length for i in side]), side) for x, side in term.factors]
    for first, second, indices, _ in steps:
        factors.append(_Factor(contract(*factors[first], *factors[second], indices), indices))
    return factors[-1].value
