"""Values whose derivatives follow the user's rules, not the operations that computed them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait.ir import Builder, Graph, Node, Type, Value, current_builder, inline, interpret, prune
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.base import Tangent, VjpOp
from plait.ops.constants import Basis, or_zeros, zeros
from plait.ops.contraction import contract
from plait.ops.foreign import Foreign, undefined_derivative
from plait.ops.layout import reduce_sum, repeat_in_front, reshape
from plait.ops.markers import Detach, Marker, Overwrite
from plait.transforms.analysis import Flags, dependents, pick, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.derivatives import vjp_graph
from plait.transforms.simplify import build_flat, drop_markers, simplify

Values = Sequence[Value]
Tangents = Sequence[Tangent]


class Rules:
    """The derivatives of a `Custom` node. They are hashable, and equal ones emit equal nodes."""

    name: str

    def vjp(self, inputs: Values, outputs: Values, cotangents: Tangents, wanted: Flags) -> Tangents:
        raise NotImplementedError

    def jvp(self, inputs: Values, outputs: Values, tangents: Tangents) -> Tangents:
        raise NotImplementedError

    def map(self, inputs: Values, batched: Flags, size: int) -> Values | None:
        """The outputs for a whole batch, if there is a rule of the user's for them."""
        return None


@dataclass(frozen=True)
class Custom(Marker, VjpOp):
    """Its first `count` inputs, with the derivatives that `rules` give."""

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
        if (own := self.rules.map(inputs, flags, size)) is not None:
            results = [Detach()(y) for y in own]
        else:
            results = [y if m else repeat_in_front(y, size) for y, m in zip(inputs[:count], flags)]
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
    """`rules` for each example. A rule need not be linear, so shared inputs are summed last."""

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

        found = self._for_each(rule, inputs, outputs, cotangents, (True,) * len(outputs))
        return [c if c is None or m else reduce_sum(c, [0]) for c, m in zip(found, self.batched)]

    def jvp(self, inputs: Values, outputs: Values, tangents: Tangents) -> Tangents:
        return self._for_each(self.rules.jvp, inputs, outputs, tangents, self.batched)

    def _for_each(
        self, rule: Callable[..., Tangents], xs: Values, ys: Values, seeds: Tangents, flags: Flags
    ) -> Tangents:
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

        types = [x.type.with_shape(x.shape[1:]) if m else x.type for x, m in zip(operands, batched)]
        graph = batch_graph(build_flat(one_example, types), batched, self.size)
        return unpick(inline(graph, operands), present)


@dataclass(frozen=True)
class Refuse(Marker, p.Elementwise):
    """A value that a rule of `function` reads, where that rule has no derivative."""

    function: str
    is_marked: bool  # with `once_differentiable`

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
    """A traced `backward` or `jvp`: `(*known values, *seeds) -> derivatives`.

    It has seeds where `given` says, serves what `wanted` says, and returns those that are `found`.
    """

    graph: Graph
    given: Flags
    wanted: Flags
    found: Flags
    # Where its known values stand among the node's inputs and outputs.
    slots: tuple[int, ...] = ()

    def __call__(self, values: Values, seeds: Tangents) -> Tangents:
        known = [values[i] for i in self.slots]
        types = self.graph.input_types[len(known) :]
        filled = [or_zeros(*pair) for pair in zip(pick(seeds, self.given), types)]
        return unpick(inline(self.graph, [*known, *filled]), self.found)

    def transposed(self, values: Values, seeds: Tangents) -> Tangents:
        """The rule is linear in its seeds, so its own pullback, anywhere, is its transpose."""
        known, seeds = [values[i] for i in self.slots], pick(seeds, self.found)
        of = tuple(seed is not None for seed in seeds)
        if not any(of):
            return [None] * len(self.given)
        wrt = (False,) * len(known) + (True,) * sum(self.given)
        origin = [zeros(type) for type in self.graph.input_types[len(known) :]]
        if (graph := _unhindered(self.graph, wrt)) is None:
            rows = [self._by_rows(known, origin, i, seeds) for i in range(len(origin))]
            return unpick(rows, self.given)
        twice = vjp_graph(graph, wrt, of)
        twice = prune(twice, twice.outputs[len(of) :], effects=False)
        return unpick(inline(twice, [*known, *origin, *filter(None, seeds)]), self.given)

    def _by_rows(self, known: Values, origin: Values, at: int, seeds: Tangents) -> Value:
        """One result of the transpose, from the rule's matrix. This asks only for its values."""
        like = origin[at].type
        basis = reshape(Basis(like.size, like.dtype, like.device)(), (like.size, *like.shape))
        batched = tuple(i == len(known) + at for i in range(len(self.graph.inputs)))
        graph = batch_graph(self.graph, batched, like.size)

        def products(units: Value) -> Value:
            blocks = inline(graph, [*known, *origin[:at], units, *origin[at + 1 :]])
            sums = []
            for block, seed in zip(blocks, seeds):
                if seed is not None:
                    axes = range(1, block.ndim)
                    product = contract(p.conj(block), range(block.ndim), seed, axes, [0])
                    sums.append(p.cast(p.real(product), like.dtype.to_real()))
            return reshape(functools.reduce(p.add, sums), like.shape)

        if not like.dtype.is_complex:
            return products(basis)
        return p.make_complex(products(basis), products(basis * 1j))


@memoised
def _unhindered(graph: Graph, seeds: Flags) -> Graph | None:
    """`graph` without the markers that would stop a derivative with respect to the seeds.

    None if the seeds pass through code that may not have that derivative.
    """
    graph = simplify(graph)
    linear = dependents(graph, seeds)
    if not all(_can_transpose(node, linear) for node in graph.nodes):
        return None

    def rule(node: Node, operands: Values) -> Values:
        is_hindrance = isinstance(node.op, Detach | Refuse | Overwrite) and node.inputs[0] in linear
        return operands[:1] if is_hindrance else node.op.emit(*operands)

    return build_flat(lambda *inputs: interpret(graph, inputs, rule), graph.input_types)


def _can_transpose(node: Node, linear: set[Value]) -> bool:
    op, inputs, outputs, _ = node
    wanted = [x in linear and x.type.is_differentiable for x in inputs]
    if not isinstance(op, Custom | Foreign) or not any(wanted):
        return True
    if isinstance(op, Foreign):
        return False
    wanted[: op.count] = [False] * op.count
    cotangents = [y if y.type.is_differentiable else None for y in outputs]
    try:
        with Builder():
            return all(pick(op.vjp(inputs, outputs, cotangents, wanted), wanted))
    except NotImplementedError:
        return False


@memoised
def non_differentiable(graph: Graph, function: str, is_marked: bool) -> Graph:
    """`graph`, as a rule that has no derivative of its own."""
    plain = drop_markers(simplify(graph))

    def apply(*inputs: Value) -> list[Value]:
        return inline(plain, [Refuse(function, is_marked)(x) for x in inputs])

    return build_flat(apply, graph.input_types)
