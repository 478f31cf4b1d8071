"""Tracing the branches of a `cond` and the bodies of loops.

A body's arguments are placeholders: its graph must be valid for any values of them. A body that
needs a value, or that writes to an outer tensor, runs under Python's own control flow instead.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, Source, Type, located, user_source
from plait.ir.errors import ConcretizationError
from plait.ir.substitution import env_of
from plait.tracing.capture import Traced, capture, varying_outputs
from plait.tracing.core.modes import untraced
from plait.tracing.core.real_tensors import needs_real_tensors
from plait.tracing.core.symints import for_torch
from plait.tracing.core.trace import ControlFlowBody, Trace, Traceable, tracing
from plait.tracing.execute.program import Primal, Program
from plait.tracing.rng.draws import Draw
from plait.transforms.analysis import pick
from plait.transforms.control.base import with_inputs
from plait.transforms.control.closure_conversion import ClosedBody
from plait.transforms.inputs_outputs import with_outputs

# Tracing a function that recurses through a branch would never end, since both branches are traced.
_MAX_NESTING = 32


class NeedsPython(NamedTuple):
    """Why a body cannot be one graph, so that Python's own control flow must replace the op."""

    reason: str
    source: Source | None


class VariesBetweenSteps(Exception):
    """One trace of a loop's body cannot serve all steps. The message is a `NeedsPython.reason`."""


def is_recording() -> bool:
    """Return whether plait or `make_fx` is making a graph. If not, Python can take the branch."""
    return tracing.trace is not None or _torch.is_making_fx()


def placeholder(type: Type, requires_grad: bool) -> Tensor:
    """Return an uninitialised tensor to trace a body with. Its values are never read."""
    with untraced() if env_of(type) is None else contextlib.nullcontext():
        blank = torch.empty([*map(for_torch, type.shape)], dtype=type.dtype, device=type.device)
        return blank.requires_grad_(requires_grad and type.is_differentiable)


def mutation_error(title: str) -> RuntimeError:
    """Return the error for a body that writes to its argument. `title` names the transform."""
    problem = f"{title}: a function that it was given writes in place to its operand."
    return RuntimeError(located(problem, "Clone the operand first, or compute a new tensor."))


def trace_body(
    title: str,
    body: Traceable,
    arguments: Sequence[Tensor],
    draw: Callable[[Trace, Draw], Tensor] | None = None,
) -> Traced | NeedsPython:
    """Trace `body` for any values of `arguments`, or say why that is not possible.

    `title` opens error messages. In a loop, `draw` makes the body's random numbers.
    """
    outer = list(tracing.trace.lineage()) if tracing.trace else []
    if sum(trace.options.control_flow is not None for trace in outer) >= _MAX_NESTING:
        return NeedsPython("recurses", user_source())
    control_flow = ControlFlowBody(len(arguments), draw)

    def guarded(*tracers: Tensor) -> tuple[Sequence[Tensor], Any]:
        trace = tracing.trace
        assert trace is not None
        try:
            return body(*tracers)
        except Exception as error:
            # After Python has read a value, an error may come from a path that would never be taken
            # where the body really runs. So let Python's control flow decide.
            needs_values = (
                isinstance(error, ConcretizationError)
                or needs_real_tensors(error)
                or control_flow.needed_value_at
            )
            if not (needs_values or trace.findings.has_guards):
                raise
            control_flow.needed_value_at = control_flow.needed_value_at or user_source()
            return [], ConcretizationError

    try:
        traced = capture(guarded, arguments, control_flow=control_flow)
    except VariesBetweenSteps as error:
        return NeedsPython(str(error), user_source())
    materialize_escaped(traced, len(arguments))
    if any(position < len(arguments) for position in traced.written):
        raise mutation_error(title)
    if control_flow.needed_value_at or traced.static is ConcretizationError:
        return NeedsPython("needs the value of a tensor", control_flow.needed_value_at)
    if traced.written:
        return NeedsPython("writes to a tensor from outside", user_source())
    traced.graph = with_outputs(traced.graph, traced.output_flags([True] * traced.num_results))
    return traced


def materialize_escaped(traced: Traced, arguments: int) -> None:
    """Give values to the escaped tracers that do not depend on the body's arguments.

    Lazy caches and `weight_norm` store such tensors. The other tracers have no one value outside.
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
    """Call the control-flow op that `assemble` makes of `bodies`, and return its results.

    Each body takes `arguments` arguments. The op takes its `own` operands, and then each tensor
    that a body captured.
    """
    floats = [number for body in bodies for number in body.floats]
    captured = {id(x): x for body in bodies for x in _captured(body, arguments)}
    places = {key: len(floats) + i for i, key in enumerate(captured)}
    parts, start = [], 0
    for body in bodies:
        closure = [*range(start, start := start + len(body.floats))]
        closure += [places[id(x)] for x in _captured(body, arguments)]
        is_argument = body.input_flags([i < arguments or m for i, m in enumerate(body.batched)])
        parts.append(ClosedBody(body.graph, is_argument, tuple(closure), len(body.floats)))
    graph = assemble(tuple(parts), tuple(map(Type.of, own)))
    backend = next(filter(None, (body.backend for body in bodies)), None)
    saved = {
        id(x)
        for body in bodies
        for i, x in enumerate(body.operands)
        if i not in body.history.unsaved
    }
    operands = [*own, *captured.values()]
    is_compiled = any(body.history.unsaved for body in bodies)
    unsaved = [i for i, x in enumerate(operands) if i < len(own) or id(x) not in saved]
    primal = Primal(graph, range(len(graph.outputs)), frozenset(unsaved if is_compiled else ()))
    return Program(graph, floats, backend, primal)(*operands)


def _captured(body: Traced, arguments: int) -> list[Tensor]:
    """Return the tensors that `body` captured, without the draws that a scan slices."""
    return [
        x
        for x, is_slice in zip(body.operands[arguments:], body.batched[arguments:])
        if not is_slice
    ]
