"""Calling a graph on tensors: inside a trace, on real tensors, or under PyTorch's autograd."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch, backends
from plait.ir import Flags, Graph, user_source
from plait.ir.memo import memoised
from plait.ops.markers import NoGrad
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.execute.backward_hooks import GradientWatcher, has_hooks, require_linear
from plait.tracing.execute.executables import Executable, bind
from plait.transforms.analysis import outputs_with_gradient, pick, unpick
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.inputs_outputs import with_outputs
from plait.transforms.simplify import ProgramCall, simplify

_requires_grad = operator.attrgetter("requires_grad")


class Program:
    """A graph, the Python floats that its first inputs stand for, and the back end to run it.

    Calling it with the remaining inputs adds a node to the current trace, or runs the graph if
    there is none. Either way autograd can differentiate the call. With no back end, it runs on
    ATen.
    """

    def __init__(self, graph: Graph, floats: Sequence[float], backend: backends.Choice) -> None:
        self.graph = graph
        self.floats = floats
        self.backend = backend
        self._bound: tuple[Executable, list[Tensor]] | None = None
        self._derivatives: dict[Any, Program] = {}
        self._constants: dict[Flags, list[int]] = {}

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        trace = tracing.trace
        is_grad_enabled = torch.is_grad_enabled()
        is_recorded = is_grad_enabled and any(map(_requires_grad, tensors))
        is_observed = is_recorded or _torch.has_dual_level()
        if is_observed and (
            trace or self.backend is not None or not self.bound()[0].suits_autograd
        ):
            return _apply_as_function(self, is_grad_enabled, *tensors)
        return self.emit(trace, tensors, is_grad_enabled) if trace else self.run(tensors)

    def emit(self, trace: Trace, tensors: Sequence[Tensor], is_grad_enabled: bool) -> list[Tensor]:
        """Add the call to `trace` as one node, and return tracers for its results."""
        trace.source = user_source()
        trace.findings.backend = trace.findings.backend or self.backend
        values = [trace.add_float(number) for number in self.floats]
        for tensor in tensors:
            value = trace.view_of(tensor).read()
            is_constant = not is_grad_enabled and tensor.requires_grad
            values.append(trace.emit(NoGrad(), (value,))[0] if is_constant else value)
        return [trace.wrap(value) for value in trace.emit(ProgramCall(self.graph), tuple(values))]

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the graph on real tensors. A dispatch mode must see every operator, so gets ATen."""
        if _torch.dispatch_mode_count() and self.backend not in backends.VISIBLE_TO_DISPATCH_MODES:
            return Program(self.graph, self.floats, "aten").run(tensors)
        executable, floats = self._bound or self.bound()
        return executable.run([*floats, *tensors] if floats else tensors)

    def bound(self) -> tuple[Executable, list[Tensor]]:
        """Return the executable, and as tensors the floats that it takes before other inputs."""
        if self._bound is None:
            self._bound = bind(self.graph, self.floats, self.backend)
        return self._bound

    def constant_results(self, wrt: Flags) -> list[int]:
        """Return the positions of the results that have no gradient with respect to `wrt`."""
        if (found := self._constants.get(wrt)) is None:
            flags = _with_gradient(self.graph, (False,) * len(self.floats) + wrt)
            found = self._constants[wrt] = [i for i, flag in enumerate(flags) if not flag]
        return found

    def derivative(self, transform: Any, wrt: Flags, of: Flags) -> Program:
        """Return the program for `jvp_graph` or `vjp_graph`, without the primal outputs."""
        key = (transform, wrt, of)
        if key not in self._derivatives:
            graph = transform(self.graph, (False,) * len(self.floats) + wrt, of)
            kept = tuple(i >= len(of) for i in range(len(graph.outputs)))
            derived = Program(with_outputs(graph, kept, False), self.floats, self.backend)
            if len(self._derivatives) >= 16:
                self._derivatives.clear()
            self._derivatives[key] = derived
        return self._derivatives[key]


@memoised
def _with_gradient(graph: Graph, inputs: Flags) -> Flags:
    return outputs_with_gradient(simplify(graph), inputs)


class _ProgramFunction(torch.autograd.Function):
    """A program as one node of PyTorch's autograd. Its derivatives are programs too.

    It always saves the inputs. Saved intermediates are used only without `create_graph`: they have
    no history, so a second derivative through them would be silently wrong.
    """

    @staticmethod
    def forward(ctx: Any, program: Program, is_grad_enabled: bool, *tensors: Tensor) -> Any:
        wrt, has_dual_level = ctx.needs_input_grad[2:], _torch.has_dual_level()
        saved: Sequence[Tensor] = ()
        of = backward = None
        if (trace := tracing.trace) is not None:
            results: Sequence[Tensor] = program.emit(trace, tensors, is_grad_enabled)
        else:
            if program.backend is not None and not (has_dual_level or _torch.dispatch_mode_count()):
                executable, floats = program.bound()
                if (of := executable.cotangents_expected(wrt)) is None:
                    results = executable.run([*floats, *tensors])
                else:
                    forward, backward = executable.pair(wrt, of)
                    outputs = executable.run([*floats, *tensors], forward)
                    results, saved = outputs[: len(of)], outputs[len(of) :]
            else:
                results = program.run(tensors)
            if any(map(_torch.is_view, results)):
                # Autograd refuses a later write to a result that is a view of an intermediate.
                results = [y.detach() for y in results]
        ctx.program, ctx.pair = program, (of, backward)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *saved)
        if has_dual_level:
            ctx.save_for_forward(*tensors)
        elif constants := program.constant_results(wrt):
            ctx.mark_non_differentiable(*[results[i] for i in constants])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        wrt, of = ctx.needs_input_grad[2:], tuple(c is not None for c in cotangents)
        saved, seeds = ctx.saved_tensors, pick(cotangents, of)
        watcher = getattr(ctx, "watcher", None)
        if watcher is not None and watcher.saw_this_pass():
            vjp = ctx.program.derivative(vjp_graph, wrt, of)
            require_linear(functools.partial(vjp, *saved[: len(wrt)]), seeds)
        if _runs_compiled(ctx.program) and not torch.is_grad_enabled():
            executable, floats = ctx.program.bound()
            inputs, (expected, backward) = [*floats, *saved], ctx.pair
            if expected != of:
                # The forward pass did not save what is needed. Run the pair that later calls will
                # use, so that no third graph is compiled.
                executable.expected_backward[wrt] = of
                forward, backward = executable.pair(wrt, of)
                inputs = [*floats, *saved[: len(wrt)]]
                inputs += executable.run(inputs, forward)[len(of) :]
            return None, None, *unpick(executable.run([*inputs, *seeds], backward), wrt)
        vjp = ctx.program.derivative(vjp_graph, wrt, of)
        gradients = vjp(*saved[: len(wrt)], *seeds)
        if torch.is_grad_enabled() and tracing.trace is None and has_hooks(ctx.program.graph):
            ctx.watcher = watcher or GradientWatcher()
            ctx.watcher.watch(gradients)
        return None, None, *unpick(gradients, wrt)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        wrt = tuple(t is not None for t in tangents[2:])
        of = tuple(type.is_differentiable for type in ctx.program.graph.output_types)
        jvp = ctx.program.derivative(jvp_graph, wrt, of)
        return tuple(unpick(jvp(*ctx.saved_tensors, *pick(tangents[2:], wrt)), of))


def _runs_compiled(program: Program) -> bool:
    """Return whether `program` has a back end, and no mode or forward-mode autograd is active."""
    is_observed = _torch.dispatch_mode_count() or _torch.has_dual_level()
    return program.backend is not None and not is_observed


_apply_as_function = _torch.direct_apply(_ProgramFunction)
