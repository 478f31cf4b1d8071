"""Proving that a graph is linear in some of its inputs, as it must be to be transposed."""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence

from plait.ir import Flags, Graph, Node, Type, Value
from plait.ir.memo import memoised
from plait.ops.constants import Literal, Zero, or_zeros
from plait.ops.markers import Marker
from plait.ops.opaque import Aten
from plait.transforms.analysis import outputs_depending_on, pick
from plait.transforms.batching import Loop
from plait.transforms.control.scan import Recurrence
from plait.transforms.control.switch import MappedSwitch, Switch
from plait.transforms.control.while_loop import Replay, While
from plait.transforms.simplify import build_flat, simplify

# Operators with a constant derivative that are not linear.
_SAWTOOTH = ("frac", "fmod", "remainder", "nextafter")


class Terms(enum.Flag):
    """The kinds of term that a value may have, as a function of the inputs in question."""

    NONE = 0  # it is zero
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    NONLINEAR = enum.auto()


_VARYING = Terms.LINEAR | Terms.NONLINEAR


def union(terms: Iterable[Terms]) -> Terms:
    """Return the terms of a sum of values with these terms."""
    return functools.reduce(operator.or_, terms, Terms.NONE)


@memoised
def output_terms(
    graph: Graph, inputs: tuple[Terms, ...], is_body: bool = True
) -> tuple[Terms, ...]:
    """Return the terms of each output, given those of each input.

    A marker such as `Detach` changes derivatives. So it counts as nonlinear in the body of a loop
    or a branch, from which transposition does not remove it.
    """
    graph = simplify(graph)
    known = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        operands = tuple(known[x] for x in node.inputs)
        if isinstance(node.op, Marker):
            results: Sequence[Terms] = (
                _decided_by(union(operands), operands) if is_body else operands
            )
        else:
            results = _result_terms(node, operands)
        known.update(zip(node.outputs, results))
    return tuple(known[y] for y in graph.outputs)


def _result_terms(node: Node, operands: tuple[Terms, ...]) -> Sequence[Terms]:
    op = node.op
    if isinstance(op, Loop | Replay):
        return output_terms(op.subgraphs[0], operands)
    if isinstance(op, Switch | MappedSwitch):
        branches = [output_terms(branch, operands[1:]) for branch in op.subgraphs]
        return _decided_by(operands[0], map(union, zip(*branches)))
    if isinstance(op, Recurrence):
        results = _loop_terms(op, operands)
        return _decided_by(results[0], results) if isinstance(op, While) else results
    terms = _primitive_terms(node, operands)
    return [
        Terms.NONLINEAR if terms & _VARYING and not y.type.is_differentiable else terms
        for y in node.outputs
    ]


def _decided_by(predicate: Terms, results: Iterable[Terms]) -> list[Terms]:
    return [Terms.NONLINEAR if predicate & _VARYING else terms for terms in results]


def _loop_terms(loop: Recurrence, operands: tuple[Terms, ...]) -> tuple[Terms, ...]:
    """Return the terms of the loop's results after any number of steps."""
    while True:
        results = output_terms(loop.body, operands)
        carries = tuple(a | b for a, b in zip(operands[: loop.carries], results))
        if carries == operands[: loop.carries]:
            return carries + results[loop.carries :]
        operands = carries + operands[loop.carries :]


def _primitive_terms(node: Node, operands: tuple[Terms, ...]) -> Terms:
    op = node.op
    if isinstance(op, Zero) or (isinstance(op, Literal) and op.value == 0):
        return Terms.NONE
    varying = {i for i, terms in enumerate(operands) if terms & _VARYING}
    groups = [group for group in op.linear_in(*node.input_types) if varying.issubset(group)]
    if groups:
        return min((union(operands[i] for i in group) for group in groups), key=bool)
    if not varying:
        return Terms.CONSTANT
    flags = tuple(i in varying for i in range(len(operands)))
    if isinstance(op, Aten) and _has_constant_derivative(op, tuple(node.input_types), flags):
        return union(pick(operands, flags))
    return Terms.NONLINEAR


@functools.lru_cache(maxsize=1024)
def _has_constant_derivative(op: Aten, types: tuple[Type, ...], wrt: Flags) -> bool:
    """Return whether the backward formula of `op` is not zero, and reads no `wrt` operand."""
    results, count = op.infer(*types), len(types)
    are_differentiable = all(x.is_differentiable for x in (*pick(types, wrt), *results))
    if not are_differentiable or not results or op.operator.overloadpacket.__name__ in _SAWTOOTH:
        return False
    for at in pick(range(count), wrt):
        # One operand at a time, since some formulas compute all derivatives in one call.
        def backward(*values: Value, at: int = at) -> list[Value]:
            wanted = [i == at for i in range(count)]
            return [or_zeros(op.vjp(values[:count], (), values[count:], wanted)[at], types[at])]

        try:
            formula = build_flat(backward, [*types, *results])
        except NotImplementedError:
            return False
        (reads_operands,) = outputs_depending_on(formula, wrt)
        (reads_cotangents,) = outputs_depending_on(formula, [False] * count + [True] * len(results))
        if reads_operands or not reads_cotangents:
            return False
    return True
