"""Custom derivative rules, such as those of an `autograd.Function`, as ops in a graph."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait.ir import Flags, Graph, Type, Value, current_builder, inline, prune
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.base import Tangent, VjpOp
from plait.ops.constants import Iota, or_zeros, zeros
from plait.ops.foreign import undefined_derivative
from plait.ops.layout import broadcast_in_dim, reduce_sum, repeat_in_front, reshape
from plait.ops.markers import Detach, Marker, Overwrite
from plait.transforms.analysis import dependents, pick, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.simplify import build_flat, drop_markers, simplify

Values = Sequence[Value]
Tangents = Sequence[Tangent]


class Rules:
    """The derivative rules of a `Custom` op.

    Instances must be hashable, and equal instances must emit equal nodes.
    """

    name: str

    def vjp(self, inputs: Values, outputs: Values, cotangents: Tangents, wanted: Flags) -> Tangents:
        raise NotImplementedError

    def jvp(self, inputs: Values, outputs: Values, tangents: Tangents) -> Tangents:
        raise NotImplementedError

    def map(self, inputs: Values, batched: Flags, size: int) -> Values | None:
        """Emit the batched outputs by the user's `vmap` rule, or return None if there is none."""
        return None


@dataclass(frozen=True)
class Custom(Marker, VjpOp):
    """Returns its first `count` inputs unchanged, with the derivatives that `rules` define.

    Those inputs are the results of the user's function. The others are operands of the rules.
    """

    rules: Rules = field(repr=False)
    count: int = field(repr=False)

    @property
    def name(self) -> str:
        return f"Custom[{self.rules.name}]"

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, *inputs: Type) -> list[Type]:
        return list(inputs[: self.count])

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        return inputs[: self.count]

    def batch_some(self, inputs: Values, batched: Sequence[bool], size: int) -> Any:
        count, flags = self.count, tuple(batched)
        if (custom_results := self.rules.map(inputs, flags, size)) is not None:
            results = [Detach()(y) for y in custom_results]
        else:
            results = [
                y if is_batched else repeat_in_front(y, size)
                for y, is_batched in zip(inputs[:count], flags)
            ]
        rules = _Batched(self.rules, (True,) * count + flags[count:], size)
        return Custom(rules, count).emit(*results, *inputs[count:])

    def jvp(self, inputs: Values, outputs: Values, tangents: Any) -> Any:
        return self.rules.jvp(inputs, outputs, tangents)

    def vjp(
        self, inputs: Values, outputs: Values, cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        return self.rules.vjp(inputs, outputs, cotangents, tuple(wanted))


@dataclass(frozen=True)
class _Batched(Rules):
    """`rules`, batched over `size` examples.

    A user's rule need not be linear in the cotangents. So it is applied to each example, and the
    cotangents of unbatched inputs are summed over the batch only afterwards.
    """

    rules: Rules
    batched: Flags
    size: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.rules.name

    def vjp(self, inputs: Values, outputs: Values, cotangents: Tangents, wanted: Flags) -> Tangents:
        def rule(*groups: Any) -> Tangents:
            found = self.rules.vjp(groups[0], groups[1], groups[2], wanted)
            return unpick(pick(found, wanted), wanted)

        found = self._emit_batched(rule, inputs, outputs, cotangents, (True,) * len(outputs))
        return [
            c if c is None or is_batched else reduce_sum(c, [0])
            for c, is_batched in zip(found, self.batched)
        ]

    def jvp(self, inputs: Values, outputs: Values, tangents: Tangents) -> Tangents:
        return self._emit_batched(self.rules.jvp, inputs, outputs, tangents, self.batched)

    def _emit_batched(
        self, rule: Callable[..., Tangents], xs: Values, ys: Values, seeds: Tangents, flags: Flags
    ) -> Tangents:
        """Emit `rule(xs, ys, seeds)` for the whole batch. `flags` says which seeds are batched."""
        given = [seed is not None for seed in seeds]
        operands = [*xs, *ys, *filter(None, seeds)]
        batched = (*self.batched, *[True] * len(ys), *pick(flags, given))
        source, present = current_builder().source, list[bool]()

        def one_example(*values: Value) -> list[Value]:
            current_builder().source = source
            known = len(xs) + len(ys)
            found = rule(values[: len(xs)], values[len(xs) : known], unpick(values[known:], given))
            present.extend(y is not None for y in found)
            return list(filter(None, found))

        types = [
            x.type.with_shape(x.shape[1:]) if is_batched else x.type
            for x, is_batched in zip(operands, batched)
        ]
        graph = batch_graph(build_flat(one_example, types), batched, self.size)
        return unpick(inline(graph, operands), present)


@dataclass(frozen=True)
class Refuse(Marker, p.Elementwise):
    """An identity that raises when it is differentiated.

    It wraps the inputs of a derivative rule of `function` that is not itself differentiable.
    """

    function: str
    is_marked: bool  # whether the rule is decorated with `once_differentiable`

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        return x

    def jvp(self, inputs: Values, outputs: Values, tangents: Any) -> Any:
        raise undefined_derivative(self.function, self.is_marked, current_builder().source)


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
    # The position of each primal in the node's `(*inputs, *outputs)`.
    slots: tuple[int, ...] = ()
    # The graph as it was traced, before any primals were built into it, and which of its primals
    # were scalars equal to zero.
    as_traced: tuple[Graph, Flags] | None = field(default=None, repr=False)

    def __call__(self, values: Values, seeds: Tangents) -> Tangents:
        primals = [values[i] for i in self.slots]
        types = self.graph.input_types[len(primals) :]
        filled = [or_zeros(*pair) for pair in zip(pick(seeds, self.given), types)]
        results = inline(self.graph, [*primals, *filled])
        if _divides_by(self.graph, (False,) * len(primals) + (True,) * len(filled)):
            results = self._extended_to_zero(primals, filled, results)
        return unpick(results, self.found)

    def _extended_to_zero(self, primals: Values, seeds: Values, results: Values) -> list[Value]:
        """Emit `results`, with zeros where all seeds are zero and the rule gave NaN for them.

        Batching and control flow give zeros to a rule that autograd would not call. There the rule
        is taken to be `rule(u + seeds) - rule(u)` for some `u`, which also has the derivatives of
        a linear function.
        """
        device = seeds[0].type.device
        has_nan = _any([p.ne(y, y) for y in results], device)
        fails = p.bitwise_and(has_nan, p.bitwise_not(_any([p.ne(x, 0) for x in seeds], device)))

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


@memoised
def _divides_by(graph: Graph, seeds: Flags) -> bool:
    """Return whether an output may come from dividing by a value that depends on the `seeds`."""
    graph = prune(simplify(graph), effects=False)
    varying = dependents(graph, seeds)
    for op, inputs, _, _ in graph.nodes:
        if varying.isdisjoint(inputs[1:] if op is p.div else inputs):
            continue
        if op in (p.div, p.rsqrt, p.tensor_power) or (isinstance(op, p.Power) and op.exponent < 0):
            return True
        if any(_divides_by(body, (True,) * len(body.inputs)) for body in op.subgraphs):
            return True
    return False


@memoised
def non_differentiable(graph: Graph, function: str, is_marked: bool) -> Graph:
    """Return `graph` with each input wrapped in `Refuse`, so that differentiating it raises."""
    plain = drop_markers(simplify(graph))

    def apply(*inputs: Value) -> list[Value]:
        return inline(plain, [Refuse(function, is_marked)(x) for x in inputs])

    return build_flat(apply, graph.input_types)
