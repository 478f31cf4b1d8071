"""Gradients that only PyTorch's autograd knows: hooks, C++ Functions and optimised TorchScript.

Autograd has recorded the whole trace. Where its record says more than the operations do, the
results get one marker, whose rule is autograd's own backward pass, traced.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type, Value, current_builder, located
from plait.ops.foreign import history
from plait.ops.markers import Detach
from plait.tracing.foreign.rules import expected_order, trace_closure
from plait.tracing.foreign.storage import NeedsStorage
from plait.tracing.trace import Trace
from plait.transforms.analysis import Flags, pick
from plait.transforms.custom import Custom, Rule, Rules, Tangents, Values

_FOREIGN_NODES = ("CppNode", "DifferentiableGraphBackward")


def read_results(
    trace: Trace, arguments: Sequence[Tensor], results: Sequence[Tensor], since: int
) -> list[Value]:
    """The values of `results`, with the derivatives that autograd's nodes from `since` on give."""
    values = [trace.view_of(y).read() for y in results]
    # A C++ Function hides its operations from autograd, which leaves a marker in the trace.
    if not trace.has_hooks and not any(isinstance(node.op, Detach) for node in trace.nodes):
        return values
    names = {node.name() for node in history(results, since)}
    is_foreign = any(kind in name for name in names for kind in _FOREIGN_NODES)
    sources = [*arguments, *(x.tensor for x in trace.operands[len(arguments) :])]
    is_live = [x.requires_grad for x in sources]
    if not (trace.has_hooks or is_foreign) or not any(is_live):
        return values
    if any(x.is_written and x.view.cell.is_recorded for x in pick(trace.operands, is_live)):
        raise NeedsStorage("A backward pass through an input that is overwritten")
    order = expected_order(trace, True)
    if not any(level.order for level in trace.lineage()):
        order = 2  # autograd is outside, and may differentiate its gradient
    with _sealed(pick(sources, is_live), pick(sources, is_live)[sum(is_live[: len(arguments)]) :]):
        return _Tape(trace, sources, is_foreign).marked(results, order)


@contextlib.contextmanager
def _sealed(sources: Sequence[Tensor], captured: Sequence[Tensor]) -> Iterator[None]:
    """Stop the backward pass at the trace's inputs. What lies beyond them is autograd's outside."""
    nodes = filter(None, (x.grad_fn for x in sources))
    handles = [node.register_prehook(lambda grads: (None,) * len(grads)) for node in nodes]
    hooks = [(table, dict(table)) for table in map(_torch.tensor_hooks, captured)]
    try:
        for table, _ in hooks:
            table.clear()
        yield
    finally:
        for table, entries in hooks:
            table.update(entries)
        for handle in handles:
            handle.remove()


class _Tape:
    def __init__(self, trace: Trace, sources: list[Tensor], is_foreign: bool) -> None:
        self.trace, self.sources, self.is_foreign = trace, sources, is_foreign
        self.inputs = [x.value for x in trace.operands]
        self.wanted = tuple(x.requires_grad for x in sources)

    def marked(self, tensors: Sequence[Tensor], order: int) -> list[Value]:
        """The values of `tensors`, with autograd's derivatives up to `order`."""
        trace = self.trace
        values = [trace.view_of(y).read() for y in tensors]
        live = [y.requires_grad for y in tensors]
        if not any(live):
            return values
        rule, residuals = self._backward(pick(tensors, live), order) if order else (None, [])
        inputs = (*pick(values, live), *self.inputs, *residuals)
        marker = Custom(_TapeRules(rule, len(self.inputs), self.is_foreign), sum(live))
        found = iter(trace.emit(marker, inputs))
        return [next(found) if flag else value for value, flag in zip(values, live)]

    def _backward(self, ys: list[Tensor], order: int) -> tuple[Rule, list[Value]]:
        trace, found = self.trace, list[bool]()

        def backward(*seeds: Tensor) -> list[Any]:
            xs = pick(self.sources, self.wanted)
            grads = iter(torch.autograd.grad(ys, xs, seeds, True, True, allow_unused=True))
            spread = [next(grads) if flag else None for flag in self.wanted]
            found[:] = [g is not None for g in spread]
            return pick(spread, found)

        try:
            closure = trace_closure(trace, backward, list(map(Type.of, ys)), order=-1)
        except Exception as error:
            raise NeedsStorage("A backward hook or a C++ Function") from error
        # Another pass would run the hooks again, and hand out tensors that never get a value.
        deeper = 0 if closure.publishes else order - 1
        own = {id(x) for x in self.sources}
        is_inner = [id(x) not in own for x in closure.operands]
        inner = iter(self.marked(pick(closure.operands, is_inner), deeper))
        residuals = [trace.add_number(number) for number in closure.numbers] + [
            next(inner) if flag else trace.view_of(x).read()
            for x, flag in zip(closure.operands, is_inner)
        ]
        rule = Rule(closure.graph, (True,) * len(ys), self.wanted, tuple(found))
        start = len(ys) + len(self.inputs)
        return replace(rule, slots=tuple(range(start, start + len(residuals)))), residuals


@dataclass(frozen=True)
class _TapeRules(Rules):
    """For a node whose inputs are `(*results, *the trace's inputs, *what the rule reads)`."""

    backward: Rule | None
    inputs: int
    is_foreign: bool
    name = "autograd"

    def pull(
        self, inputs: Values, outputs: Values, cotangents: Tangents, wanted: Flags
    ) -> Tangents:
        if self.backward is None:
            problem = "plait cannot take this many derivatives through a hook or a C++ Function."
            advice = "Take them with plait's transforms, or remove the hook."
            raise NotImplementedError(located(problem, advice, current_builder().source))
        found = [*[None] * len(outputs), *self.backward(inputs, cotangents)]
        return found + [None] * (len(inputs) - len(found))

    def push(self, inputs: Values, outputs: Values, tangents: Tangents) -> Tangents:
        rule, seeds = self.backward, tangents[len(outputs) :][: self.inputs]
        if self.is_foreign and rule and all(pick(rule.wanted, [t is not None for t in seeds])):
            return rule.transposed(inputs, seeds)
        return tangents[: len(outputs)]  # as in PyTorch, forward mode runs no hooks
