"""A shorter way to differentiate the Taylor coefficients of an elementwise function.

For `y = f(x)`, a change of the series of `x` changes that of `y` by its product with the series of
`f'(x)`, which the recurrence has already computed. That one Cauchy product takes under a third of
the work of differentiating the recurrence of `tanh` step by step, and needs fewer residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait.ir import Node, Type, Value
from plait.ops import pointwise as p
from plait.ops.axes import AxisLabels
from plait.ops.base import Tangent
from plait.ops.markers import Marker
from plait.transforms.taylor.series import Scaled, SeriesTable


@dataclass(frozen=True)
class WithSlopes(Marker):
    """Returns `y`, given `(y, x0, slope0, x1, slope1, ...)`, with the tangent `Σ slope * dx`.

    The slopes must be the true partial derivatives of `y`. This is not an `Elementwise` op, since
    passes assume that the second derivative of one is symmetric in its operands.
    """

    @property
    def autograd_agrees(self) -> bool:
        return False  # autograd would be right, but would take the long way

    def infer(self, y: Type, *pairs: Type) -> Type:
        assert all(x == y for x in pairs), (y, pairs)
        return y

    def axes(self, *inputs: Type) -> AxisLabels:
        return AxisLabels([range(inputs[0].ndim)] * len(inputs), [range(inputs[0].ndim)])

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def run(self, y: Tensor, *pairs: Tensor) -> Tensor:
        return y

    def batch(self, *inputs: Value) -> Value:
        return self(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        return p.add_all(t and t * slope for t, slope in zip(tangents[1::2], inputs[2::2]))


def slope_of(node: Node, tangent: Node | None, table: SeriesTable) -> Value | None:
    """Return the symbolic `f'(x)` if the node is elementwise and its `tangent` is `dx * f'(x)`."""
    # An opaque function is left out, since its slope may have one derivative too few.
    if not isinstance(node.op, p.Pointwise | p.Power) or len(node.inputs) > 1:
        return None
    if tangent and tangent.op is p.mul and tangent.inputs[0] is table.derivative(node.inputs[0]):
        return tangent.inputs[1]
    return None


def attach_slopes(node: Node, slope: Value, table: SeriesTable) -> None:
    """Wrap the coefficients of the node's result in `WithSlopes`, given those of `slope`."""
    (x,), (y,) = node.inputs, node.outputs
    for k, term in enumerate(table.known[y]):
        if k and term:
            pairs = [(table.at(x, j), table.at(slope, k - j)) for j in range(k + 1)]
            operands = [each.emit() for a, b in pairs if a and b for each in (a, b)]
            table.known[y][k] = Scaled(WithSlopes()(term.emit(), *operands))
