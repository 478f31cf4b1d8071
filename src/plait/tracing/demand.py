"""Values on demand: what happens when Python asks what a traced tensor holds.

The value is computed there and then. Under `vmap` the trace goes on for the examples that agree
with the first one, and the others are traced later. Under `compile` a guard is left in the graph.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.ir import Graph, Source, Type, Value, located, user_source
from plait.ops import pointwise as p
from plait.ops.checks import Guard
from plait.tracing.modes import handles, untraced
from plait.tracing.program import Program
from plait.tracing.trace import Trace
from plait.tracing.tracer import Tracer
from plait.transforms.batching import batch_graph
from plait.transforms.simplify import Composite

aten = torch.ops.aten


class NoValue(Exception):
    """A value was asked of a placeholder, which stands for any tensor of its type."""


class Rows(NamedTuple):
    """A real value, with a leading axis for each `vmap` it varies in, outermost first."""

    tensor: Tensor
    levels: tuple[Trace, ...]


def evaluate(trace: Trace, tensor: Tensor) -> Rows:
    """What `tensor` holds, for each example that is still traced. It leaves no guard."""
    value = trace.view_of(tensor).read()
    with untraced(), torch.no_grad():
        return _evaluate(trace, value)


def value_of(trace: Trace, tensor: Tensor) -> Tensor:
    """A real tensor equal to `tensor`. From here on the trace holds only where that is so."""
    result, levels = evaluate(trace, tensor)
    with untraced():
        for level in levels:
            first = result[0] if len(result) else result.new_zeros(result.shape[1:])
            same = (result == first) | ((result != result) & (first != first))
            if not same.all():
                narrow(trace, level, same.reshape(len(same), -1).all(1))
                _warn_of_split(user_source())
            result = first
        result = result.clone()
    for outer in trace.lineage():
        outer.has_guards = True
    if outer.is_reused:
        trace.emit(_Expect(), (trace.view_of(tensor).read(), trace.add_operand(result).read()))
    return result


def narrow(trace: Trace, level: Trace, kept: Tensor) -> None:
    """Go on with only the `kept` ones of the examples that `level` still traces."""
    assert level.batch is not None
    active = level.batch.active
    level.batch.active = (torch.arange(len(kept)) if active is None else active)[kept.cpu()]
    trace.mark_single_use()
    for outer in trace.lineage():
        outer.known.clear()


def example_index(trace: Trace, device: torch.device) -> Tensor:
    """Each example's position in the batch that `trace` maps over."""
    assert trace.batch is not None
    with untraced():
        positions = torch.arange(trace.batch.size, device=device)
    return Tracer.of(trace.add_operand(positions, is_mapped=True))


@lru_cache(maxsize=1024)
def _warn_of_split(source: Source | None) -> None:
    problem = "vmap: Python reads a value that differs between examples, so the batch is split."
    advice = "The answer is right, but slow. torch.where and plait.cond keep the batch whole."
    warnings.warn(located(problem, advice, source), stacklevel=2)


@dataclass(frozen=True)
class _Expect(Composite):
    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, value: Type, expected: Type) -> list[Type]:
        return []

    def expand(self, value: Value, expected: Value) -> Sequence[Value]:
        both_nan = p.bitwise_and(p.ne(value, value), p.ne(expected, expected))
        return Guard().emit(p.bitwise_or(p.eq(value, expected), both_nan))


def _evaluate(trace: Trace, value: Value) -> Rows:
    if value not in trace.known:
        _compute(trace, value)
    return trace.known[value]


def _compute(trace: Trace, value: Value) -> None:
    """Run the ancestors of `value` that are not known yet."""
    pending, nodes = {value}, []
    for node in reversed(trace.nodes):
        if not pending:
            break
        if not pending.isdisjoint(node.outputs):
            nodes.append(node)
            pending.difference_update(node.outputs)
            pending.update(x for x in node.inputs if x not in trace.known)
    _fetch_inputs(trace, pending)
    if not nodes:
        return
    nodes.reverse()
    made = dict.fromkeys(y for node in nodes for y in node.outputs)
    inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
    # Keeping what the user's code still holds makes a Python `while` linear, not quadratic.
    held = {value, *(tracer.traced.cell.value for tracer in trace.live_tracers())}
    outputs = [y for y in made if y in held]
    graph, given = Graph(inputs, nodes, outputs), [trace.known[x] for x in inputs]
    levels = [level for level in trace.lineage() if any(level in rows.levels for rows in given)]
    for level in levels:
        assert level.batch is not None
        size = level.batch.size if level.batch.active is None else len(level.batch.active)
        graph = batch_graph(graph, tuple(level in rows.levels for rows in given), size)
    results = Program(graph, (), None)(*[rows.tensor for rows in given])
    trace.known.update((y, Rows(x, tuple(reversed(levels)))) for y, x in zip(outputs, results))


def _fetch_inputs(trace: Trace, wanted: set[Value]) -> None:
    for value in wanted & trace.numbers.keys():
        trace.known[value] = Rows(torch.tensor(trace.numbers[value], dtype=value.dtype), ())
    for position, operand in enumerate(trace.operands):
        if operand.value not in wanted:
            continue
        # A body may not run at all for some of the values that the trace around it computes.
        if (nested := trace.nested) and (
            position < nested.placeholders or operand.is_mapped or type(operand.tensor) is Tracer
        ):
            nested.lacked_value = nested.lacked_value or user_source()
            raise NoValue
        if trace.parent is None:
            tensor, levels = operand.tensor.detach(), tuple[Trace, ...]()
        else:
            tensor, levels = _evaluate(trace.parent, trace.parent.view_of(operand.tensor).read())
        if operand.is_mapped:
            assert trace.batch is not None
            if trace.batch.active is not None:
                tensor = tensor.index_select(len(levels), trace.batch.active.to(tensor.device))
            levels = (*levels, trace)
        trace.known[operand.value] = Rows(tensor, levels)
    if not wanted <= trace.known.keys():
        raise NoValue


@handles("_local_scalar_dense.default")
def _item(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    value = value_of(trace, args[0])
    with untraced():
        return value.item()
