"""Tracing the branches of a `cond` and the bodies of loops, whose arguments are placeholders."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, Source, Type, located, user_source
from plait.ir.errors import ConcretizationError
from plait.tracing.capture import Body, Traced, capture, varying_outputs
from plait.tracing.core.modes import untraced
from plait.tracing.core.real_tensors import needs_real_tensors
from plait.tracing.core.trace import ControlFlowBody, Trace, tracing
from plait.tracing.execute.program import Program
from plait.tracing.rng.draws import Draw, outcome_of
from plait.transforms.analysis import pick
from plait.transforms.control.assembly import Part
from plait.transforms.control.base import with_inputs
from plait.transforms.finishing import with_outputs

# A function that recurses through a branch ends only if it is given values.
_DEEPEST_NESTING = 32


class NeedsPython(NamedTuple):
    """Why a body cannot be one graph. Python's own control flow then stands in for the op."""

    reason: str
    source: Source | None


def is_recording() -> bool:
    """Whether a graph is being made, by plait or by `make_fx`. If not, Python can decide."""
    return tracing.trace is not None or _torch.is_making_fx()


def placeholder(type: Type, requires_grad: bool) -> Tensor:
    """An argument for a body that stands for the values of all steps."""
    with untraced():
        blank = torch.empty(type.shape, dtype=type.dtype, device=type.device)
        return blank.requires_grad_(requires_grad and type.is_differentiable)


def mutation_error(title: str) -> RuntimeError:
    problem = f"{title}: a function that it was given writes in place to its operand."
    return RuntimeError(located(problem, "Clone the operand first, or compute a new tensor."))


def trace_body(
    title: str,
    body: Body,
    arguments: Sequence[Tensor],
    draw: Callable[[Trace, Draw], Tensor] | None = None,
) -> Traced | NeedsPython:
    """Trace `body` for any values of `arguments`. `draw` makes its random numbers, in a loop."""
    outer = list(tracing.trace.lineage()) if tracing.trace else []
    if sum(trace.options.control_flow is not None for trace in outer) >= _DEEPEST_NESTING:
        return NeedsPython("recurses", user_source())
    nested = ControlFlowBody(len(arguments), draw)

    def guarded(*tracers: Tensor) -> tuple[Sequence[Tensor], Any]:
        trace = tracing.trace
        assert trace is not None
        try:
            return body(*tracers)
        except Exception as error:
            # What Python did with a value, it might never do where the body really runs.
            lacks = (
                isinstance(error, ConcretizationError)
                or needs_real_tensors(error)
                or nested.needed_value_at
            )
            if not (lacks or trace.findings.has_guards):
                raise
            nested.needed_value_at = nested.needed_value_at or user_source()
            return [], ConcretizationError

    traced = capture(guarded, arguments, control_flow=nested)
    _materialize_escaped(traced, len(arguments))
    if any(position < len(arguments) for position in traced.written):
        raise mutation_error(title)
    if nested.needed_value_at or traced.static is ConcretizationError:
        return NeedsPython("needs the value of a tensor", nested.needed_value_at)
    if traced.written:
        return NeedsPython("writes to a tensor from outside", user_source())
    traced.graph = with_outputs(traced.graph, traced.output_flags([True] * traced.num_results))
    return traced


def _materialize_escaped(traced: Traced, arguments: int) -> None:
    """Give values to the tensors that were kept aside and are the same in every step.

    Lazy caches and `weight_norm` keep such tensors. The others have no value outside.
    """
    if not traced.escaped:
        return
    unknown = [i < arguments or is_slice for i, is_slice in enumerate(traced.batched)]
    varying = varying_outputs(traced.graph, traced.input_flags(unknown))
    known = [not flag for flag in varying[-len(traced.escaped) :]]
    if any(known):
        kept = (False,) * (len(varying) - len(known)) + tuple(known)
        graph = with_outputs(traced.graph, kept, False)
        graph = with_inputs(graph, [not flag for flag in traced.input_flags(unknown)])
        operands = [x for x, flag in zip(traced.operands, unknown) if not flag]
        values = Program(graph, traced.floats, None)(*operands)
        replace(traced, written={}, escaped=pick(traced.escaped, known)).apply_effects(values)


def call_bodies(
    assemble: Callable[..., Graph], own: Sequence[Tensor], bodies: Sequence[Traced], arguments: int
) -> Sequence[Tensor]:
    """Record the op that `assemble` makes of `bodies`, which each take that many `arguments`.

    It is given the op's `own` operands, and then all that the bodies close over.
    """
    floats = [number for body in bodies for number in body.floats]
    captured = {id(x): x for body in bodies for x in _captured(body, arguments)}
    places = {key: len(floats) + i for i, key in enumerate(captured)}
    parts, start = [], 0
    for body in bodies:
        closure = [*range(start, start := start + len(body.floats))]
        closure += [places[id(x)] for x in _captured(body, arguments)]
        is_argument = body.input_flags([i < arguments or m for i, m in enumerate(body.batched)])
        parts.append(Part(body.graph, is_argument, tuple(closure), len(body.floats)))
    graph = assemble(tuple(parts), tuple(map(Type.of, own)))
    backend = next(filter(None, (body.backend for body in bodies)), None)
    return Program(graph, floats, backend)(*own, *captured.values())


def _captured(body: Traced, arguments: int) -> list[Tensor]:
    return [
        x
        for x, is_slice in zip(body.operands[arguments:], body.batched[arguments:])
        if not is_slice
    ]


def draw_in_scan(length: int, trace: Trace, draw: Draw) -> Tensor:
    """In a scan: draw for all steps at once, and take the step's slice as one more argument."""
    if draw.is_data_dependent:
        raise ConcretizationError
    outcome = outcome_of(trace.parent, replace(draw, leading=(length, *draw.leading)))
    return trace.wrap(trace.add_operand(outcome, is_batched=True).read())
