"""Calling a graph on tensors: as a node of the current trace, or for real, and under autograd."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from plait import _torch, backends
from plait.ir import Graph, user_source
from plait.ops.base import Runner
from plait.ops.markers import NoGrad
from plait.tracing.modes import untraced
from plait.tracing.trace import Trace, tracing
from plait.tracing.tracer import Tracer, escaped_error
from plait.transforms.analysis import Flags, outputs_with_gradient, pick, unpick
from plait.transforms.batching import Loop
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.finishing import with_numbers, with_outputs
from plait.transforms.simplify import call_of, flatten, memoised


class Program:
    """A graph, the Python floats that its first inputs stand for, and the back end to run it.

    With no back end it runs on ATen, like eager code.
    """

    def __init__(self, graph: Graph, numbers: Sequence[float], backend: str | None) -> None:
        self.graph = graph
        self.numbers = numbers
        self.backend = backend
        self._bound: tuple[_Executable, list[Tensor]] | None = None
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
        executable, numbers = self._bound or self._bind()
        if Tracer in map(type, tensors):
            raise escaped_error()
        if _torch.is_any_autocast_enabled():  # the casts are in the graph already
            with _torch.autocast_off():
                return executable.run(*numbers, *tensors)
        return executable.run(*numbers, *tensors)

    def _bind(self) -> tuple[_Executable, list[Tensor]]:
        self._bound = _variants(self.graph, len(self.numbers), self.backend).bind(self.numbers)
        return self._bound

    def _suits_autograd(self) -> bool:
        return self.backend is None and (self._bound or self._bind())[0].suits_autograd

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


class _Executable:
    def __init__(self, graph: Graph, backend: str | None) -> None:
        self.suits_autograd = all(node.op.autograd_agrees for node in graph.nodes)
        self._graph, self._backend = graph, backend
        self._runner: Runner | None = None
        # A loop bounds memory, and making its results contiguous would double it.
        self._keeps_strides = any(isinstance(node.op, Loop) for node in graph.nodes)

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._runner is None:
            with untraced(), torch.no_grad():
                self._runner = backends.build(self._graph, self._backend)
        results = self._runner(*inputs)
        return results if self._keeps_strides else [y.contiguous() for y in results]


class _Variants:
    """The code for one graph. A float is a literal in it until it is seen with a second value."""

    def __init__(self, graph: Graph, backend: str | None) -> None:
        self.graph, self.backend = graph, backend
        self.literals: dict[int, float] = {}
        self.executable: _Executable | None = None
        self.lock = threading.RLock()

    def bind(self, numbers: Sequence[float]) -> tuple[_Executable, list[Tensor]]:
        with self.lock:
            if self.executable is None:
                literals = dict(enumerate(numbers))
            else:
                literals = {i: x for i, x in self.literals.items() if _same(x, numbers[i])}
            if self.executable is None or len(literals) < len(self.literals):
                executable = _executable(with_numbers(self.graph, literals), self.backend)
                self.executable, self.literals = executable, literals
            executable = self.executable
        if len(literals) == len(numbers):
            return executable, []
        with untraced():
            changing = [x for i, x in enumerate(numbers) if i not in literals]
            return executable, [torch.scalar_tensor(x, dtype=torch.float64) for x in changing]


def _same(a: float, b: float) -> bool:
    return a == b != 0 or repr(a) == repr(b)


@lru_cache(maxsize=256)
def _variants(graph: Graph, numbers: int, backend: str | None) -> _Variants:
    return _Variants(graph, backend)


_executable = memoised(_Executable)


@memoised
def _with_gradient(graph: Graph, inputs: Flags) -> Flags:
    return outputs_with_gradient(flatten(graph), inputs)


class _ProgramFunction(torch.autograd.Function):
    """A program as one step of PyTorch's autograd. Its derivatives are programs again.

    It saves only the inputs. Intermediates would have no history, and a second derivative
    through them would be silently wrong.
    """

    @staticmethod
    def forward(ctx: Any, program: Program, is_grad_enabled: bool, *tensors: Tensor) -> Any:
        if (trace := tracing.trace) is not None:
            results = program.emit(trace, tensors, is_grad_enabled)
        else:
            # Autograd refuses a later write to a result that is a view of an intermediate.
            results = [y.detach() for y in program.run(tensors)]
        ctx.program = program
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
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
        pullback = ctx.program.derivative(vjp_graph, wrt, of)
        return None, None, *unpick(pullback(*ctx.saved_tensors, *pick(cotangents, of)), wrt)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        wrt = tuple(t is not None for t in tangents[2:])
        of = tuple(type.is_differentiable for type in ctx.program.graph.output_types)
        push = ctx.program.derivative(jvp_graph, wrt, of)
        return tuple(unpick(push(*ctx.saved_tensors, *pick(tangents[2:], wrt)), of))


_apply_as_function = _torch.direct_apply(_ProgramFunction)
