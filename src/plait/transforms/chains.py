"""Matrix-chain reordering: a contraction or a sum is moved to the factors of its operand.

    (x @ w).sum(0)         becomes   x.sum(0) @ w
    (a + p @ v) @ w        becomes   a @ w + p @ (v @ w)
    (w - u ⊗ v) @ x        becomes   w @ x - u * (v · x)
    (h @ q) @ (h @ k).T    becomes   (h @ (q @ k.T)) @ h.T

Each node is rewritten if that lowers an estimate of the work. A value with several users is only
saved if all of them do without it, so each is credited with its share, and the new graph is kept
only if its total is lower.

These rewrites would lose digits, and are never made:

- Distributing over a difference of values that are not products, which is exact if they are close.
- Distributing a long sum. The rounding errors of `n` small residuals `x @ w - y` add up to `√n`
  times that of one, while the sums of `x @ w` and of `y` may each have `n` times that error.
- Expanding the product of a difference with itself, whose terms dwarf it.
- Contracting a matrix with itself, which squares its condition number.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from plait.ir import Flags, Graph, Node, Op, Value, interpret
from plait.ir.sizes import estimate
from plait.ops import pointwise as p
from plait.ops.contraction import Contract, contract
from plait.ops.layout import Broadcast, Embed, Sum, broadcast_in_dim, reduce_sum
from plait.ops.precision import FULL, FlagValues, common_precision
from plait.transforms.analysis import dependents, pick
from plait.transforms.rewrites.matching import made_by, unbroadcast
from plait.transforms.simplify import Simplifier

# Work is counted in multiplications. These are the costs of reading or writing an element, and of
# having one more node.
_ELEMENT, _NODE = 2, 2**12
_LEAST_WORK = 2**19  # in a graph that is worth the pass
_LEAST_GAIN = 0.005  # of a rewrite, as a share of the graph's work
_MOST_SUMS = 4  # nested additions that are distributed over
_LONGEST_DISTRIBUTED = 256  # terms of the sum that is distributed over them
_MOST_ROUNDS = 3

Labels = Sequence[Any]


def reorder_chains(graph: Graph, wrt: Flags = ()) -> Graph:
    """Return a flat graph with the same values and derivatives as `graph`, up to rounding.

    Work that depends on the inputs `wrt` is counted once for each of their elements, as a full
    Jacobian repeats it.
    """
    repeats = 1 + sum(estimate(x.type.size) for x in pick(graph.inputs, wrt))
    if not any(isinstance(node.op, Contract) for node in graph.nodes):
        return graph

    def total(graph: Graph) -> float:
        varying = dependents(graph, wrt)
        return sum(_work(n) * (1 if varying.isdisjoint(n.inputs) else repeats) for n in graph.nodes)

    work = total(graph)
    for _ in range(_MOST_ROUNDS if work >= _LEAST_WORK else 0):
        with _ChainOrdering(graph, repeats, _LEAST_GAIN * work) as builder:
            inputs = list(map(builder.input, graph.input_types))
            builder.varying.update(pick(inputs, wrt))
            reordered = builder.finish(interpret(graph, inputs, builder.reorder))
        if not builder.has_changed or total(reordered) >= work:
            break
        graph, work = reordered, total(reordered)
    return graph


def _work(node: Node) -> float:
    if isinstance(node.op, Broadcast | Embed):
        return 0
    moved = sum(estimate(x.type.size) for x in node.inputs + node.outputs)
    products = estimate(node.op.flops(*node.input_types)) if isinstance(node.op, Contract) else 0
    return _NODE + _ELEMENT * moved + products / 2


class _Plan(NamedTuple):
    """A way to compute a value: its work, less that which it saves, and a function to emit it."""

    work: float
    emit: Callable[[], Value]
    has_product: bool = False  # whether it multiplies the factors of a product anew

    def then(self, step: Callable[[Value], Value], work: float = 0) -> "_Plan":
        return _Plan(self.work + work, lambda: step(self.emit()), self.has_product)


class _ChainOperand(NamedTuple):
    """An operand of an einsum, which exists if it has a `value`."""

    emit: Callable[[], Value]
    labels: Labels
    repeats: int  # how many times the work on it counts
    value: Value | None = None


class _ChainOrdering(Simplifier):
    """A builder that emits the nodes of `graph`, and reorders those that gain `least_gain`."""

    def __init__(self, graph: Graph, repeats: int, least_gain: float) -> None:
        super().__init__()
        self.repeats, self.least_gain, self.has_changed = repeats, least_gain, False
        self.old_uses = Counter([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
        self.uses: Counter[Value] = Counter()
        self.varying: set[Value] = set()
        self.lengths: dict[Any, Any] = {}  # of the labels of the node that is being planned
        self.precisions: set[FlagValues] = set()  # of the products that its plans look into

    def _emit_new(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        outputs = super()._emit_new(op, inputs)
        if not self.varying.isdisjoint(inputs):
            self.varying.update(outputs)
        return outputs

    def reorder(self, old: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        """Emit one node of the old graph, in the cheapest way."""
        node, results = old._replace(inputs=operands), None
        if isinstance(node.op, Contract | Sum) and _is_precise(operands[0]):
            work = self._work(node)
            self.precisions = {node.op.precision} if isinstance(node.op, Contract) else set()
            best = min(self._plans(node), key=lambda plan: plan.work, default=None)
            if best and work - best.work > max(self.least_gain, work / 4):
                results, self.has_changed = (best.emit(),), True
        results = results or node.op.emit(*operands)
        for y, new in zip(old.outputs, results):
            self.uses[new] += self.old_uses[y]
        return results

    def _work(self, node: Node) -> float:
        return _work(node) * (1 if self.varying.isdisjoint(node.inputs) else self.repeats)

    def _share(self, x: Value) -> float:
        return 1 / max(1, self.uses[x])

    def _factor(self, x: Value, labels: Labels) -> _ChainOperand:
        self.lengths.update(zip(labels, x.shape))
        return _ChainOperand(lambda: x, labels, self.repeats if x in self.varying else 1, x)

    def _size(self, labels: Labels) -> int:
        return math.prod(estimate(self.lengths[label]) for label in labels)

    def _plans(self, node: Node) -> Iterator[_Plan]:
        """Yield plans for a `Sum` or a `Contract` that look into an operand."""
        op = node.op
        if isinstance(op, Sum):
            axes = range(node.inputs[0].ndim)
            sides, result = [axes], [axis for axis in axes if axis not in op.dims]
        else:
            sides, result = [op.left, op.right], list(op.result)
        factors = list(map(self._factor, node.inputs, sides))
        for i, (x, labels) in enumerate(zip(node.inputs, sides)):
            others = factors[:i] + factors[i + 1 :]
            if plan := self._opened(x, labels, others, result, self._share(x), _MOST_SUMS):
                yield plan
        if len(sides) == 2:
            first, second = map(self._product_behind_views, node.inputs, sides)
            if first and second:
                plan = self._einsum(first[0] + second[0], result)
                yield plan._replace(work=plan.work - first[1] - second[1])

    def _product(self, x: Value, labels: Labels) -> list[_ChainOperand] | None:
        """Return the two factors of `x` if it is a contraction or an outer product."""
        if node := made_by(x, Contract):
            self.precisions.add(node.op.precision)
            names = {label: object() for label in node.op.summed}
            names.update(zip(node.op.result, labels))
            sides = [[names[label] for label in side] for side in (node.op.left, node.op.right)]
            return list(map(self._factor, node.inputs, sides))
        if node := made_by(x, p.mul):
            (a, left), (b, right) = map(unbroadcast, node.inputs)
            if max(len(left), len(right)) < len({*left, *right}) == x.ndim:
                self.precisions.add(FULL)
                sides = [[labels[d] for d in dims] for dims in (left, right)]
                return list(map(self._factor, (a, b), sides))
        return None

    def _product_behind_views(
        self, x: Value, labels: Labels
    ) -> tuple[list[_ChainOperand], float] | None:
        """Return the factors of a product or of its transpose, and the work that it would save."""
        base, dims = unbroadcast(x)
        factors = base.ndim == x.ndim and self._product(base, [labels[d] for d in dims])
        share = min(self._share(x), self._share(base))
        return (factors, share * self._work(self.producers[base])) if factors else None

    def _opened(
        self,
        x: Value,
        labels: Labels,
        others: list[_ChainOperand],
        result: Labels,
        share: float,
        sums: int,
    ) -> _Plan | None:
        """Plan the einsum of `x` and `others` from the operands of the node that makes `x`.

        That saves a `share` of this node. Return None unless a product is found within `sums`
        additions, or `x` has a structure that saves work.
        """
        if (node := self.producers.get(x)) is None:
            return None
        op, saved = node.op, share * self._work(node)
        theirs = {label for other in others for label in other.labels}
        shape = [self.lengths[label] for label in result]
        step = _NODE + 3 * _ELEMENT * self._size(result) * self._factor(x, labels).repeats

        def opened(y: Value, labels: Labels, result: Labels, sums: int = sums) -> _Plan | None:
            return self._opened(y, labels, others, result, share * self._share(y), sums)

        def best(y: Value, labels: Labels, result: Labels, sums: int = sums) -> _Plan:
            plan = self._einsum([self._factor(y, labels), *others], result)
            other = opened(y, labels, result, sums)
            return other if other and other.work < plan.work else plan

        if factors := self._product(x, labels):
            plan = self._einsum(factors + others, result)
            return _Plan(plan.work - saved, plan.emit, True)
        if sums and (op is p.add or op is p.sub):
            is_square = any(y.value is not None and _unscaled(y.value) is x for y in others)
            if (
                is_square
                or self._size([k for k in labels if k not in result]) > _LONGEST_DISTRIBUTED
            ):
                return None
            a, b = (best(y, labels, result, sums - 1) for y in node.inputs)
            work = a.work + b.work + step - saved
            is_rounded = a.has_product or b.has_product
            return _Plan(work, lambda: op(a.emit(), b.emit()), True) if is_rounded else None
        if op is p.neg:
            return (found := opened(node.inputs[0], labels, result)) and found.then(p.neg)
        if op is p.mul or op is p.div:
            for y, scale in [node.inputs, node.inputs[::-1]][: 2 if op is p.mul else 1]:
                base, dims = unbroadcast(scale)
                if base.ndim < x.ndim and all(labels[d] in result for d in dims):
                    spread = partial(
                        broadcast_in_dim, base, shape, [result.index(labels[d]) for d in dims]
                    )
                    found = opened(y, labels, result)
                    return found and found.then(partial(_scaled, op, spread), step - saved)
        if isinstance(op, Broadcast):
            own = [labels[d] for d in op.dims]
            if all(label in own or label in result for label in labels):
                kept = [label for label in result if label in own or label in theirs]
                plan = best(node.inputs[0], own, kept)
                return plan.then(lambda z: broadcast_in_dim(z, shape, map(result.index, kept)))
        if isinstance(op, Embed) and all(k in result and k not in theirs for k in labels[-2:]):
            order = [*(label for label in result if label not in labels[-2:]), *labels[-2:]]
            plan = best(node.inputs[0], labels[:-1], order[:-1])
            return plan.then(lambda z: broadcast_in_dim(op(z), shape, map(result.index, order)))
        return None

    def _einsum(self, factors: list[_ChainOperand], result: Labels) -> _Plan:
        """Return the cheapest plan for the product of `factors`, summed down to `result`."""
        for i, x in enumerate(factors):
            needed = {*result, *(k for y in factors if y is not x for k in y.labels)}
            if lone := [d for d, label in enumerate(x.labels) if label not in needed]:
                kept = [label for label in x.labels if label in needed]
                summed = _ChainOperand(partial(_summed, x, lone), kept, x.repeats)
                plan = self._einsum([*factors[:i], summed, *factors[i + 1 :]], result)
                work: float = _NODE + _ELEMENT * self._size(x.labels)
                return plan._replace(work=plan.work + work * x.repeats)
        if len(factors) == 1:
            ((emit, labels, _, _),), shape = factors, [self.lengths[label] for label in result]
            return _Plan(0, lambda: broadcast_in_dim(emit(), shape, map(result.index, labels)))
        plans = []
        for a, b in itertools.combinations(factors, 2):
            rest = [x for x in factors if x is not a and x is not b]
            both = dict.fromkeys([*a.labels, *b.labels])
            later = dict.fromkeys([*result, *(label for x in rest for label in x.labels)])
            labels = [label for label in later if label in both]
            moved = sum(map(self._size, (a.labels, b.labels, labels)))
            work = _NODE + self._size(list(both)) + _ELEMENT * moved
            if rest and a.value and b.value and _unscaled(a.value) is _unscaled(b.value):
                work = math.inf
            product = _ChainOperand(
                partial(self._contracted, a, b, labels), labels, max(a.repeats, b.repeats)
            )
            plan = self._einsum([*rest, product], result)
            plans.append(plan._replace(work=plan.work + work * product.repeats))
        return min(plans, key=lambda plan: plan.work)

    def _contracted(self, a: _ChainOperand, b: _ChainOperand, result: Labels) -> Value:
        precision = common_precision(self.precisions)
        return contract(a.emit(), a.labels, b.emit(), b.labels, result, precision)


def _unscaled(x: Value) -> Value:
    """Return the value of which `x` is a transpose, or a multiple along some axes."""
    x = unbroadcast(x)[0]
    if node := made_by(x, p.neg) or made_by(x, p.mul) or made_by(x, p.div):
        whole = [y for y in node.inputs if unbroadcast(y)[0].ndim == x.ndim]
        return _unscaled(whole[0]) if len(whole) == 1 else x
    return x


def _scaled(op: p.Pointwise, scale: Callable[[], Value], x: Value) -> Value:
    return op(x, scale())


def _summed(x: _ChainOperand, dims: Sequence[int]) -> Value:
    return reduce_sum(x.emit(), dims)


def _is_precise(x: Value) -> bool:
    """Return whether `x` has a float type in which another order of sums does no harm."""
    return x.type.is_differentiable and x.dtype.to_real().itemsize >= 4
