"""Ops whose Taylor coefficients are all emitted at once: control flow, and matrix exponentials.

A loop or a branch becomes one of the same kind, whose subgraphs are in Taylor mode.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from plait.ir import Flags, Graph, Op, Value, prune
from plait.ops.base import Tangent
from plait.ops.constants import or_zeros, zeros
from plait.ops.exponential import MatrixExp
from plait.ops.slicing import concat, narrow
from plait.transforms.analysis import outputs_with_tangent, pick
from plait.transforms.batching import Loop
from plait.transforms.control.base import derivatives_only, either, present
from plait.transforms.control.scan import Recurrence
from plait.transforms.control.switch import MappedSwitch, Switch
from plait.transforms.control.while_loop import Replay

# For each operand or result, its coefficients from the first on. All have the same number.
Terms = Sequence[Sequence[Tangent]]
# `taylor_graph`. It is an argument because it calls this module.
TaylorPass = Callable[[Graph, tuple[Flags, ...], Flags], Graph]


def takes_whole_series(op: Op) -> bool:
    return isinstance(op, Recurrence | Switch | MappedSwitch | Loop | Replay | MatrixExp)


def emit_whole_series(op: Any, inputs: Sequence[Value], terms: Terms, taylor: TaylorPass) -> Terms:
    """Emit the coefficients of the results of an op that `takes_whole_series`."""
    if isinstance(op, MatrixExp):
        return [_exponential(op, inputs, terms)]
    given, order = tuple(map(present, terms)), len(terms[0])
    if isinstance(op, Recurrence):
        found, of = _recurrence(op, inputs, terms, taylor)
    else:
        derived, of = _derived_op(op, given, taylor)
        found = derived.emit(*inputs, *[x for own in terms for x in own if x])
    rest = iter(found)
    return [[next(rest) if flag else None for _ in range(order)] for flag in of]


def _derived_op(op: Any, given: tuple[Flags, ...], taylor: TaylorPass) -> tuple[Any, Flags]:
    """Return the op of `(*inputs, *terms) -> terms`, and flags for the results that have any."""
    wrt = tuple(map(any, given))

    def with_terms(flags: Flags) -> Flags:
        """Extend a flag for each input by the same flag for each of that input's terms."""
        return *flags, *[flag for flag, own in zip(flags, given) for _ in range(sum(own))]

    if isinstance(op, MappedSwitch):
        switch, of = _derived_op(op.switch, given, taylor)
        levels = tuple((with_terms(batched), size) for batched, size in op.levels)
        return replace(op, switch=switch, levels=levels), of
    if isinstance(op, Switch):
        of = either(*[outputs_with_tangent(branch, wrt[1:]) for branch in op.branches])
        branches = [derivatives_only(taylor(b, given[1:], of), len(of)) for b in op.branches]
        return Switch(tuple(branches)), of
    if isinstance(op, Replay):
        of = outputs_with_tangent(op.sample, wrt)
        return op.then(taylor, given, of).then(derivatives_only, len(of)), of
    of = tuple(y.is_differentiable for y in op.body.output_types)
    body = derivatives_only(taylor(op.body, given, of), len(of))
    summed = tuple(flag for flag in pick(op.summed, of) for _ in given[0])
    return replace(op, body=body, batched=with_terms(op.batched), summed=summed), of


def _recurrence(
    op: Recurrence, inputs: Sequence[Value], terms: Terms, taylor: TaylorPass
) -> tuple[Sequence[Value], Flags]:
    """Emit a loop that also carries coefficients. Return its terms, and which results have any."""
    wrt, of = op.propagate_flags(tuple(map(any, terms)), outputs_with_tangent)
    # A step may fill in any coefficient of a carry that starts as zero.
    terms = [
        [or_zeros(t, x.type) for t in own] if flag and i < op.carries else own
        for i, (x, own, flag) in enumerate(zip(inputs, terms, wrt))
    ]
    given = tuple(map(present, terms))
    carries, slices, _ = (sum(map(sum, group)) for group in op.grouped(given))

    def regrouped(values: Sequence[Value]) -> list[Value]:
        """Reorder `(*inputs, *terms)` so that each term is in its input's group."""
        primals, more = op.grouped(values[: len(wrt)]), values[len(wrt) :]
        parts = more[:carries], more[carries : carries + slices], more[carries + slices :]
        return [x for group, own in zip(primals, parts) for x in (*group, *own)]

    step = taylor(op.body, given, of)
    results = step.outputs[: op.carries] + step.outputs[len(of) :]
    body = prune(Graph(regrouped(step.inputs), step.nodes, results), effects=False)
    loop = replace(op, body=body, carries=op.carries + carries, slices=op.slices + slices)
    found = loop.emit(*regrouped([*inputs, *[x for own in terms for x in own if x]]))
    return found[op.carries :], of


def _exponential(op: MatrixExp, inputs: Sequence[Value], terms: Terms) -> list[Value]:
    """Emit the coefficients of a matrix exponential, as the first block row of a larger one.

    Block upper triangular Toeplitz matrices add and multiply as truncated series do.
    """
    size, count = inputs[0].shape[-1], len(terms[0]) + 1

    def toeplitz(a: Value, own: Sequence[Tangent]) -> Value:
        blocks = [a, *[or_zeros(t, a.type) for t in own]]
        rows = [concat([zeros(a.type)] * i + blocks[: count - i], -1) for i in range(count)]
        return concat(rows, -2)

    row = narrow(op(*map(toeplitz, inputs, terms)), -2, 0, size)
    return [narrow(row, -1, k * size, size) for k in range(1, count)]
