"""Calling a graph on tensors: as a node of the current trace, or for real, and under autograd."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch, backends
from plait.ir import Graph, user_source
from plait.ops.markers import NoGrad
from plait.tracing.executables import Executable, bind
from plait.tracing.revisits import Revisits, has_hooks, require_linear
from plait.tracing.trace import Trace, tracing
from plait.transforms.analysis import Flags, outputs_with_gradient, pick, unpick
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.finishing import with_outputs
from plait.transforms.simplify import call_of, flatten, memoised


class Program:
    """A graph, the Python floats that its first inputs stand for, and the back end to run it.

    With no back end it runs on ATen, like eager code.
    """

    def __init__(self, graph: Graph, numbers: Sequence[float], backend: backends.Choice) -> None:
        self.graph = graph
        self.numbers = numbers
        self.backend = backend
        self._bound: tuple[Executable, list[Tensor]] | None = None
        self._derivatives: dict[Any, Program] = {}

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        trace = tracing.trace
        is_grad_enabled = torch.is_grad_enabled()
        is_recorded = is_grad_enabled and any([x.requires_grad for x in tensors])  # noqa: C419
        if (is_recorded or _torch.has_dual_level()) and (trace or not self._suits_autograd()):
            return _apply_as_function(self, is_grad_enabled, *tensors)
        return self.emit(trace, tensors, is_grad_enabled) if trace else self.run(tensors)

    def emit(self, trace: Trace, tensors: Sequence[Tensor], is_grad_enabled: bool) -> list[Tensor]:
        trace.source = user_source()
        trace.backend = trace.backend or self.backend
        values = [trace.add_number(number) for number in self.numbers]
        for tensor in tensors:
            value = trace.view_of(tensor).read()
            is_constant = not is_grad_enabled and tensor.requires_grad
            values.append(trace.emit(NoGrad(), (value,))[0] if is_constant else value)
        return [trace.wrap(value) for value in trace.emit(call_of(self.graph), tuple(values))]

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if _torch.dispatch_mode_count() and self.backend not in backends.VISIBLE:
            return Program(self.graph, self.numbers, "aten").run(tensors)
        executable, numbers = self.bound()
        return executable.run(*numbers, *tensors)

    def bound(self) -> tuple[Executable, list[Tensor]]:
        """The code, and the floats that it takes before the tensors."""
        if self._bound is None:
            self._bound = bind(self.graph, self.numbers, self.backend)
        return self._bound

    def _suits_autograd(self) -> bool:
        return self.backend is None and self.bound()[0].suits_autograd

    def derivative(self, transform: Any, wrt: Flags, of: Flags) -> Program:
        """The program for only the tangents or cotangents that `transform` appends."""
        key = (transform, wrt, of)
        if key not in self._derivatives:
            graph = transform(self.graph, (False,) * len(self.numbers) + wrt, of)
            kept = tuple(i >= len(of) for i in range(len(graph.outputs)))
            derived = Program(with_outputs(graph, kept, False), self.numbers, self.backend)
            if len(self._derivatives) >= 16:
                self._derivatives.clear()
            self._derivatives[key] = derived
        return self._derivatives[key]


@memoised
def _with_gradient(graph: Graph, inputs: Flags) -> Flags:
    return outputs_with_gradient(flatten(graph), inputs)


class _ProgramFunction(torch.autograd.Function):
    """A program as one step of PyTorch's autograd. Its derivatives are programs again.

    It always saves the inputs. Saved intermediates serve a plain backward pass only: they have no
    history, so a second derivative through them would be silently wrong.
    """

    @staticmethod
    def forward(ctx: Any, program: Program, is_grad_enabled: bool, *tensors: Tensor) -> Any:
        ctx.program, ctx.pair, ctx.revisits = program, None, None
        saved: Sequence[Tensor] = ()
        if (trace := tracing.trace) is not None:
            results = program.emit(trace, tensors, is_grad_enabled)
        else:
            outputs, count = _run_for_backward(ctx, tensors), len(program.graph.outputs)
            # Autograd refuses a later write to a result that is a view of an intermediate.
            results, saved = [y.detach() for y in outputs[:count]], outputs[count:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *saved)
        if _torch.has_dual_level():
            ctx.save_for_forward(*tensors)
        else:
            wrt = (False,) * len(program.numbers) + ctx.needs_input_grad[2:]
            constant = [not flag for flag in _with_gradient(program.graph, wrt)]
            ctx.mark_non_differentiable(*pick(results, constant))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        wrt, of = ctx.needs_input_grad[2:], tuple(c is not None for c in cotangents)
        saved, seeds = ctx.saved_tensors, pick(cotangents, of)
        if ctx.revisits is not None and ctx.revisits.is_now():
            pullback = ctx.program.derivative(vjp_graph, wrt, of)
            require_linear(functools.partial(pullback, *saved[: len(wrt)]), seeds)
        if _is_compiled_and_real(ctx.program) and not torch.is_grad_enabled():
            executable, numbers = ctx.program.bound()
            if ctx.pair is not None and ctx.pair[0] == of:
                gradients = executable.run_with(ctx.pair[1], [*numbers, *saved, *seeds])
                return None, None, *unpick(gradients, wrt)
            executable.expected_backward[(False,) * len(numbers) + wrt] = of
        pullback = ctx.program.derivative(vjp_graph, wrt, of)
        gradients = pullback(*saved[: len(wrt)], *seeds)
        if torch.is_grad_enabled() and tracing.trace is None and has_hooks(ctx.program.graph):
            ctx.revisits = ctx.revisits or Revisits()
            ctx.revisits.watch(gradients)
        return None, None, *unpick(gradients, wrt)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        wrt = tuple(t is not None for t in tangents[2:])
        of = tuple(type.is_differentiable for type in ctx.program.graph.output_types)
        push = ctx.program.derivative(jvp_graph, wrt, of)
        return tuple(unpick(push(*ctx.saved_tensors, *pick(tangents[2:], wrt)), of))


def _is_compiled_and_real(program: Program) -> bool:
    is_watched = _torch.dispatch_mode_count() or _torch.has_dual_level()
    return program.backend is not None and not is_watched


def _run_for_backward(ctx: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The program's results, then any values that it saves for a backward pass."""
    program = ctx.program
    if _is_compiled_and_real(program):
        executable, numbers = program.bound()
        wrt = (False,) * len(numbers) + ctx.needs_input_grad[2:]
        if (of := executable.cotangents_expected(wrt)) is not None:
            forward, backward = executable.pair(wrt, of)
            ctx.pair = of, backward
            return executable.run_with(forward, [*numbers, *tensors])
    return program.run(tensors)


_apply_as_function = _torch.direct_apply(_ProgramFunction)
