"""Concretization: computing a traced tensor's value when Python asks for it, as in `if x > 0`.

The part of the graph that the value depends on runs at once. Under `vmap`, the trace goes on for
the examples whose value equals the first one's, and the others are traced later. Under `compile`, a
guard in the graph checks that later calls have the same value.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, Source, Type, Value, located, user_source, warn_once
from plait.ir.errors import ConcretizationError
from plait.ir.sizes import fixed, hint, unwrap
from plait.ir.substitution import map_numbers
from plait.ops import pointwise as p
from plait.ops.checks import Guard
from plait.ops.collectives import concretizing
from plait.ops.decisions import Decided
from plait.ops.printing import holding_output
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Batch, Trace
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.batch_sizes import any_size_graph
from plait.tracing.execute.paths import Decision, LeftPath, PathState
from plait.tracing.execute.program import Program
from plait.transforms.analysis import outputs_depending_on
from plait.transforms.batching import batch_graph
from plait.transforms.simplify import Composite
from plait.transforms.spectra import with_lapack_vectors
from plait.transforms.ties import with_aten_ties


class ConcreteValue(NamedTuple):
    """A real tensor, with a leading axis for each `vmap` that it varies in, outermost first."""

    tensor: Tensor
    levels: tuple[Trace, ...]  # the traces of those `vmap`s


def evaluate(trace: Trace, tensor: Tensor) -> ConcreteValue:
    """Compute the value of `tensor` for each active example, without a guard or a split.

    Raises `ConcretizationError` if it depends on a placeholder.
    """
    value = trace.view_of(tensor).read()
    try:
        with untraced(), torch.no_grad(), concretizing(), holding_output():
            return _evaluate(trace, value)
    except ConcretizationError:
        raise
    except Exception:
        trace.mark_single_use()  # the code may catch this, and no guard says for which values
        raise


def concretize(trace: Trace, tensor: Tensor) -> Tensor:
    """Return a real tensor equal to `tensor`, and restrict the trace to where that is its value.

    This narrows each enclosing batch, and emits a guard if the outermost trace will be reused.
    """
    if _torch.is_making_fx() and not trace.options.is_definition:
        problem = "Python read the value of a tensor, which an exported graph would keep for ever."
        raise RuntimeError(
            located(f"make_fx or torch.export: {problem}", "Use torch.where or plait.cond.")
        )
    if trace.shapes is not None:  # Python gets every element
        map_numbers(trace.view_of(tensor).layout.type, fixed)
    result, levels = evaluate(trace, tensor)
    source = user_source()
    if levels:
        result = _decide(trace, tensor, ConcreteValue(result, levels), source)
    with untraced():
        result = result.clone()
    for outer in trace.lineage():
        outer.findings.has_guards = True
    if outer.options.is_reused:
        expected = trace.add_operand(result).read()
        trace.emit(_GuardEqual(source), (trace.view_of(tensor).read(), expected))
    return result


def _decide(trace: Trace, tensor: Tensor, rows: ConcreteValue, source: Source | None) -> Tensor:
    """Return the first example's value of a batched `tensor`, and keep the examples that share it.

    The decision becomes part of the path through the innermost `vmap` in which it varies.
    """
    result, levels = rows
    routes = [_batch_of(level).route for level in levels]
    type = trace.view_of(tensor).layout.type
    with untraced():
        if any(route and route.replayed is not None for route in routes):
            result = _replay(trace, routes[-1], source, type)
            levels = ()
        for level, route in zip(levels, routes):
            _batch_of(level).has_concretized = True
            first = result[0]
            if len(kept := _rows_equal_to(result, first)) < len(result):
                _narrow(trace, level, kept)
                if all(routes):
                    route.splits.append(source)
                else:
                    trace.mark_single_use()
                    warn_of_split(source)
            result = first
        decision = Decision.of(source, result) if routes[-1] else None
    if route := routes[-1]:
        trace.emit(Decided(len(route.site), len(route.decisions)), (trace.view_of(tensor).read(),))
        route.decisions.append(decision)
    return result


def _replay(trace: Trace, route: PathState | None, source: Source | None, type: Type) -> Tensor:
    """Return the value that Python read at this point when the path was first taken."""
    if (decision := route and route.next_decision()) and decision[:2] == (source, type):
        return decision.tensor()
    trace.mark_single_use()  # the code may catch the error
    raise LeftPath


def _rows_equal_to(rows: Tensor, first: Tensor) -> Tensor:
    """Return the positions of the rows that equal `first`. NaN counts as equal to NaN."""
    same = rows == first
    if rows.is_floating_point() or rows.is_complex():
        same |= rows.isnan() & first.isnan()
    return (same.flatten(1).all(1) if first.ndim else same).nonzero().view(-1).cpu()


def _batch_of(level: Trace) -> Batch:
    assert level.options.batch is not None
    return level.options.batch


def _narrow(trace: Trace, level: Trace, kept: Tensor) -> None:
    """Keep only these positions among the active examples of `level`, also in computed values."""
    batch = _batch_of(level)
    batch.active = kept if batch.active is None else batch.active.index_select(0, kept)
    for inner in trace.lineage():
        held = {tracer.traced_view.storage.value for tracer in inner.live_tracers()}
        for value, (rows, levels) in list(inner.findings.concrete_values.items()):
            if level in levels and value in held:
                rows = rows.index_select(levels.index(level), kept.to(rows.device))
                inner.findings.concrete_values[value] = ConcreteValue(rows, levels)
            elif level in levels:
                del inner.findings.concrete_values[value]


def example_index(trace: Trace, device: torch.device) -> Tensor:
    """Return a tracer for each example's position in the batch of `trace`."""
    with untraced():
        positions = torch.arange(_batch_of(trace).size, device=device)
    return Tracer.of(trace.add_operand(positions, is_batched=True))


def warn_of_split(source: Source | None) -> None:
    warn_of_concretization(source, "vmap", "examples, so the batch is split")


def warn_of_concretization(source: Source | None, transform: str, between: str) -> None:
    """Warn that a line reads a value that varies. Each line gets one warning, for any transform."""
    if next(_warnings_for(source)) == 0:
        problem = f"{transform}: Python reads a value that differs between {between}."
        advice = (
            "The answer is right, but slow. torch.where, plait.cond and plait.while_loop are fast."
        )
        warn_once(problem, advice, source)


@lru_cache(maxsize=1024)
def _warnings_for(source: Source | None) -> Iterator[int]:
    return itertools.count()


@dataclass(frozen=True)
class _GuardEqual(Composite):
    """A guard that a value equals the one that was concretized. NaN counts as equal to NaN."""

    source: Source | None

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, value: Type, expected: Type) -> list[Type]:
        return []

    def expand(self, value: Value, expected: Value) -> Sequence[Value]:
        both_nan = p.bitwise_and(p.ne(value, value), p.ne(expected, expected))
        return Guard(self.source).emit(p.bitwise_or(p.eq(value, expected), both_nan))


def _evaluate(trace: Trace, value: Value) -> ConcreteValue:
    if value not in trace.findings.concrete_values:
        _compute(trace, value)
    return trace.findings.concrete_values[value]


def _compute(trace: Trace, value: Value) -> None:
    """Run the ancestors of `value` that have not been computed, and store the results."""
    node_positions, inputs = _unknown_ancestors(trace, value)
    _fetch_inputs(trace, inputs)
    # Python may act on the signs of the eigenvectors that it reads, or on the choice among ties, so
    # the graph must get the same.
    for i in node_positions:
        trace.nodes[i] = with_aten_ties(with_lapack_vectors(trace.nodes[i]))
    nodes = [trace.nodes[i] for i in node_positions]
    if not nodes:
        return
    made = dict.fromkeys(y for node in nodes for y in node.outputs)
    read = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
    # Keeping these makes the cost of a `while` loop linear in its steps, and not quadratic.
    held = trace.held_since(node_positions[0])
    outputs = [y for y in made if y is value or y in held]
    results = _run_batched(
        trace, Graph(read, nodes, outputs), [trace.findings.concrete_values[x] for x in read]
    )
    trace.findings.concrete_values.update(zip(outputs, results))


def _run_batched(trace: Trace, graph: Graph, given: Sequence[ConcreteValue]) -> list[ConcreteValue]:
    """Run `graph`, batched once for each enclosing `vmap` that one of its inputs varies in."""
    tensors = [rows.tensor for rows in given]
    if trace.shapes is not None and trace.shapes.env.symbols:
        graph = map_numbers(graph, hint)
    found: list[tuple[Trace, ...]] = [()] * len(graph.outputs)
    levels = [level for level in trace.lineage() if any(level in rows.levels for rows in given)]
    for level in levels:
        batched, batch = tuple(level in rows.levels for rows in given), _batch_of(level)
        varying, size = outputs_depending_on(graph, batched), _active_count(batch)
        found = [(level, *inner) if v else inner for inner, v in zip(found, varying)]
        options = graph, batched, size, tuple(not v for v in varying)
        symbolic = any_size_graph(*options) if level is levels[-1] and not batch.chunk else None
        graph = symbolic or batch_graph(*options, hint(batch.chunk))
    return [*map(ConcreteValue, Program(graph, (), None)(*tensors), found)]


def _active_count(batch: Batch) -> int:
    return max(hint(unwrap(batch.size)), 1) if batch.active is None else len(batch.active)


def _unknown_ancestors(trace: Trace, value: Value) -> tuple[list[int], set[Value]]:
    """Return the positions of the nodes that must run for `value`, and the inputs that they need.

    The search stops at values that were computed before, so it rarely visits the whole graph.
    """
    pending, inputs, node_positions = set[Value](), set[Value](), []

    def need(x: Value) -> None:
        if x not in trace.findings.concrete_values:
            (
                inputs if x in trace.bindings.floats or x in trace.bindings.positions else pending
            ).add(x)

    need(value)
    for i in reversed(range(len(trace.nodes))):
        if not pending:
            break
        if not pending.isdisjoint((node := trace.nodes[i]).outputs):
            node_positions.append(i)
            pending.difference_update(node.outputs)
            for x in node.inputs:
                need(x)
    return node_positions[::-1], inputs | pending


def _fetch_inputs(trace: Trace, wanted: set[Value]) -> None:
    """Get the values of these graph inputs, from the enclosing trace if there is one."""
    for value in wanted & trace.bindings.floats.keys():
        trace.findings.concrete_values[value] = ConcreteValue(
            torch.tensor(trace.bindings.floats[value], dtype=value.dtype), ()
        )
    for position in sorted(
        trace.bindings.positions[x] for x in wanted & trace.bindings.positions.keys()
    ):
        operand = trace.bindings.operands[position]
        # A control-flow body gets no value from the traces around it, since for some of those
        # values it would not run at all.
        if (nested := trace.options.control_flow) and (
            position < nested.placeholders
            or operand.is_batched
            or isinstance(operand.tensor, Tracer)
        ):
            nested.needed_value_at = nested.needed_value_at or user_source()
            raise ConcretizationError
        if trace.parent is None:
            tensor, levels = operand.tensor.detach(), tuple[Trace, ...]()
        else:
            tensor, levels = _evaluate(trace.parent, trace.parent.view_of(operand.tensor).read())
        if operand.is_batched:
            tensor, levels = _active_rows(_batch_of(trace), tensor, len(levels)), (*levels, trace)
        trace.findings.concrete_values[operand.value] = ConcreteValue(tensor, levels)
    if not wanted <= trace.findings.concrete_values.keys():
        raise ConcretizationError


def _active_rows(batch: Batch, tensor: Tensor, dim: int) -> Tensor:
    """Return the rows of `tensor` for the active examples, or a made-up row for an empty batch."""
    if batch.active is not None:
        return tensor.index_select(dim, batch.active.to(tensor.device))
    if batch.size:
        return tensor
    # Python must take some branch even then. Ones are valid in most formulas, and 0 as an index.
    shape = (*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])
    return tensor.new_full(shape, int(Type.of(tensor).is_differentiable))
