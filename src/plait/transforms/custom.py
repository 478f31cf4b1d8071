"""Custom derivative rules, such as those of an `autograd.Function`, as ops in a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait.ir import Flags, Graph, Type, Value, current_builder, inline
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.base import Tangent, VjpOp
from plait.ops.callback_derivatives import undefined_derivative
from plait.ops.foreign import Foreign
from plait.ops.layout import reduce_sum, repeat_in_front
from plait.ops.markers import Detach, Marker
from plait.transforms.analysis import pick, unpick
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

    def is_linear(self) -> bool:
        """Return whether `vjp` is known to be linear in the cotangents."""
        return False

    def has_hooks(self) -> bool:
        """Return whether `vjp` runs backward hooks, which `jvp` leaves out."""
        return False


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

    def is_linear(self) -> bool:
        return self.rules.is_linear()

    def has_hooks(self) -> bool:
        return self.rules.has_hooks()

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


@memoised
def has_nonlinear_rules(graph: Graph) -> bool:
    """Return whether a user's rule in `graph` may give other than zeros for zero cotangents.

    A pass must then not add cotangents that autograd would not have, even if they are zero.
    """
    ops = [node.op for node in simplify(graph).nodes]
    if any(
        isinstance(op, Foreign) or (isinstance(op, Custom) and not op.rules.is_linear())
        for op in ops
    ):
        return True
    return any(has_nonlinear_rules(body) for op in ops for body in op.subgraphs)


@memoised
def non_differentiable(graph: Graph, function: str, is_marked: bool) -> Graph:
    """Return `graph` with each input wrapped in `Refuse`, so that differentiating it raises."""
    plain = drop_markers(simplify(graph))

    def apply(*inputs: Value) -> list[Value]:
        return inline(plain, [Refuse(function, is_marked)(x) for x in inputs])

    return build_flat(apply, graph.input_types)
