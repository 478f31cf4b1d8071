"""The ops for `forward_ad.unpack_dual` and `make_dual`, which forward mode replaces by values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait.ir import Graph, Source, Type, Value, located, prune
from plait.ops.base import Tangent
from plait.ops.constants import or_zeros
from plait.ops.markers import Marker
from plait.ops.pointwise import Elementwise


class DualOp(Elementwise):
    """An op that moves a value between the primal and the tangent computation.

    Forward mode calls `resolve` in place of the op and its `jvp`, even if no operand has a tangent.
    """

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, x: Type, *_: Type) -> Type:
        return x

    def resolve(self, inputs: Sequence[Value], tangents: Any) -> tuple[Value, Tangent]:
        """Given the operands and their tangents, return the result and its tangent."""
        raise NotImplementedError


@dataclass(frozen=True)
class MakeDual(Marker, DualOp):
    """Returns `primal`, whose tangent in forward mode is the value `tangent`."""

    def run(self, primal: Tensor, tangent: Tensor) -> Tensor:
        return primal

    def resolve(self, inputs: Sequence[Value], tangents: Any) -> tuple[Value, Tangent]:
        return inputs[0], inputs[1]

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return tangents[0]


@dataclass(frozen=True)
class TangentOf(DualOp):
    """Returns the tangent of its operand. It has a value only inside a JVP."""

    source: Source | None

    def may_raise(self, *inputs: Type) -> bool:
        return True

    def run(self, x: Tensor) -> Tensor:
        raise no_tangent_error(self.source)

    def resolve(self, inputs: Sequence[Value], tangents: Any) -> tuple[Value, Tangent]:
        return or_zeros(tangents[0], inputs[0].type), None

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return self(*tangents)

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        problem = "Reverse mode inside forward mode cannot differentiate unpack_dual's tangent."
        advice = "Call jvp inside the function that reverse mode differentiates."
        raise NotImplementedError(located(problem, advice, self.source))


def no_tangent_error(source: Source | None = None) -> NotImplementedError:
    """Return the error for a tangent that is needed outside a JVP."""
    problem = (
        "The tangent from unpack_dual has no value here. Only under jvp can Python read it, or "
        "a result depend on it, since jacfwd and linearize have many tangents."
    )
    advice = "Pass it to make_dual, or use it directly in a function under jvp."
    return NotImplementedError(located(problem, advice, source))


def with_tangents_read(graph: Graph) -> set[Value]:
    """Return the values whose tangents a `TangentOf` in `graph` needs."""
    read = [node.inputs[0] for node in graph.nodes if type(node.op) is TangentOf]
    nodes = prune(graph, read, effects=False).nodes if read else ()
    return {y for node in nodes for y in node.outputs if y.type.is_differentiable}
