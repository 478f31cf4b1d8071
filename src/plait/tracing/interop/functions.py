"""Tracing an `autograd.Function`.

Its forward is traced inline. The results then pass through a `Custom` node, which holds the
Function's rules. The rules that will probably be needed are traced at once, with this call's `ctx`,
so that the graph does not depend on Python state. Any other rule is traced by a `CallSite` when a
pass asks for it.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from plait import _torch
from plait.ir import Flags, Type, Value, build_graph, current_builder, located
from plait.ops.foreign import Foreign
from plait.ops.markers import Detach
from plait.tracing.core.modes import Recording
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import PYTHON_FLOAT, Trace, tracing
from plait.tracing.execute.program import Program
from plait.tracing.interop.call_sites import CallSite, TracedRule, site_of, trace_rule
from plait.tracing.interop.eager_calls import apply_eagerly, eager_calls, with_current_state
from plait.tracing.interop.function_call import FunctionCall, backward_of, implements, position
from plait.tracing.interop.reducing_vmap import apply_reducing_vmap
from plait.tracing.interop.rule_state import Reads
from plait.tracing.interop.rule_tracing import expected_order
from plait.tracing.interop.rules import Rule
from plait.tracing.interop.transposition import emit_jvp
from plait.transforms.custom import Custom, Rules, Tangents, Values

# For a Function of PyTorch's, plain code that is traced in place of its `apply`.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {}


@functools.cache
def intercept_functions() -> None:
    """Patch `Function.apply` and `checkpoint`, which no mode sees.

    The patches act only in a trace, in `functional_call` and in the eager fallback.
    """

    def is_tracing() -> bool:
        return tracing.trace is not None

    _torch.intercept_apply(lambda: is_tracing() or eager_calls.is_watched, is_tracing, _apply)
    _torch.wrap_recomputation(with_current_state)


@_torch.hidden_from_dynamo
def _apply(function: Any, args: Any, kwargs: Any) -> Any:
    """Replace `Function.apply`. A few of PyTorch's own Functions are special cases."""
    trace = tracing.trace
    if trace is None:
        return apply_eagerly(function, args, kwargs)
    if kwargs and not implements(function, "setup_context"):
        # Autograd tracks a tensor that is passed by name as if it were passed by position.
        bound = inspect.signature(function.forward).bind(None, *args, **kwargs)
        args, kwargs = bound.args[1:], bound.kwargs
    if function is _torch.ModuleHookFunction:
        trace.findings.has_hooks = True
        return _torch.direct_apply(function)(*args, **kwargs)
    if function is CheckpointFunction:
        return args[0](*args[2:])
    if _torch.is_custom_op_function(function):
        raise NeedsRealTensors("An operator that is called from C++")
    with Recording(trace):
        if function in REPLACEMENTS:
            return REPLACEMENTS[function](*args)
        return apply_function(trace, function, args, kwargs)


def apply_function(trace: Trace, function: Any, args: Any, kwargs: Any) -> Any:
    """Trace `function.apply(*args, **kwargs)`, and return its result."""
    call = FunctionCall(function, args, kwargs)
    tracked = tuple(
        flag and x.requires_grad for flag, x in zip(call.differentiable_inputs, call.inputs)
    )
    lineage = list(trace.lineage())
    if implements(function, "vmap") and any(level.options.batch for level in lineage):
        _check_vmap_rule(call)
        if (combined := apply_reducing_vmap(trace, call)) is not None:
            return combined
    # Inside a derivative rule, saved outputs have a derivative though they do not require grad.
    is_in_rule = any(level.options.order < 0 for level in lineage)
    is_forward = any(level.options.is_forward for level in lineage)
    wanted = (
        call.differentiable_inputs
        if is_in_rule or (is_forward and not call.callback.has_jvp)
        else tracked
    )
    call.forward(trace, wanted)
    is_only_vmap = all(level.options.batch for level in lineage) and not _torch.has_dual_level()
    # A foreign node has the Function's derivatives already.
    needs_no_rule = call.ctx is None or (is_only_vmap and not any(tracked))
    if not call.outputs or (needs_no_rule and not implements(function, "vmap")):
        return call.result.fill(call.outputs)

    backward = jvp = reads = None
    is_tracked = torch.is_grad_enabled() and (any(tracked) or is_in_rule)
    if call.ctx and any(call.differentiable_outputs) and expected_order(trace, is_tracked) > 0:
        if is_forward and call.callback.has_jvp:
            jvp = _try_rule(
                trace, call, True, call.differentiable_inputs, call.differentiable_outputs
            )
        if (is_tracked or is_forward) and any(wanted) and backward_of(function):
            reads = Reads(trace, function, backward_of(function), call.ctx)
            backward = _try_rule(trace, call, False, call.differentiable_outputs, wanted)
    outputs = _attach_rules(trace, call, backward, jvp)
    for i, y in enumerate(call.outputs):
        if position(y, call.dirty) is not None:
            outputs[i] = y.copy_(outputs[i])
    if reads and backward:
        reads.record(backward.rule, backward.unsaved, outputs)
    return call.result.fill(outputs)


def _try_rule(
    trace: Trace, call: FunctionCall, is_forward: bool, given: Flags, wanted: Flags
) -> TracedRule | None:
    """Trace a rule in advance, or return None if that fails.

    The rule may never be needed. If it is, the call site tries again, so a call that cannot be
    repeated must fall back now.
    """
    try:
        return trace_rule(trace, call, is_forward, given, wanted)
    except Exception as error:
        if call.has_hidden_inputs:
            raise NeedsRealTensors(f"A rule of {call.callback.name}") from error
        return None


def _check_vmap_rule(call: FunctionCall) -> None:
    name = call.callback.name
    if call.function.generate_vmap_rule:
        problem = f"{name} has both generate_vmap_rule=True and a vmap staticmethod."
        raise RuntimeError(located(problem, "Remove one of the two."))
    if any(isinstance(x, Tensor) for x in call.kwargs.values()):
        problem = f"The vmap staticmethod of {name} gets no in_dims for kwarg-only Tensor args."
        raise NotImplementedError(located(problem, "Pass tensors by position."))


def _attach_rules(
    trace: Trace, call: FunctionCall, backward: TracedRule | None, jvp: TracedRule | None
) -> list[Tensor]:
    """Pass the call's outputs through a `Custom` node that holds its rules, and return them.

    The node's inputs are `(*outputs, *inputs, *residuals, *floats)`. The last two are what the
    traced rules read.
    """
    count = len(call.outputs)
    # Copies, so that autograd does not object if the caller writes to one of these later.
    tensors: list[Tensor] = [trace.wrap(trace.view_of(y).read()) for y in call.outputs]
    tensors += [x.clone() if x.requires_grad else x for x in call.originals]
    traced = [rule for rule in (backward, jvp) if rule]
    for rule in traced:
        tensors += rule.residuals
    floats = [number for rule in traced for number in rule.floats]

    placed: dict[TracedRule | None, Rule] = {}
    residual, number = count + len(call.inputs), len(tensors)
    for rule in traced:
        placed[rule] = rule.placed(count, residual, number)
        residual, number = residual + len(rule.residuals), number + len(rule.floats)
    backward_rule, jvp_rule = placed.get(backward), placed.get(jvp)
    materializes = call.ctx is not None and call.ctx.materialize_grads
    site = None if _is_complete(call, backward_rule, materializes) else site_of(trace, call)
    rules = _FunctionRules(
        call.callback.name,
        len(call.inputs),
        call.differentiable_outputs,
        materializes,
        backward_rule,
        jvp_rule,
        site,
    )

    def mark(*values: Value) -> list[Value]:
        scalars, rest = values[: len(floats)], values[len(floats) :]
        marked = Custom(rules, count).emit(*map(Detach(), rest[:count]), *rest[count:], *scalars)
        return [y if flag else Detach()(y) for y, flag in zip(marked, call.differentiable_outputs)]

    graph = build_graph(mark, [*[PYTHON_FLOAT] * len(floats), *map(Type.of, tensors)])
    return list(Program(graph, floats, None)(*tensors))


def _is_complete(call: FunctionCall, backward: Rule | None, materializes: bool) -> bool:
    """Return whether `backward` is the only rule that can be needed, so that no call site is.

    A call site makes the graph depend on the values of float arguments, so it is best left out.
    """
    if backward is None or call.callback.has_jvp or implements(call.function, "vmap"):
        return False
    has_one_pattern = materializes or sum(call.differentiable_outputs) == 1
    return has_one_pattern and backward.wanted == call.differentiable_inputs


def _is_subset(some: Sequence[bool], others: Sequence[bool]) -> bool:
    """Return whether each flag that is set in `some` is set in `others`."""
    return all(b for a, b in zip(some, others) if a)


@dataclass(frozen=True)
class _FunctionRules(Rules):
    """The rules of one call: those traced in advance, and a call site to trace any others.

    Where no rule can be traced, derivatives come from the Function as a foreign node.
    """

    name: str
    inputs: int  # how many tensors the Function takes
    differentiable: Flags  # which of its outputs have derivatives
    materializes: bool  # whether its rules get zeros for missing seeds
    backward: Rule | None
    forward: Rule | None
    site: CallSite | None

    def is_linear(self) -> bool:
        return self.backward is not None and self.backward.is_linear()

    def _own(self, items: Sequence[Any]) -> Any:
        """Given an item for each input of the node, return those for the Function's inputs."""
        return items[len(self.differentiable) : len(self.differentiable) + self.inputs]

    def _rule(self, is_forward: bool, given: Flags, wanted: Flags) -> Rule | None:
        """Return a rule from the `given` seeds to the `wanted` derivatives, or None."""
        rule = self.forward if is_forward else self.backward
        is_usable = rule and _is_subset(wanted, rule.wanted) and _is_subset(given, rule.given)
        if self.site is None or (rule and is_usable and (self.materializes or given == rule.given)):
            return rule
        if is_usable and not self.site.is_repeatable:
            return rule  # with zeros for the missing seeds
        return self.site.rule(is_forward, given, wanted)

    def _differentiable_inputs(self, flags: Sequence[bool]) -> Flags:
        differentiable = self.site.differentiable_inputs if self.site else self.backward.wanted  # type: ignore[union-attr]
        return tuple(a and b for a, b in zip(self._own(flags), differentiable))

    def _foreign(self, outputs: Values) -> Foreign:
        assert self.site is not None
        return Foreign(self.site.callback, tuple(y.type for y in outputs))

    def _require_backward(self, missing: str) -> None:
        if self.site and backward_of(self.site.function) is None:
            problem = f"{self.name} defines {missing}, so it has no such derivative."
            advice = "You must implement the backward method, or detach its inputs."
            raise NotImplementedError(located(problem, advice, current_builder().source))

    def vjp(self, inputs: Values, outputs: Values, cotangents: Tangents, wanted: Flags) -> Tangents:
        wrt, found = self._differentiable_inputs(wanted), [None] * len(inputs)
        if not any(wrt):
            return found
        self._require_backward("no backward")
        if rule := self._rule(False, tuple(c is not None for c in cotangents), wrt):
            own = rule([*inputs, *outputs], cotangents)
        else:
            own = self._foreign(outputs).vjp(self._own(inputs), outputs, cotangents, wrt)
        return [*found[: len(outputs)], *own, *found[len(outputs) + self.inputs :]]

    def jvp(self, inputs: Values, outputs: Values, tangents: Tangents) -> Tangents:
        wrt = self._differentiable_inputs([t is not None for t in tangents])
        seeds = [t if flag else None for t, flag in zip(self._own(tangents), wrt)]
        if not any(wrt):
            return [None] * len(outputs)
        if self.site and self.site.callback.has_jvp:
            if rule := self._rule(True, wrt, self.differentiable):
                return rule([*inputs, *outputs], seeds)
        else:
            self._require_backward("neither jvp nor backward")
            rule = self._rule(False, self.differentiable, wrt)
            if rule:
                return emit_jvp(self.name, rule, [*inputs, *outputs], seeds)
        return self._foreign(outputs).jvp(self._own(inputs), outputs, seeds)

    def map(self, inputs: Values, batched: Flags, size: int) -> Values | None:
        if self.site is None or not any(self._own(batched)):
            return None
        return self.site.map(self._own(inputs), self._own(batched), size)
