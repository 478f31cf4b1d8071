"""Derivatives that only autograd's tape knows: those of backward hooks and of C++ Functions.

Autograd records the whole trace. If its tape has such a node, differentiating the traced operations
would give another gradient. The results then pass through one `Custom` node, whose rule is
autograd's own backward pass, traced.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Flags, Type, Value, current_builder, located
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace
from plait.tracing.execute.backward_hooks import TAPE
from plait.tracing.interop.rule_state import finish_rules
from plait.tracing.interop.rule_tracing import (
    Closure,
    expected_order,
    has_cpp_functions,
    trace_closure,
)
from plait.tracing.interop.rules import Rule
from plait.tracing.interop.transposition import emit_jvp
from plait.transforms.analysis import influences, pick, unpick
from plait.transforms.custom import Custom, Rules, Tangents, Values
from plait.transforms.simplify import simplify


def read_results(
    trace: Trace, arguments: Sequence[Tensor], results: Sequence[Tensor], since: int
) -> list[Value]:
    """Return the values of `results`, with the tape's derivative attached if it may differ.

    `since` is the number of the first autograd node that the trace made.
    """
    finish_rules(trace, results)
    values = [trace.view_of(y).read() for y in results]
    has_cpp = has_cpp_functions(trace, results, since)
    if not trace.findings.has_hooks and not has_cpp:
        return values
    sources = [*arguments, *(x.tensor for x in trace.bindings.operands[len(arguments) :])]
    is_live = [x.requires_grad for x in sources]
    is_tracked = [y.requires_grad for y in results]
    if not any(is_live) or not any(is_tracked):
        return values
    if any(
        x.is_written and x.view.storage.is_recorded for x in pick(trace.bindings.operands, is_live)
    ):
        raise NeedsRealTensors("A backward pass through an input that is overwritten")
    captured = pick(sources[len(arguments) :], is_live[len(arguments) :])
    with _stopped_at_inputs(pick(sources, is_live), captured):
        tape = _Tape(trace, sources, len(arguments))
        marked = iter(tape.marked(pick(results, is_tracked), has_cpp))
    return [next(marked) if flag else value for value, flag in zip(values, is_tracked)]


@contextlib.contextmanager
def _stopped_at_inputs(sources: Sequence[Tensor], captured: Sequence[Tensor]) -> Iterator[None]:
    """Stop backward passes at the trace's inputs. Autograd does the rest later, from outside.

    For that reason, this also suspends the hooks of the `captured` tensors.
    """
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


class _BackwardPass(NamedTuple):
    """One traced backward pass. `seeded` flags its cotangents, and `found` its gradients."""

    closure: Closure
    seeded: Flags
    found: Flags


class _Tape:
    """Attaches autograd's backward pass to the results, and to the tensors that it saved.

    A backward pass reads only saved tensors, so one that can start from any of them is enough for
    derivatives of every order. A hook can tell a missing gradient from a zero, so each likely set
    of starting points gets a pass of its own.
    """

    def __init__(self, trace: Trace, sources: list[Tensor], arguments: int) -> None:
        self.trace, self.sources, self.arguments = trace, sources, arguments
        self.wanted = tuple(x.requires_grad for x in sources)

    def marked(self, results: list[Tensor], has_cpp: bool) -> list[Value]:
        """Emit the `Custom` node, and return the values that it gives for `results`."""
        trace, tensors = self.trace, list(results)
        passes = [self._backward(tensors, (True,) * len(results))]
        first = passes[0].closure
        # A hook has stored tracers. Another pass would run it again, and make it store tracers that
        # never get a value.
        if not first.has_escaped and self._may_differentiate_twice():
            known = {_identity(x) for x in self.sources}
            saved = {
                _identity(x): x for x in first.operands if x.grad_fn and _identity(x) not in known
            }
            tensors += saved.values()
            used = self._used_for_arguments(passes[0])
            if trace.findings.has_hooks and used & saved.keys():
                seeded = (False,) * len(results) + tuple(key in used for key in saved)
                passes.append(self._backward(tensors, seeded))
            passes.append(self._backward(tensors, (True,) * len(tensors)))
        inputs = [*(trace.view_of(y).read() for y in tensors)]
        inputs += [x.value for x in trace.bindings.operands[: len(self.sources)]]
        places = {_identity(y): i - len(tensors) for i, y in enumerate(tensors)}
        sources = set(map(_identity, self.sources))
        rules = []
        for closure, seeded, found in passes:
            slots = [*range(len(inputs), len(inputs) + len(closure.floats))]
            inputs += map(trace.add_float, closure.floats)
            for x in closure.operands:
                if len(passes) > 1 and _identity(x) in places:
                    slots.append(places[_identity(x)])
                    continue
                value = trace.view_of(x).read()
                if len(passes) == 1 and x.requires_grad and _identity(x) not in sources:
                    # A rule with no passes raises if a second derivative gets here.
                    (value,) = trace.emit(Custom(_TapeRules((), 0, False), 1), (value,))
                slots.append(len(inputs))
                inputs.append(value)
            seeded += (False,) * (len(tensors) - len(seeded))
            traced = closure.with_zero_flags
            rules.append(Rule(closure.graph, seeded, self.wanted, found, traced, tuple(slots)))
        marker = Custom(_TapeRules(tuple(rules), len(self.sources), has_cpp), len(tensors))
        return list(trace.emit(marker, tuple(inputs))[: len(results)])

    def _may_differentiate_twice(self) -> bool:
        lineage = list(self.trace.lineage())
        is_order_unknown = lineage[-1].options.is_reused or not any(
            level.options.order for level in lineage
        )
        return is_order_unknown or expected_order(self.trace, True) > 1

    def _backward(self, tensors: list[Tensor], seeded: Flags) -> _BackwardPass:
        """Trace autograd's backward pass from the `seeded` ones among `tensors` to the sources."""
        ys, found = pick(tensors, seeded), list[bool]()

        def backward(*seeds: Tensor) -> list[Any]:
            xs = pick(self.sources, self.wanted)
            grads = torch.autograd.grad(ys, xs, seeds, True, True, allow_unused=True)
            found[:] = [g is not None for g in unpick(grads, self.wanted)]
            return [g for g in grads if g is not None]

        try:
            closure = trace_closure(self.trace, backward, list(map(Type.of, ys)), order=-1)
        except Exception as error:
            raise NeedsRealTensors("A backward hook or a C++ Function") from error
        return _BackwardPass(closure, seeded, tuple(found))

    def _used_for_arguments(self, first: _BackwardPass) -> set[Hashable]:
        """Return the identities of the saved tensors that this transform's gradients depend on."""
        graph, closure = simplify(first.closure.graph), first.closure
        count = sum(first.found[: self.arguments] if self.trace.options.order else first.found)
        used = influences(graph, [i < count for i in range(len(graph.outputs))])
        values = graph.inputs[len(closure.floats) :]
        return {_identity(x) for x, value in zip(closure.operands, values) if value in used}


def _identity(x: Tensor) -> Hashable:
    """Return a key for `x` that survives being saved, since autograd unpacks a new object."""
    return (x.grad_fn, x.output_nr) if x.grad_fn else id(x)


@dataclass(frozen=True)
class _TapeRules(Rules):
    """The rules of a node whose inputs are `(*marked, *the trace's inputs, *what passes read)`."""

    passes: tuple[Rule, ...]
    inputs: int
    has_cpp: bool
    name = TAPE

    def is_linear(self) -> bool:
        return all(rule.is_linear() for rule in self.passes)

    def has_hooks(self) -> bool:
        return not self.has_cpp

    def vjp(self, inputs: Values, outputs: Values, cotangents: Tangents, wanted: Flags) -> Tangents:
        given = [c is not None for c in cotangents]
        for rule in self.passes:
            if all(pick(rule.given, given)):
                found = [*[None] * len(outputs), *rule([*inputs, *outputs], cotangents)]
                return found + [None] * (len(inputs) - len(found))
        problem = "plait cannot differentiate this gradient, which passed through a backward hook."
        advice = "Remove any hook that keeps the tensors it is given."
        raise NotImplementedError(located(problem, advice, current_builder().source))

    def jvp(self, inputs: Values, outputs: Values, tangents: Tangents) -> Tangents:
        if not self.has_cpp:
            return tangents[: len(outputs)]  # as in PyTorch, forward mode runs no hooks
        rule, seeds = self.passes[-1], tangents[len(outputs) :][: self.inputs]
        if not all(pick(rule.wanted, [t is not None for t in seeds])):
            problem = "Forward mode reaches a C++ Function through a tensor that autograd ignored."
            advice = "Make that tensor require grad, or use reverse mode."
            raise NotImplementedError(located(problem, advice, current_builder().source))
        return emit_jvp("a C++ Function", rule, [*inputs, *outputs], seeds)
