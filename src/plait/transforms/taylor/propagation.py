"""The Taylor-mode pass, which gives each value of a graph a truncated series."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from plait.ir import Flags, Graph, Node, Value, current_builder, inline, prune
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.constants import zeros
from plait.ops.markers import Detach
from plait.transforms.analysis import influences, pick
from plait.transforms.mode_agreement import masked_roots
from plait.transforms.simplify import Simplifier, build_flat, simplify
from plait.transforms.taylor.rules import rule_for
from plait.transforms.taylor.series import (
    Coefficient,
    Scaled,
    SeriesRule,
    SeriesTable,
    scaled,
    times,
)
from plait.transforms.taylor.shortcuts import attach_slopes, slope_of
from plait.transforms.taylor.whole_series import emit_whole_series, takes_whole_series

# A symbolic value, and the number of one of its coefficients.
Demand = tuple[Value, int]


@memoised
def taylor_graph(
    graph: Graph, given: tuple[Flags, ...], of: Flags, as_derivatives: bool = False
) -> Graph:
    """Return the graph of `(*inputs, *input terms) -> (*outputs, *output terms)`.

    The terms of a value are its Taylor coefficients from the first on, or with `as_derivatives` its
    derivatives. `given` has for each input a flag for each order, and the unflagged terms are zero.
    Each `of` output has a term of every order.
    """
    graph, count, order = simplify(graph), len(graph.inputs), len(given[0])
    units = _derivative_units(order) if as_derivatives else [Fraction(1)] * order

    def taylor_fn(*values: Value) -> list[Value]:
        terms = iter(values[count:])
        series = [
            [Scaled(x), *[Scaled(next(terms), u) if flag else None for u, flag in zip(units, own)]]
            for x, own in zip(values, given)
        ]
        expansion = _Expansion(graph, series, order)
        table, outputs = expansion.table, expansion.emit(of)
        return [*map(table.primal, outputs)] + [
            term.emit(unit) if (term := table.at(y, k)) else zeros(y.type)
            for y in pick(outputs, of)
            for k, unit in enumerate(units, 1)
        ]

    types = [type for type, own in zip(graph.input_types, given) for _ in range(sum(own))]
    return build_flat(taylor_fn, graph.input_types + types)


def _derivative_units(order: int) -> list[Fraction]:
    """Return the factors that turn the derivatives up to `order` into Taylor coefficients.

    `1 / k!` underflows float32 from order 34, and float16 from order 8. So the curve is traversed
    faster, by a power of two that keeps the factors near to 1.
    """
    speed = 2 ** ((math.factorial(order).bit_length() - 1) // order)
    return [Fraction(speed**k, math.factorial(k)) for k in range(1, order + 1)]


class _Expansion:
    """Emits the coefficients of one flat graph, each when it is first needed.

    Rules add formulas to the symbolic graph, and the nodes of those need rules in turn. That would
    never end for a function such as `lgamma`, but each round needs one coefficient fewer.
    """

    def __init__(self, graph: Graph, series: Sequence[list[Coefficient]], order: int) -> None:
        self.table, self.symbolic = SeriesTable(order), Simplifier()
        with self.symbolic as builder:
            inputs = [builder.input(type) for type in graph.input_types]
            outputs = inline(graph, inputs)
        self.graph = prune(Graph(inputs, builder.nodes, outputs))
        wrt = tuple(any(own[1:]) for own in series)
        self.table.known.update(zip(inputs, series))
        self.table.varying.update(pick(inputs, wrt))
        self._mark_varying(builder.nodes)
        self.masked = masked_roots(self.graph, wrt)
        self.rules: dict[int, SeriesRule] = {}  # by the node's `id`
        self.effects: list[Node] = []  # those of the formulas that have not been emitted yet

    def emit(self, of: Flags) -> Sequence[Value]:
        """Emit the graph with the series of its `of` outputs, and return its symbolic outputs."""
        table, relevant = self.table, influences(self.graph, of)
        for node in self.graph.nodes:
            self._emit_primal(node)
            wanted = [y for y in node.outputs if y in relevant and y in table.varying]
            if wanted and takes_whole_series(node.op):
                self._extend_whole(node, table.order)
            for y in wanted:
                self._require(y, table.order)
                if not any(table.known[y][1:]):
                    table.varying.remove(y)
                elif y not in self.masked:
                    self._shorten_derivatives(node)
            while self.effects:
                self._emit_primal(self.effects.pop(0))
        return self.graph.outputs

    def _shorten_derivatives(self, node: Node) -> None:
        """Give the finished series of an elementwise function its short derivative."""
        rule = self.rules.get(id(node))
        if rule and rule.lag and rule.reads:
            tangent = self.symbolic.producers.get(rule.reads[0])
            if slope := slope_of(node, tangent, self.table):
                self._require(slope, self.table.order)
                attach_slopes(node, slope, self.table)

    def _mark_varying(self, nodes: Sequence[Node]) -> None:
        varying = self.table.varying
        for op, inputs, outputs, _ in nodes:
            if not isinstance(op, Detach) and not varying.isdisjoint(inputs):
                varying.update(y for y in outputs if y.type.is_differentiable)

    def _emit_primal(self, node: Node) -> None:
        """Emit the node at `t = 0`, unless that has been done."""
        if not node.outputs or not self.table.known[node.outputs[0]]:
            for x in node.inputs:
                self._require(x, 0)
            self._extend(node, 0)

    def _require(self, value: Value, order: int) -> None:
        """Emit the coefficients of `value` up to `order`, after all those that they read.

        The formula of a user's `backward` can be too long for Python's stack, so this has its own.
        """
        table, stack = self.table, [(value, order)]
        while stack:
            x = stack[-1][0]
            if self._is_known(*stack[-1]):
                stack.pop()
                continue
            k, integral = len(table.known[x]), table.integrals.get(x)
            if integral is None:
                stack += self._advance(self.symbolic.producers[x], k)
            elif self._is_known(integral, k + 1):
                table.known[x].append(times(table.at(integral, k + 1), k + 1))
            else:
                stack.append((integral, k + 1))

    def _is_known(self, x: Value, k: int) -> bool:
        return len(self.table.known[x]) > (k if x in self.table.varying else 0)

    def _advance(self, node: Node, k: int) -> list[Demand]:
        """Emit coefficient `k` of the node's results, or else return those that must come first."""
        if missing := [(x, k) for x in node.inputs if not self._is_known(x, k)]:
            return missing
        if k and not any(self.table.at(x, j) for x in node.inputs for j in range(1, k + 1)):
            self._append(node, [None] * len(node.outputs))
        elif k and takes_whole_series(node.op):
            # Only a formula's nodes get here. Their operands may depend on these very results.
            self._extend_whole(node, k)
        else:
            reads = [(x, k - self._rule(node).lag) for x in self._rule(node).reads] if k else []
            if missing := [demand for demand in reads if not self._is_known(*demand)]:
                return missing
            self._extend(node, k)
        return []

    def _rule(self, node: Node) -> SeriesRule:
        if id(node) not in self.rules:
            with self.symbolic as builder:
                builder.source, start = node.source, len(builder.nodes)
                self.rules[id(node)] = rule_for(node, self.table)
            self._mark_varying(builder.nodes[start:])
            self.effects += [new for new in builder.nodes[start:] if new.op.has_effects]
        return self.rules[id(node)]

    def _extend(self, node: Node, k: int) -> None:
        """Emit coefficient `k` of the node's results. All that it reads must be known."""
        current_builder().source = node.source
        if k == 0:
            results = node.op.emit(*map(self.table.primal, node.inputs))
            self._append(node, [*map(Scaled, results)])
            return
        found = self._rule(node).emit(k)
        if not self.masked.isdisjoint(node.outputs):
            found = [term and self._without_spurious_nans(node, k, term) for term in found]
        self._append(node, found)

    def _extend_whole(self, node: Node, order: int) -> None:
        """Emit the coefficients up to `order` for a node that `takes_whole_series`."""
        table, current_builder().source = self.table, node.source
        terms = [
            [(term := table.at(x, k)) and term.emit() for k in range(1, order + 1)]
            for x in node.inputs
        ]
        found: Sequence[Sequence[Value | None]] = [[None] * order] * len(node.outputs)
        if any(map(any, terms)):
            inputs = [*map(table.primal, node.inputs)]
            found = emit_whole_series(node.op, inputs, terms, taylor_graph)
        for y, own in zip(node.outputs, found):
            table.known[y] += map(scaled, own[len(table.known[y]) - 1 :])

    def _append(self, node: Node, coefficients: Sequence[Coefficient]) -> None:
        for y, coefficient in zip(node.outputs, coefficients, strict=True):
            self.table.known[y].append(coefficient)

    def _without_spurious_nans(self, node: Node, k: int, term: Scaled) -> Scaled:
        """Emit a coefficient of a masked root with zeros for NaNs where its operands are constant.

        Such a NaN is an infinite derivative times a zero, which reverse mode would mask out.
        """
        terms = [self.table.at(x, j) for j in range(1, k + 1) for x in node.inputs]
        varies = functools.reduce(p.bitwise_or, [p.ne(each.value, 0) for each in terms if each])
        is_kept = p.bitwise_or(varies, p.eq(term.value, term.value))
        return term._replace(value=p.keep_where(is_kept, term.value))
