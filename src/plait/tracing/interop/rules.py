"""A traced derivative rule, and its use on cotangents that are zero."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from plait.ir import Flags, Graph, Type, Value, inline, prune
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.constants import Iota, or_zeros, zeros
from plait.ops.layout import broadcast_in_dim, reduce_sum, reshape
from plait.ops.markers import Detach, Overwrite
from plait.tracing.interop.linearity import Terms, output_terms, union
from plait.transforms.analysis import dependents, pick, unpick
from plait.transforms.control.while_loop import While
from plait.transforms.custom import Tangents, Values
from plait.transforms.simplify import simplify


@dataclass(frozen=True)
class Rule:
    """A traced `backward` or `jvp`, whose `graph` maps `(*primals, *seeds)` to derivatives.

    The seeds are cotangents for a `backward`, and tangents for a `jvp`. `given` flags the seeds
    that the graph takes, `wanted` the derivatives that it was traced for, and `found` those that it
    returns.
    """

    graph: Graph
    given: Flags
    wanted: Flags
    found: Flags
    # The graph as it was traced, before any primals were built into it, and which of its primals
    # were scalars equal to zero.
    as_traced: tuple[Graph, Flags] = field(repr=False)
    # The position of each primal in the node's `(*inputs, *outputs)`.
    slots: tuple[int, ...] = ()

    def __call__(self, values: Values, seeds: Tangents) -> Tangents:
        primals = [values[i] for i in self.slots]
        types = self.graph.input_types[len(primals) :]
        filled = [or_zeros(*pair) for pair in zip(pick(seeds, self.given), types)]
        results = inline(self.graph, [*primals, *filled])
        is_seed = (False,) * len(primals) + (True,) * len(filled)
        if _may_degenerate(self.graph, is_seed) and union(self.terms()) & Terms.NONLINEAR:
            results = self._extended_to_zero(primals, filled, results)
        return unpick(results, self.found)

    def terms(self) -> Sequence[Terms]:
        """Return the terms of each result, as a function of the seeds."""
        graph, are_zero = self.as_traced
        primals = [Terms.NONE if flag else Terms.CONSTANT for flag in are_zero]
        return output_terms(graph, (*primals, *[Terms.LINEAR] * sum(self.given)), is_body=False)

    def adds_constant(self) -> bool:
        """Return whether a result may have a term that does not depend on the seeds."""
        return bool(union(self.terms()) & Terms.CONSTANT)

    def is_linear(self) -> bool:
        """Return whether the rule is provably linear in the seeds."""
        return not union(self.terms()) & ~Terms.LINEAR

    def _extended_to_zero(self, primals: Values, seeds: Values, results: Values) -> list[Value]:
        """Emit `results`, extended linearly to where all seeds are zero.

        Batching and control flow give zeros to a rule that autograd would not call. A rule that
        normalises them returns NaN, which becomes zero. A loop to a tolerance takes no step, and so
        has no derivative. In both cases the derivatives are those of `rule(u + seeds) - rule(u)`.
        """
        device = seeds[0].type.device
        fails = _any([p.ne(y, y) for y in results], device)
        if _has_loop(simplify(self.graph)):
            fails = p.bitwise_or(fails, _are_zero(results, device))
        fails = p.bitwise_and(fails, _are_zero(seeds, device))

        def choose(failed: Value, otherwise: Value) -> Value:
            mask = broadcast_in_dim(p.to_device(fails, failed.type.device), failed.shape, ())
            return p.where(mask, failed, otherwise)

        pure = prune(self.graph, effects=False)
        moved = [choose(x + irregular(x.type), x) for x in seeds]
        at_u = inline(pure, [*primals, *map(Detach(), moved)])
        return [
            Overwrite(detached=True)(Detach()(choose(zeros(y.type), y)), choose(a - b, a))
            for y, a, b in zip(results, inline(pure, [*primals, *moved]), at_u)
        ]


def irregular(type: Type) -> Value:
    """Emit a fixed tensor whose elements lie between 0.5 and 1.5, and follow no pattern."""
    index = Iota(type.size, type.device)()
    noise = p.sin(p.cast(index * index, torch.float32)) * 0.5 + 1
    return reshape(p.cast(noise, type.dtype), type.shape)


def _any(masks: Values, device: torch.device) -> Value:
    counts = [p.to_device(reduce_sum(p.cast(mask, torch.int64)), device) for mask in masks]
    return p.gt(functools.reduce(p.add, counts), 0)


def _are_zero(values: Values, device: torch.device) -> Value:
    return p.bitwise_not(_any([p.ne(x, 0) for x in values], device))


def _has_loop(graph: Graph) -> bool:
    ops = [node.op for node in graph.nodes]
    return any(isinstance(op, While) or any(map(_has_loop, op.subgraphs)) for op in ops)


@memoised
def _may_degenerate(graph: Graph, seeds: Flags) -> bool:
    """Return whether an output may come from dividing by the `seeds`, or from a loop on them."""
    graph = prune(simplify(graph), effects=False)
    varying = dependents(graph, seeds)
    for op, inputs, _, _ in graph.nodes:
        if varying.isdisjoint(inputs[1:] if op is p.div else inputs):
            continue
        if op in (p.div, p.rsqrt, p.tensor_power) or (isinstance(op, p.Power) and op.exponent < 0):
            return True
        if isinstance(op, While):
            return True
        if any(_may_degenerate(body, (True,) * len(body.inputs)) for body in op.subgraphs):
            return True
    return False
