"""Custom derivative rules, such as those of an `autograd.Function`, as ops in a graph."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait.ir import (
    Builder,
    Flags,
    Graph,
    Node,
    Type,
    Value,
    current_builder,
    inline,
    interpret,
    prune,
)
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.base import Tangent, VjpOp
from plait.ops.constants import Basis, or_zeros, zeros
from plait.ops.contraction import contract
from plait.ops.foreign import Foreign, undefined_derivative
from plait.ops.layout import reduce_sum, repeat_in_front, reshape
from plait.ops.markers import Detach, Marker, Overwrite
from plait.transforms.analysis import dependents, pick, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.derivatives import vjp_graph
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

    def __call__(self, values: Values, seeds: Tangents) -> Tangents:
        primals = [values[i] for i in self.slots]
        types = self.graph.input_types[len(primals) :]
        filled = [or_zeros(*pair) for pair in zip(pick(seeds, self.given), types)]
        return unpick(inline(self.graph, [*primals, *filled]), self.found)

    def transposed(self, values: Values, seeds: Tangents) -> Tangents:
        """Emit the transpose of the rule, which turns a VJP into a JVP or the reverse.

        The rule is linear in its seeds, so its transpose is its VJP at any seeds. Zeros are used.
        """
        primals, seeds = [values[i] for i in self.slots], pick(seeds, self.found)
        of = tuple(seed is not None for seed in seeds)
        if not any(of):
            return [None] * len(self.given)
        wrt = (False,) * len(primals) + (True,) * sum(self.given)
        zero_seeds = [zeros(type) for type in self.graph.input_types[len(primals) :]]
        if (graph := _without_gradient_stops(self.graph, wrt)) is None:
            rows = [
                self._transpose_by_matrix(primals, zero_seeds, i, seeds)
                for i in range(len(zero_seeds))
            ]
            return unpick(rows, self.given)
        transpose = vjp_graph(graph, wrt, of)
        transpose = prune(transpose, transpose.outputs[len(of) :], effects=False)
        return unpick(inline(transpose, [*primals, *zero_seeds, *filter(None, seeds)]), self.given)

    def _transpose_by_matrix(
        self, primals: Values, zero_seeds: Values, at: int, seeds: Tangents
    ) -> Value:
        """Emit result `at` of the transpose, by building the rule's matrix from basis vectors.

        This only evaluates the rule, so it works for one that cannot be differentiated.
        """
        like = zero_seeds[at].type
        basis = reshape(Basis(like.size, like.dtype, like.device)(), (like.size, *like.shape))
        batched = tuple(i == len(primals) + at for i in range(len(self.graph.inputs)))
        graph = batch_graph(self.graph, batched, like.size)

        def dot_with_seeds(basis_vectors: Value) -> Value:
            blocks = inline(
                graph, [*primals, *zero_seeds[:at], basis_vectors, *zero_seeds[at + 1 :]]
            )
            sums = []
            for block, seed in zip(blocks, seeds):
                if seed is not None:
                    axes = range(1, block.ndim)
                    product = contract(p.conj(block), range(block.ndim), seed, axes, [0])
                    sums.append(p.cast(p.real(product), like.dtype.to_real()))
            return reshape(functools.reduce(p.add, sums), like.shape)

        if not like.dtype.is_complex:
            return dot_with_seeds(basis)
        return p.make_complex(dot_with_seeds(basis), dot_with_seeds(basis * 1j))


@memoised
def _without_gradient_stops(graph: Graph, seeds: Flags) -> Graph | None:
    """Return `graph` without the markers that block derivatives with respect to the `seeds`.

    Returns None if the seeds flow through an op that may have no such derivative.
    """
    graph = simplify(graph)
    linear = dependents(graph, seeds)
    if not all(_can_transpose(node, linear) for node in graph.nodes):
        return None

    def rule(node: Node, operands: Values) -> Values:
        stops_gradient = (
            isinstance(node.op, Detach | Refuse | Overwrite) and node.inputs[0] in linear
        )
        return operands[:1] if stops_gradient else node.op.emit(*operands)

    return build_flat(lambda *inputs: interpret(graph, inputs, rule), graph.input_types)


def _can_transpose(node: Node, linear: set[Value]) -> bool:
    """Return whether the node has a VJP for those of its operands that are in `linear`."""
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
    """Return `graph` with each input wrapped in `Refuse`, so that differentiating it raises."""
    plain = drop_markers(simplify(graph))

    def apply(*inputs: Value) -> list[Value]:
        return inline(plain, [Refuse(function, is_marked)(x) for x in inputs])

    return build_flat(apply, graph.input_types)
