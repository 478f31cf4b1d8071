"""Moving work out of the running sums of a scan, and to after its last step.

The VJP of a scan carries a sum over the steps for the gradient of each constant. A term of it is
often much larger than what it is made from, or is summed over a batch:

    before                                  after
    for t:                                  for t:
        dw += outer(h, delta)                   hs[t], deltas[t] = h, delta
        db += delta.sum(0)                      total += delta
                                            dw += hs.T @ deltas
                                            db += total.sum(0)

The steps then do less, and no longer mix the examples of a batch.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from plait.ir import Builder, Graph, Node, Value, inline, prune
from plait.ir.sizes import estimate
from plait.ops import pointwise as p
from plait.ops.base import Primitive, is_linear_in
from plait.ops.constants import zeros
from plait.ops.contraction import Contract, contract
from plait.ops.indexing import ScatterAdd
from plait.ops.layout import Broadcast, Sum, move_axis, reduce_sum
from plait.ops.precision import FULL, FlagValues
from plait.transforms.analysis import dependents
from plait.transforms.control.fission import operand_types
from plait.transforms.control.scan import Recurrence, Scan
from plait.transforms.simplify import build_flat

_LEAST_GROWTH = 3  # a product is formed from stacked factors if it is this many times their size


class _Product(NamedTuple):
    """An einsum of two values, as the arguments of `contract`."""

    a: Value
    left: tuple[int, ...]
    b: Value
    right: tuple[int, ...]
    result: tuple[int, ...]
    precision: FlagValues = FULL


# Emits a sum over the steps, after the loop. It takes the functions that give, for a value of the
# body: its own running sum, its stack, and its value if that is the same in each step.
_Lookup = Callable[[Value], Value]
_Total = Callable[[_Lookup, _Lookup, _Lookup], Value]


def with_deferred_sums(scan: Scan, batch_sums: bool) -> Graph | None:
    """Return a graph with the values of `scan`, up to rounding, or None if nothing can move.

    Large products always move. With `batch_sums`, so do sums along an axis, although the loop then
    carries more.
    """
    body, count = scan.body, scan.carries
    deferral = _Deferral(scan, batch_sums)
    moved = {
        i: [(op, deferral.total(x)) for op, x in terms]
        for i, terms in deferral.terms.items()
        if any(deferral.gains(x) for _, x in terms)
    }
    if not moved:
        return None
    kept = [i for i in range(count) if i not in moved]
    sums = {x: Value(x.type) for x in deferral.summed}
    stacked = [x for x in deferral.stacked if x not in scan.grouped(body.inputs)[1]]
    with deferral.builder as builder:
        following = [total + x for x, total in sums.items()]
    step = Graph(
        [*[body.inputs[i] for i in kept], *sums.values(), *body.inputs[count:]],
        [*body.nodes, *builder.nodes],
        [*[body.outputs[i] for i in kept], *following, *body.outputs[count:], *stacked],
    )
    loop = replace(scan, body=prune(step), carries=len(kept) + len(sums))

    def deferred(*inputs: Value) -> list[Value]:
        firsts = [*[inputs[i] for i in kept], *[zeros(x.type) for x in sums]]
        found = loop.emit(*firsts, *inputs[count:])
        results = found[loop.carries : len(found) - len(stacked)]
        totals = dict(zip(sums, found[len(kept) :]))
        stacks = dict(zip([*body.inputs, *stacked], [*inputs, *found[len(found) - len(stacked) :]]))

        def invariant(x: Value) -> Value:
            return inline(prune(body, [x], effects=False), inputs)[0]

        carries = dict(zip(kept, found))
        for i, terms in moved.items():
            carries[i] = inputs[i]
            for op, total in terms:
                carries[i] = op(
                    carries[i], total(totals.__getitem__, stacks.__getitem__, invariant)
                )
        return [*[carries[i] for i in range(count)], *results]

    return build_flat(deferred, operand_types(scan))


class _Deferral:
    """Finds the running sums of a scan, and how to compute each term's total after the loop.

    For that, the loop must carry sums of the values in `summed`, and return those in `stacked`.
    `builder` collects the nodes that it needs besides its own.
    """

    def __init__(self, scan: Scan, batch_sums: bool) -> None:
        body, count = scan.body, scan.carries
        self.batch_sums, self.builder = batch_sums, Builder()
        self.producers = {y: node for node in body.nodes for y in node.outputs}
        self.uses = Counter([*[x for node in body.nodes for x in node.inputs], *body.outputs])
        self.changing = dependents(body, [i < count + scan.slices for i in range(len(body.inputs))])
        pairs = enumerate(zip(body.inputs[:count], body.outputs))
        self.terms = {i: terms for i, pair in pairs if (terms := self._terms(*pair))}
        others = [y for i, y in enumerate(body.outputs) if i not in self.terms]
        self.needed = {y for node in prune(body, others).nodes for y in node.outputs}
        self.summed: dict[Value, None] = {}
        self.stacked: dict[Value, None] = {}
        self.gains = cache(self._gains)

    def _terms(self, old: Value, new: Value) -> list[tuple[Any, Value]]:
        """Return what a step adds to or subtracts from a carry that it reads for nothing else."""
        chain = {old: list[tuple[Any, Value]]()} if old.dtype.is_floating_point else {}
        for y, node in self.producers.items():
            orders = [node.inputs, node.inputs[::-1]][: 1 + (node.op is p.add)]
            for x, term in orders if node.op is p.add or node.op is p.sub else ():
                if x in chain and self.uses[x] == 1:
                    chain[y] = [*chain[x], (node.op, term)]
        return chain.get(new, []) if self.uses[new] == 1 else []

    def _movable(self, x: Value) -> Node | None:
        """Return the node that makes `x`, if only running sums need it and it changes."""
        node = self.producers.get(x)
        if node is None or x in self.needed or x not in self.changing or len(node.outputs) > 1:
            return None
        return node if isinstance(node.op, Primitive) and not node.op.has_effects else None

    def _linear_operands(self, node: Node) -> list[Value]:
        """Return the operands that change, if the node is linear in them and keeps their dtype."""
        positions = [i for i, x in enumerate(node.inputs) if x in self.changing]
        operands = [node.inputs[i] for i in positions]
        is_typed = all(x.dtype == node.outputs[0].dtype for x in operands)
        return operands if is_typed and is_linear_in(node, positions) else []

    def _product(self, node: Node) -> _Product | None:
        """Return the node as an einsum of two values that change, if it is one."""
        if not self.changing.issuperset(node.inputs):
            return None
        if isinstance(node.op, Contract):
            (a, b), op = node.inputs, node.op
            found = _Product(a, op.left, b, op.right, op.result, op.precision)
        elif node.op is p.mul:
            labels = tuple(range(node.outputs[0].ndim))
            (a, left), (b, right) = (
                (made.inputs[0], made.op.dims)
                if (made := self.producers.get(x)) and isinstance(made.op, Broadcast)
                else (x, labels)
                for x in node.inputs
            )
            if {*left, *right} != set(labels):
                return None
            found = _Product(a, left, b, right, labels)
        else:
            return None
        # Stacking the results of an inner loop would undo a checkpoint.
        makers = [self.producers.get(x) for x in (found.a, found.b)]
        return None if any(x and isinstance(x.op, Recurrence) for x in makers) else found

    def _widened(self, product: _Product) -> _Product:
        """Return the product without its sum along the longest axis, if `batch_sums` move."""
        lengths = dict(zip(product.left + product.right, product.a.shape + product.b.shape))
        summed = [label for label in product.left if label not in product.result]
        if not self.batch_sums or not summed:
            return product
        longest = max(lengths, key=lambda label: estimate(lengths[label]))
        batch = product.result[:1] == product.left[:1] == product.right[:1]
        if batch and longest not in summed:
            return product
        kept = max(summed, key=lambda label: estimate(lengths[label]))
        return product._replace(result=(kept, *product.result))

    def _is_large(self, product: _Product) -> bool:
        a, left, b, right, result, _ = self._widened(product)
        lengths = dict(zip(left + right, a.shape + b.shape))
        size = math.prod(estimate(lengths[label]) for label in result)
        return size > _LEAST_GROWTH * (estimate(a.type.size) + estimate(b.type.size))

    def _gains(self, x: Value) -> bool:
        """Return whether there is a better way to sum `x` over the steps than to carry its sum."""
        if (node := self._movable(x)) is None:
            return False
        if product := self._product(node):
            return self._is_large(product) or self._widened(product) != product
        if self._is_scatter(node):
            return True
        operands = self._linear_operands(node)
        is_sum = self.batch_sums and isinstance(node.op, Sum | Contract)
        return bool(operands) and (is_sum or any(map(self.gains, operands)))

    def _is_scatter(self, node: Node) -> bool:
        """Return whether the node adds to a few rows of a table, as an embedding's VJP does."""
        if not isinstance(node.op, ScatterAdd) or not self.changing.issuperset(node.inputs):
            return False
        picked, table = (estimate(x.type.size) for x in (node.inputs[0], node.outputs[0]))
        return table > _LEAST_GROWTH * picked or (self.batch_sums and not node.op.batch_rank)

    def total(self, x: Value) -> _Total:
        """Return the function that emits the sum of `x` over the steps."""
        if not self.gains(x):
            self.summed[x] = None
            return lambda summed, stack, invariant: summed(x)
        node = self.producers[x]
        if (product := self._product(node)) and self._is_large(product):
            a, left, b, right, result, precision = product
            self.stacked.update(dict.fromkeys([a, b]))
            return lambda summed, stack, invariant: contract(
                stack(a), ("step", *left), stack(b), ("step", *right), result, precision
            )
        if product:
            with self.builder:
                self.builder.source = node.source
                wide = contract(*self._widened(product))
            self.summed[wide] = None
            return lambda summed, stack, invariant: reduce_sum(summed(wide), [0])
        if self._is_scatter(node):
            self.stacked.update(dict.fromkeys(node.inputs))
            return lambda summed, stack, invariant: node.op(
                *[move_axis(stack(y), 0, node.op.batch_rank) for y in node.inputs]
            )
        totals = {y: self.total(y) for y in self._linear_operands(node)}

        def linear(*lookups: _Lookup) -> Value:
            operands: Sequence[Value] = [
                totals[y](*lookups) if y in totals else lookups[-1](y) for y in node.inputs
            ]
            return node.op(*operands)

        return linear
