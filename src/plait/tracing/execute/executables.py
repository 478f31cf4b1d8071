"""The code for each graph, built when it first runs and kept for the calls that follow."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from plait import _torch, backends
from plait.ir import Graph
from plait.ir.memo import memoised
from plait.ir.threads import new_lock
from plait.ops.base import Runner
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.modes import untraced
from plait.tracing.core.tracer import Tracer, escaped_error
from plait.transforms.analysis import Flags, outputs_with_gradient
from plait.transforms.batching import Loop
from plait.transforms.finishing import with_numbers

T = TypeVar("T")
_contiguous = operator.methodcaller("contiguous")


class Executable:
    """A flat graph on one back end."""

    def __init__(self, graph: Graph, backend: backends.Choice) -> None:
        self.graph, self.backend = graph, backend
        self.suits_autograd = backend is None and all(n.op.autograd_agrees for n in graph.nodes)
        self._runner: Runner | None = None
        self._pairs: dict[tuple[Flags, Flags], tuple[Runner, Runner]] = {}
        # For each set of tensors that require grad, the outputs that `backward` last came from.
        self.expected_backward: dict[Flags, Flags] = {}
        # A loop bounds memory, and making its results contiguous would double it.
        self._keeps_strides = any(isinstance(node.op, Loop) for node in graph.nodes)

    def run(self, inputs: Sequence[Tensor], runner: Runner | None = None) -> Sequence[Tensor]:
        """Run the graph, or the `runner` that `pair` gave."""
        runner = runner or self._runner
        if runner is None:
            runner = self._runner = _aside(backends.build, self.graph, self.backend)
        if Tracer in map(type, inputs):
            raise escaped_error()
        if _torch.is_any_autocast_enabled():  # the casts are in the graph already
            with _torch.autocast_off():
                return self.run(inputs, runner)
        results = runner(*inputs)
        return results if self._keeps_strides else [*map(_contiguous, results)]

    def cotangents_expected(self, wrt: Flags) -> Flags | None:
        """The outputs that a backward pass is likely to start from, if one is likely at all.

        Parameters often require grad where nobody will ask for it, so nothing is saved for a
        backward pass until there has been one. The user's own compiler gets both passes at once.
        """
        if self.backend is None or isinstance(self.backend, str):
            return self.expected_backward.get(wrt)
        return outputs_with_gradient(self.graph, self.input_flags(wrt))

    def input_flags(self, wrt: Flags) -> Flags:
        """Flags for the graph's inputs, given those for the tensors that follow its floats."""
        return (False,) * (len(self.graph.inputs) - len(wrt)) + wrt

    def pair(self, wrt: Flags, of: Flags) -> tuple[Runner, Runner]:
        """The forward pass that saves values, and the backward pass that reads them."""
        if (pair := self._pairs.get((wrt, of))) is None:
            if len(self._pairs) >= 8:
                self._pairs.clear()
            flags = self.input_flags(wrt)
            pair = _aside(backends.build_pair, self.graph, flags, of, self.backend or "aten")
            self._pairs[wrt, of] = pair
        return pair


@undone_if_interrupted
def _aside(function: Callable[..., T], *args: Any) -> T:
    with untraced(), torch.no_grad():
        return function(*args)


def bind(
    graph: Graph, floats: Sequence[float], backend: backends.Choice
) -> tuple[Executable, list[Tensor]]:
    """The code for a graph whose first inputs are `numbers`, and those that it still takes."""
    executable, literals = _variants(graph, len(floats), backend).admit(floats)
    if len(literals) == len(floats):
        return executable, []
    changing = [x for i, x in enumerate(floats) if i not in literals]
    scalar = partial(torch.scalar_tensor, dtype=torch.float64)
    return executable, _aside(list, map(scalar, changing))


class _Variants:
    """A float is a literal in a graph's code until it is seen with a second value."""

    def __init__(self, graph: Graph, backend: backends.Choice) -> None:
        self.graph, self.backend = graph, backend
        self.latest: tuple[Executable, dict[int, float]] | None = None
        self.lock = new_lock()

    def admit(self, floats: Sequence[float]) -> tuple[Executable, dict[int, float]]:
        with self.lock:
            known = dict(enumerate(floats)) if self.latest is None else self.latest[1]
            literals = {i: x for i, x in known.items() if _same(x, floats[i])}
            if self.latest is None or len(literals) < len(known):
                self.latest = (
                    _executable(with_numbers(self.graph, literals), self.backend),
                    literals,
                )
            return self.latest


def _same(a: float, b: float) -> bool:
    return a == b != 0 or repr(a) == repr(b)


@memoised
def _variants(graph: Graph, floats: int, backend: backends.Choice) -> _Variants:
    return _Variants(graph, backend)


_executable = memoised(Executable)
