"""Building the code for a graph when it first runs, and caching it for later calls."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from plait import _torch, backends
from plait.backends.events import compiling
from plait.ir import Flags, Graph
from plait.ir.memo import memoised
from plait.ir.substitution import binder, env_of
from plait.ir.threads import new_lock
from plait.ops.base import Runner
from plait.ops.precision import FULL, ReadsFlags
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.modes import untraced
from plait.tracing.core.subclasses import real_operands
from plait.tracing.execute.anomalies import run_checked
from plait.transforms.analysis import outputs_with_gradient
from plait.transforms.batching import Loop
from plait.transforms.inputs_outputs import with_numbers

T = TypeVar("T")
_is_anomaly_enabled = torch.is_anomaly_enabled
_contiguous = operator.methodcaller("contiguous")


class Executable:
    """A flat graph on one back end, with its lazily built code."""

    def __init__(self, graph: Graph, backend: backends.Choice) -> None:
        self.graph, self.backend = graph, backend
        self._agrees = backend is None and all(n.op.autograd_agrees for n in graph.nodes)
        # One of each kind of product whose backward pass must have full precision too.
        self._full_products = {
            node.inputs[0].dtype: node
            for node in graph.nodes
            if isinstance(node.op, ReadsFlags) and node.op.precision == FULL
        }.values()
        self.env = env_of(graph)
        env = None if self.env is None or self.env.is_exported else self.env
        self._bind = binder(env, graph.input_types) if env else None
        self._runner: Runner | None = None
        self._pairs: dict[tuple[Flags, Flags], tuple[Runner, Runner]] = {}
        # For each set of inputs that require grad, the outputs that had cotangents in the latest
        # backward pass.
        self.expected_backward: dict[Flags, Flags] = {}
        # A loop is there to bound memory, and copying its results to be contiguous would double it.
        self._keeps_strides = any(isinstance(node.op, Loop) for node in graph.nodes)

    @property
    def suits_autograd(self) -> bool:
        """Whether autograd, recording the ATen calls, would find the graph's own derivatives."""
        return self._agrees and not any(n.op.overrides(*n.inputs) for n in self._full_products)

    def run(self, inputs: Sequence[Tensor], runner: Runner | None = None) -> Sequence[Tensor]:
        """Run the graph on real tensors, or else run `runner`, which is one half of a `pair`."""
        if self._bind is not None:
            self._bind(inputs)
        runner = runner or self._runner
        if runner is None:
            with compiling(self.graph, self.backend):
                runner = self._runner = _call_untraced(backends.build, self.graph, self.backend)
        if not _torch.PLAIN_CLASSES.issuperset(map(type, inputs)):
            inputs = real_operands(inputs)
        if _torch.is_any_autocast_enabled():  # the casts are in the graph already
            with _torch.autocast_off():
                return self.run(inputs, runner)
        if _torch.function_mode_count() and _torch.has_user_function_mode():
            # The modes saw the function's own calls, during tracing.
            with _torch.user_function_modes_off():
                return self.run(inputs, runner)
        results = self._run_checked(runner, inputs) if _is_anomaly_enabled() else runner(*inputs)
        return results if self._keeps_strides else [*map(_contiguous, results)]

    def _run_checked(self, runner: Runner, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run in anomaly mode. As in eager code, an uncompiled graph may return NaN."""
        if not _torch.detects_nan() or len(inputs) != len(self.graph.inputs):
            return runner(*inputs)  # a backward pass has its own checks

        def evaluate(graph: Graph) -> Sequence[Tensor]:
            return _call_untraced(lambda: backends.build(graph, None)(*inputs))

        return run_checked(self.graph, partial(runner, *inputs), evaluate, self.backend is not None)

    def cotangents_expected(self, wrt: Flags) -> Flags | None:
        """Return which outputs will probably get cotangents, or None if no backward pass is likely.

        Parameters often require grad where no gradient is ever taken, so nothing is saved for a
        backward pass until one has happened. A user's own compiler always gets both passes.
        """
        if self.backend is None or isinstance(self.backend, str):
            return self.expected_backward.get(wrt)
        return outputs_with_gradient(self.graph, self.input_flags(wrt))

    def input_flags(self, wrt: Flags) -> Flags:
        """Extend flags for the tensor inputs to all inputs, with False for the floats in front."""
        return (False,) * (len(self.graph.inputs) - len(wrt)) + wrt

    def pair(self, wrt: Flags, of: Flags) -> tuple[Runner, Runner]:
        """Return a forward pass that also returns residuals, and a backward pass that uses them."""
        if (pair := self._pairs.get((wrt, of))) is None:
            if len(self._pairs) >= 8:
                self._pairs.clear()
            flags = self.input_flags(wrt)
            with compiling(self.graph, self.backend, "with its backward pass"):
                pair = _call_untraced(
                    backends.build_pair, self.graph, flags, of, self.backend or "aten"
                )
            self._pairs[wrt, of] = pair
        return pair


@undone_if_interrupted
def _call_untraced(function: Callable[..., T], *args: Any) -> T:
    """Call `function` outside any trace and mode, with grad mode off."""
    with untraced(), torch.no_grad():
        return function(*args)


def bind(
    graph: Graph, floats: Sequence[float], backend: backends.Choice
) -> tuple[Executable, list[Tensor]]:
    """Return the executable for a graph whose first inputs are `floats`.

    Also returns, as tensors, the floats that it takes as inputs. The others are literals in its
    code.
    """
    executable, literals = _specialiser(graph, len(floats), backend).specialise(floats)
    if len(literals) == len(floats):
        return executable, []
    changing = [x for i, x in enumerate(floats) if i not in literals]
    scalar = partial(torch.scalar_tensor, dtype=torch.float64)
    return executable, _call_untraced(list, map(scalar, changing))


class _FloatSpecialiser:
    """Specialises a graph on its floats. Each is a literal until it is seen with a second value."""

    def __init__(self, graph: Graph, backend: backends.Choice) -> None:
        self.graph, self.backend = graph, backend
        self.latest: tuple[Executable, dict[int, float]] | None = None
        self.lock = new_lock()

    def specialise(self, floats: Sequence[float]) -> tuple[Executable, dict[int, float]]:
        """Return an executable that is valid for `floats`, and its literals by position."""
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
    """Compare floats, such that NaN equals NaN and 0.0 differs from -0.0."""
    return a == b != 0 or repr(a) == repr(b)


@memoised
def _specialiser(graph: Graph, floats: int, backend: backends.Choice) -> _FloatSpecialiser:
    return _FloatSpecialiser(graph, backend)


_executable = memoised(Executable)
