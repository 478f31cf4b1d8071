"""Tracing the functions that a solver is given, and running the solver's graphs on them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from plait import _torch
from plait.api.bodies import warn_of_python
from plait.api.unknowns import Unknowns
from plait.ir import Type, build_graph, located, user_source
from plait.ops.convergence import CheckSolve
from plait.ops.foreign import Callback, Foreign
from plait.tracing.aten.linalg_errors import may_be_caught
from plait.tracing.bodies import NeedsPython, call_bodies, placeholder, trace_body
from plait.tracing.capture import Traced, capture, clone_written
from plait.tracing.core import trees
from plait.tracing.core.inference_mode import autograd_enabled
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import tracing
from plait.tracing.execute.program import Program
from plait.tracing.interop.foreign_calls import Invocation, call_foreign
from plait.tracing.positions import example_positions
from plait.transforms.inputs_outputs import with_outputs
from plait.transforms.solvers.problems import (
    LINEAR,
    Problem,
    implicit_graph,
    solver_graph,
    verifier_graph,
)

OnVectors = Callable[[Tensor], Tensor]
Solver = Callable[[Callable[[Any], Any], Any], Any]


def solve(
    problem: Problem,
    unknowns: Unknowns,
    functions: Sequence[OnVectors],
    solver: Solver | None,
    tol: float | None,
) -> Tensor:
    """Return the solution as a vector, with its implicit derivatives, or raise if there is none.

    `functions` are the user's function and any preconditioner. `solver` replaces plait's own.
    """
    title, given = problem.kind, unknowns.vector
    found = [_traced(title, function, given) for function in functions]
    bodies = [
        _as_foreign_call(title, function, given, body) if isinstance(body, NeedsPython) else body
        for function, body in zip(functions, found)
    ]
    # As an operand, the tolerance can follow a schedule without a new trace.
    tols = [] if tol is None else [torch.full((), tol, dtype=given.dtype, device=given.device)]
    vectors = [given.detach()]
    if solver is not None:
        vectors.insert(0, _run_solver(title, solver, unknowns, bodies[0]))
    assemble = partial(solver_graph if solver is None else verifier_graph, problem)
    with torch.no_grad():
        x, failure, residual = call_bodies(assemble, vectors + tols, bodies, 1)
    _check(CheckSolve(title, user_source()), failure, residual)
    if isinstance(found[0], NeedsPython):
        if not (torch.is_grad_enabled() or _torch.has_dual_level()):
            return x
        bodies[0] = _traced_at(title, functions[0], x)
    operands = [x, given, *tols] if title == LINEAR else [x]
    return call_bodies(partial(implicit_graph, problem, user_source()), operands, bodies, 1)[0]


@contextlib.contextmanager
def _for_any_derivative() -> Iterator[None]:
    """Trace a function the same way whatever the caller's autograd records. It may call autograd.

    The tangents of dual tensors that it closes over are picked up when its graph is called.
    """
    with (
        autograd_enabled(),
        _torch.forward_mode(False) if _torch.has_dual_level() else contextlib.nullcontext(),
    ):
        yield


def _traced(title: str, function: OnVectors, like: Tensor) -> Traced | NeedsPython:
    """Trace `function` for any vector."""
    with _for_any_derivative():
        return trace_body(
            title, lambda x: ([function(x)], None), [placeholder(Type.of(like), True)]
        )


class _Untraced(Callback):
    """A function that runs as Python at each step."""

    def __init__(self, name: str, function: OnVectors) -> None:
        self.name, self.function, self.source = name, function, user_source()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return [self.function(*inputs)]


def _as_foreign_call(title: str, function: OnVectors, like: Tensor, why: NeedsPython) -> Traced:
    """Return a body that calls `function` on real tensors. It can close over no tracers."""
    name = f"a function that {title} was given"
    if tracing.trace is not None:
        raise NeedsRealTensors(f"{title}, with a function that {why.reason},")
    warn_of_python(title, why)
    graph = build_graph(Foreign(_Untraced(name, function), (Type.of(like),)).emit, [Type.of(like)])
    return capture(lambda x: (Program(graph, (), None)(x), None), [like.detach()])


def _traced_at(title: str, function: OnVectors, x: Tensor) -> Traced:
    """Trace `function` for the values of `x`. The derivatives evaluate it nowhere else."""
    with _for_any_derivative():
        traced = capture(lambda x: ([function(x)], None), [x])
    if traced.is_replay:  # nothing that it closes over is an operand
        result = function(x)
        if result.requires_grad or forward_ad.unpack_dual(result).tangent is not None:
            problem = f"{title} cannot differentiate a function that needs real tensors."
            advice = (
                "Wrap the part that needs them in an autograd.Function, or use torch.no_grad()."
            )
            raise RuntimeError(located(problem, advice))
    traced.graph = with_outputs(traced.graph, traced.output_flags([True]))
    # A later solve writes to the same buffers, before autograd reads them.
    traced.operands = list(clone_written(traced.operands, traced.written))
    return traced


def _run_solver(title: str, solver: Solver, unknowns: Unknowns, body: Traced) -> Tensor:
    """Return the vector that a user's solver finds. It is traced if it can be.

    The solver gets the function's graph on detached tensors. So nothing that it does reaches the
    user's gradients, and the call can be repeated for each example when the graph runs.
    """
    program = Program(body.graph, body.floats, body.backend)

    def run(x0: Tensor, *closure: Tensor) -> Tensor:
        def func(x: Any) -> Any:
            vector = unknowns.ravel(unknowns.converted(x), "the solver's argument to func")
            result = unknowns.unravel(program(vector, *closure)[0])
            has_tensors = any(isinstance(leaf, Tensor) for leaf in trees.flatten_to_tensors(x)[0])
            return result if has_tensors else _in_numpy(result)

        start = unknowns.unravel(x0)
        with torch.enable_grad():
            answer = solver(func, _in_numpy(start) if _is_from_scipy(solver) else start)
        if isinstance(answer, dict) and _is_from_scipy(type(answer)):  # an `OptimizeResult`
            answer = answer["x"]
        return unknowns.ravel(unknowns.converted(answer), "the solver's answer").detach()

    operands = [x.detach() for x in (unknowns.vector, *body.operands[1:])]
    if (trace := tracing.trace) is None:
        return run(*operands)
    arguments = [placeholder(Type.of(x), False) for x in operands]
    traced = trace_body(title, lambda *xs: ([run(*xs)], None), arguments)
    if isinstance(traced, NeedsPython):
        tensors, skeleton = trees.take_call_tensors((operands, {}))
        return call_foreign(trace, Invocation(run, f"the solver of {title}", skeleton), tensors)
    captured = traced.operands[len(operands) :]
    return Program(traced.graph, traced.floats, traced.backend)(*operands, *captured)[0].detach()


def _is_from_scipy(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__module__", "")).startswith("scipy.")


def _in_numpy(tree: Any) -> Any:
    leaves, structure = trees.flatten_to_tensors(tree)
    return trees.unflatten(structure, [x.numpy(force=True) for x in leaves])


def _check(check: CheckSolve, failure: Tensor, residual: Tensor) -> None:
    """Raise if a solve has failed, or make the graph of the current trace do so."""
    if (trace := tracing.trace) is None:
        check.run(failure, residual)
        return
    # A graph runs after its Python has returned, when an `except` there could catch nothing.
    if may_be_caught(trace) and failure != 0:
        raise check.error(int(failure), float(residual))
    operands = [trace.view_of(x).read() for x in (failure, residual, *example_positions(trace))]
    trace.source = check.source
    trace.emit(check, tuple(operands))
