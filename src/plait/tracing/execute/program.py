"""Calling a graph on tensors: inside a trace, on real tensors, or under PyTorch's autograd."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch, backends
from plait.ir import Flags, Graph, user_source
from plait.ir.memo import memoised
from plait.ir.substitution import env_of, substitute
from plait.ir.threads import cached_property
from plait.ops.markers import NoGrad
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.execute.autograd_nodes import record
from plait.tracing.execute.executables import Executable, bind
from plait.tracing.execute.links import Links, by_operator, links_of
from plait.transforms.gradient_paths import Paths, ProgramCall, gradient_paths
from plait.transforms.inputs_outputs import with_outputs
from plait.transforms.spectra import with_saved_factors
from plait.transforms.stages import reading_prefix, with_outputs_given

_requires_grad = operator.attrgetter("requires_grad")
_with_sizes = memoised(substitute)


class Primal(NamedTuple):
    """What tracing showed of the eager code whose transform a program computes."""

    graph: Graph  # as it was traced
    own: range  # which of its outputs are the program's first ones
    # The tensor inputs that eager autograd would not save, so the caller may change them later.
    unsaved: frozenset[int] = frozenset()
    # The outputs that their own backward formula reads, as that of `exp` does.
    reused: tuple[int, ...] = ()
    rule_state: Any = None  # what the `backward` of its Functions read when it was traced


class Program:
    """A graph, the Python floats that its first inputs stand for, and the back end to run it.

    Calling it with the remaining inputs adds a node to the current trace, or runs the graph if
    there is none. Either way autograd can differentiate the call. With no back end, it runs on
    ATen.
    """

    def __init__(
        self,
        graph: Graph,
        floats: Sequence[float],
        backend: backends.Choice,
        primal: Primal | None = None,
    ) -> None:
        self.graph = graph
        self.floats = floats
        self.backend = backend
        self.primal = primal
        self._bound: tuple[Executable, list[Tensor]] | None = None
        self._derivatives: dict[Any, Program] = {}
        self._plans: dict[Flags, tuple[Links, list[Program]]] = {}

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        trace = tracing.trace
        is_grad_enabled = torch.is_grad_enabled()
        is_recorded = is_grad_enabled and True in (wrt := (*map(_requires_grad, tensors),))
        is_observed = is_recorded or _torch.has_dual_level()
        if not is_observed or (
            not trace and self.backend is None and self.bound()[0].suits_autograd
        ):
            return self.emit(trace, tensors, is_grad_enabled) if trace else self.run(tensors)
        wrt = wrt if is_grad_enabled else (False,) * len(tensors)
        links, halves = self._plans.get(wrt) or self._plan(wrt)
        if halves and not trace:
            first, rest = halves
            return rest(*tensors, *first(*tensors))
        return record(self, links, tensors, is_grad_enabled)

    def _plan(self, wrt: Flags) -> tuple[Links, list[Program]]:
        """Return how to record a call, and any two programs that together copy fewer inputs."""
        primal, floats = self.primal or Primal(self.graph, range(0)), len(self.floats)
        links = links_of(self.graph, self.paths(), wrt, primal.unsaved, primal.reused)
        links = by_operator(links, primal.graph, primal.own)
        halves = []
        if links.copied:
            copied = tuple(i - floats in links.copied for i in range(len(self.graph.inputs)))
            graphs = reading_prefix(self.graph, (False,) * floats + wrt, copied)
            for graph, reused in zip(graphs, [(), primal.reused]):
                half = primal._replace(graph=graph, own=range(len(graph.outputs)), reused=reused)
                halves.append(Program(graph, self.floats, self.backend, half))
        self._plans[wrt] = links, halves
        return links, halves

    @cached_property
    def saving_factors(self) -> list[Program]:
        """Programs that also return, and that also take, the results of `eigh` and `svd`.

        There are none if the derivatives cannot depend on the signs that a kernel chose.
        """
        graphs = with_saved_factors(self.graph) if self.backend in ("auto", "native") else ()
        return [Program(graph, self.floats, self.backend, self.primal) for graph in graphs]

    def with_sizes(self, values: Sequence[int]) -> Program:
        """Return this program for fixed sizes, given the values of its symbols."""
        primal, sizes = self.primal, tuple(values)
        if primal is not None:
            primal = primal._replace(graph=_with_sizes(primal.graph, sizes))
        return Program(_with_sizes(self.graph, sizes), self.floats, self.backend, primal)

    def paths(self) -> Paths:
        """Return the inputs that autograd would link to each output."""
        return gradient_paths(self.graph, *(self.primal or ())[:2])

    def emit(
        self,
        trace: Trace,
        tensors: Sequence[Tensor],
        is_grad_enabled: bool,
        paths: Paths | None = None,
    ) -> list[Tensor]:
        """Add the call to `trace` as one node, and return tracers for its results."""
        trace.source = user_source()
        trace.findings.backend = trace.findings.backend or self.backend
        values = [trace.add_float(number) for number in self.floats]
        for tensor in tensors:
            value = trace.use(tensor)
            is_constant = not is_grad_enabled and tensor.requires_grad
            values.append(trace.emit(NoGrad(), (value,))[0] if is_constant else value)
        graph = self.graph
        env = env_of(graph.input_types)
        if env is not None and not (trace.shapes and trace.shapes.env is env):
            graph = _with_sizes(graph, tuple(env.bound.values))
        results = trace.emit(ProgramCall(trace.at_current_precision(graph), paths), tuple(values))
        return [trace.wrap(value) for value in results]

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the graph on real tensors. A dispatch mode must see every operator, so gets ATen."""
        if _torch.dispatch_mode_count() and self.backend not in backends.VISIBLE_TO_DISPATCH_MODES:
            # An exported program has no pass in kernels to agree with.
            is_native = self.backend in ("auto", "native") and not torch.compiler.is_exporting()
            is_native = is_native and backends.resolve(self.graph, self.backend) != "inductor"
            backend = backends.LIKE_NATIVE if is_native else "aten"
            return Program(self.graph, self.floats, backend).run(tensors)
        executable, floats = self._bound or self.bound()
        return executable.run([*floats, *tensors] if floats else tensors)

    def bound(self) -> tuple[Executable, list[Tensor]]:
        """Return the executable, and as tensors the floats that it takes before other inputs."""
        if self._bound is None:
            self._bound = bind(self.graph, self.floats, self.backend)
        return self._bound

    def derivative(
        self, transform: Any, wrt: Flags, of: Flags, given: tuple[int, ...] = ()
    ) -> Program:
        """Return the program for `jvp_graph` or `vjp_graph`, without the primal outputs.

        It takes the `given` primal outputs as its last inputs, and does not compute them again.
        """
        key = (transform, wrt, of, given)
        if key not in self._derivatives:
            graph = transform(self.graph, (False,) * len(self.floats) + wrt, of)
            graph = with_outputs_given(graph, given) if given else graph
            kept = tuple(i >= len(of) for i in range(len(graph.outputs)))
            primal = Primal(self.primal.graph if self.primal else self.graph, range(0))
            derived = Program(with_outputs(graph, kept, False), self.floats, self.backend, primal)
            if len(self._derivatives) >= 16:
                self._derivatives.clear()
            self._derivatives[key] = derived
        return self._derivatives[key]
