"""The recurrences that give the Taylor coefficients of a primitive's results.

Linear ops act on each coefficient, and bilinear ops take a Cauchy product. Any other op needs no
rule of its own, since its result is the integral of its JVP: coefficient `k` of `y` is coefficient
`k - 1` of `dy / dt`, divided by `k`. That reads only lower coefficients of `y`.

The cost is quadratic in the order if differentiating the JVP again leads to no new nonlinear ops,
as for `tanh`, or for `sin` and `cos`. Quotients, powers and cofactors would lead to new ones at
each order, so they have rules here.
"""

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

from plait.ir import Node, Op, Value, current_builder, inline, warn_once
from plait.ops import pointwise as p
from plait.ops.base import Tangent, VjpOp, as_sequence
from plait.ops.cofactors import Cofactors
from plait.ops.constants import zeros
from plait.ops.contraction import matmul
from plait.ops.linalg import CholeskySolve, Solve, TriangularSolve, adjoint, triangle
from plait.ops.markers import NoGrad
from plait.transforms.analysis import unpick
from plait.transforms.control.base import derivatives_only, present
from plait.transforms.custom import Custom
from plait.transforms.derivatives import jvp_graph
from plait.transforms.simplify import build_flat
from plait.transforms.spectra import contains
from plait.transforms.taylor.determinants import cofactor_rule
from plait.transforms.taylor.series import (
    Coefficient,
    SeriesRule,
    SeriesTable,
    scaled,
    times,
    total,
)


def rule_for(node: Node, table: SeriesTable) -> SeriesRule:
    """Return the rule for a symbolic node, and add the formulas that it reads to that graph."""
    op, inputs = node.op, node.inputs
    varying = {i for i, x in enumerate(inputs) if x in table.varying}
    groups = op.linear_in(*node.input_types)
    if group := next((group for group in groups if varying <= set(group)), None):
        return _linear(node, group, table)
    if op is p.mul and inputs[0] is inputs[1]:
        return _square(inputs[0], table)
    if len(varying) == 2 and len(node.outputs) == 1 and all((i,) in groups for i in varying):
        return _bilinear(node, sorted(varying), table)
    if op is p.div:
        return _quotient(node, 0, inputs[1], operator.mul, table)
    if isinstance(op, Solve | TriangularSolve | CholeskySolve):
        return _quotient(node, 1, _system_matrix(node), matmul, table)
    if isinstance(op, p.Power) and (rule := _power(node, table)):
        return rule
    if isinstance(op, Cofactors) and (rule := cofactor_rule(node, table)):
        return rule
    return _integral(_tangents(node, [*map(table.derivative, inputs)]), table)


def _emit_with(node: Node, replaced: dict[int, Value], table: SeriesTable) -> Sequence[Value]:
    """Emit the node's op on its operands at `t = 0`, with those at some positions replaced."""
    operands = [replaced.get(i) or table.primal(x) for i, x in enumerate(node.inputs)]
    return node.op.emit(*operands)


def _linear(node: Node, group: Sequence[int], table: SeriesTable) -> SeriesRule:
    """Return the rule for an op that is jointly linear in the operands at the positions `group`."""

    def emit(k: int) -> list[Coefficient]:
        terms = {i: table.at(node.inputs[i], k) for i in group}
        if not (first := next(filter(None, terms.values()), None)):
            return [None] * len(node.outputs)
        operands = {
            i: term.emit(first.factor) if term else zeros(node.inputs[i].type)
            for i, term in terms.items()
        }
        return [scaled(y, first.factor) for y in _emit_with(node, operands, table)]

    return SeriesRule(emit)


def _bilinear(node: Node, positions: Sequence[int], table: SeriesTable) -> SeriesRule:
    """Return the rule for an op that is linear in each of the two operands at these positions."""

    def multiply(*factors: Value) -> Value:
        return _emit_with(node, dict(zip(positions, factors)), table)[0]

    a, b = (node.inputs[i] for i in positions)
    return SeriesRule(lambda k: [table.product(multiply, a, b, k)])


def _square(x: Value, table: SeriesTable) -> SeriesRule:
    """Return the rule for `x * x`, whose Cauchy product holds each term but the middle twice."""

    def emit(k: int) -> list[Coefficient]:
        half = table.partial_product(operator.mul, x, x, k, range((k + 1) // 2))
        middle = None if k % 2 else table.partial_product(operator.mul, x, x, k, [k // 2])
        return [total([middle, times(half, 2)])]

    return SeriesRule(emit)


def _quotient(
    node: Node, side: int, divisor: Value, multiply: Callable[..., Value], table: SeriesTable
) -> SeriesRule:
    """Return the rule for an op that solves `multiply(divisor, y) == node.inputs[side]` for `y`.

    Only one term of the Cauchy product holds coefficient `k` of `y`, and the op solves for it.
    """
    y, *others = node.outputs

    def emit(k: int) -> list[Coefficient]:
        lower = table.partial_product(multiply, divisor, y, k, range(1, k + 1))
        rest = total([table.at(node.inputs[side], k), times(lower, -1)])
        found = rest and scaled(_emit_with(node, {side: rest.emit()}, table)[0])
        return [found, *[None] * len(others)]

    return SeriesRule(emit, [divisor])


def _system_matrix(node: Node) -> Value:
    """Emit the matrix of the system that a node solves, up to a constant."""
    op, a = node.op, node.inputs[0]
    if isinstance(op, TriangularSolve):
        return triangle(a, op.upper, strict=op.unit_diagonal)
    return matmul(a, adjoint(a)) if isinstance(op, CholeskySolve) else a


def _power(node: Node, table: SeriesTable) -> SeriesRule | None:
    """Return a rule for a whole or a negative power, or None for any other.

    The usual recurrence divides by the base. At zero, that gives NaN for derivatives that exist. So
    a whole power is a product, and the JVP lowers a fractional power until it is negative.
    """
    (x,), (y,), exponent = node.inputs, node.outputs, node.op.exponent
    if exponent < 0:
        return _integral([y * (p.div(table.derivative(x) or zeros(x.type), x) * exponent)], table)
    if exponent % 1 or exponent == 0:
        return None
    product = x
    for bit in bin(int(exponent))[3:]:
        product = product * product * x if bit == "1" else product * product
    return SeriesRule(lambda k: [table.at(product, k)], [product])


def _integral(slopes: Sequence[Tangent], table: SeriesTable) -> SeriesRule:
    """Return the rule for results whose derivatives by `t` are the symbolic values `slopes`."""

    def emit(k: int) -> list[Coefficient]:
        return [times(table.at(slope, k - 1), Fraction(1, k)) for slope in slopes]

    return SeriesRule(emit, [*filter(None, slopes)], lag=1)


def _tangents(node: Node, tangents: Sequence[Tangent]) -> Sequence[Tangent]:
    """Emit the tangents of the node's results, as reverse mode sees them where the modes differ."""
    if not isinstance(node.op, VjpOp):
        return as_sequence(node.op.linearize(node.inputs, node.outputs, tangents))
    _warn_if_modes_differ(node)

    def apply(*inputs: Value) -> Sequence[Value]:
        current_builder().source = node.source
        return node.op.emit(*inputs)

    # Where the JVP reads the op's results, common subexpression elimination finds this node again.
    of = tuple(y.type.is_differentiable for y in node.outputs)
    jvp = jvp_graph(build_flat(apply, node.input_types), present(tangents), of)
    return unpick(
        inline(derivatives_only(jvp, len(of)), [*node.inputs, *filter(None, tangents)]), of
    )


def _warn_if_modes_differ(node: Node) -> None:
    """Warn if the node's JVP ignores something that changes autograd's derivatives."""
    if isinstance(node.op, Custom) and node.op.rules.has_hooks():
        problem = "jet: forward mode runs no backward hooks, so it may not match autograd."
        advice = "If a hook changes the gradient, write it as an autograd.Function."
        warn_once(problem, advice, node.source)
    elif contains(node.op, _is_no_grad):
        problem = "jet: torch.no_grad() does not stop derivatives inside a solver's function."
        warn_once(problem, "Use detach() to match autograd.", node.source)


def _is_no_grad(op: Op) -> bool:
    return isinstance(op, NoGrad)
