"""Tracing the rules of an `autograd.Function` into graphs.

`trace_rule` traces a rule during the call, with the call's own `ctx`. A `CallSite` traces one
later, when a pass asks for it, by calling the Function again on placeholders.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Flags, Graph, Type, Value, inline, located
from plait.ir.errors import ConcretizationError, stems_from
from plait.ir.threads import Local, new_lock
from plait.ops.foreign import Foreign
from plait.tracing.core.real_tensors import needs_real_tensors
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.trees import take_call_tensors
from plait.tracing.execute.program import Program
from plait.tracing.guards.snapshot import CodeWatcher, Snapshot
from plait.tracing.interop.foreign_calls import Invocation
from plait.tracing.interop.function_call import (
    FunctionCall,
    backward_of,
    implements,
    is_once_differentiable,
    position,
)
from plait.tracing.interop.rule_tracing import trace_closure, trace_standalone
from plait.tracing.interop.rules import Rule
from plait.tracing.rng.draws import RandomnessError
from plait.transforms.analysis import pick, unpick
from plait.transforms.batching import stacked
from plait.transforms.custom import non_differentiable

_MAX_SITES = 512


@dataclass(eq=False)
class TracedRule:
    """A rule, and what its graph reads. The graph takes `(*floats, *operands, *seeds)`."""

    rule: Rule
    floats: tuple[float, ...]
    # For each operand, whether it is an "input", an "output" or a "residual", and its position.
    operands: list[tuple[str, int]]
    residuals: list[Tensor]
    unsaved: list[Tensor]  # the tensors that it read by other ways than `ctx.saved_tensors`

    def placed(self, outputs: int, residuals: int, floats: int) -> Rule:
        """Return the rule, with slots that say where a `Custom` node has its operands.

        The Function has `outputs` outputs. The node's residuals and floats start at the given
        positions among its inputs. Negative slots are the node's own outputs.
        """
        starts = {"input": outputs, "output": -outputs, "residual": residuals}
        slots = [*range(floats, floats + len(self.floats))]
        return replace(self.rule, slots=(*slots, *(starts[kind] + i for kind, i in self.operands)))


def trace_rule(
    trace: Trace, call: FunctionCall, is_forward: bool, given: Flags, wanted: Flags
) -> TracedRule:
    """Trace the `jvp` or `backward` of `call`, from the `given` seeds to the `wanted` results."""
    types = [Type.of(x) for x in pick(call.inputs if is_forward else call.outputs, given)]
    found: list[bool] = []

    def body(has_graph: bool, is_tracked: bool, *seeds: Tensor) -> list[Any]:
        if is_tracked:  # copies, since a rule may write to its seeds
            seeds = tuple(x.requires_grad_().clone() for x in seeds)
        method = call.jvp if is_forward else call.backward
        with torch.set_grad_enabled(has_graph):
            results = method(unpick(seeds, given), wanted, is_tracked)
        found[:] = [y is not None for y in results]
        return pick(results, found)

    is_marked = not is_forward and is_once_differentiable(backward_of(call.function))
    # A rule that was written for first derivatives only may fail on a seed that requires grad, or
    # make writes that autograd refuses.
    attempts = [(False, False)] if is_marked else [(True, True), (True, False), (False, False)]
    for has_graph, is_tracked in attempts:
        try:
            attempt = functools.partial(body, has_graph, is_tracked)
            closure = trace_closure(trace, attempt, types, order=-1)
            break
        except Exception as error:
            if isinstance(error, ConcretizationError) or needs_real_tensors(error):
                raise
            if not (is_tracked or (has_graph and _torch.is_forbidden_write_error(error))):
                raise
    graph = (
        closure.graph
        if has_graph
        else non_differentiable(closure.graph, call.callback.name, is_marked)
    )
    rule = Rule(graph, given, wanted, tuple(found), closure.with_zero_flags)
    assert call.ctx is not None
    unsaved = [x for x in closure.operands if position(x, call.ctx.to_save) is None]
    traced = TracedRule(rule, closure.floats, [], [], unsaved)
    for x in closure.operands:
        if position(x, call.dirty) is None and (i := position(x, call.originals)) is not None:
            traced.operands.append(("input", i))
        elif (i := position(x, call.outputs)) is not None and call.differentiable_outputs[i]:
            traced.operands.append(("output", i))
        else:
            traced.operands.append(("residual", len(traced.residuals)))
            # What `forward` computed has no history, unless it turned grad mode on.
            traced.residuals.append(x if x.requires_grad else x.detach())
    return traced


class VmapInfo(NamedTuple):
    """The `info` argument of a Function's `vmap` rule."""

    batch_size: int
    randomness: str


class _ActiveSite(Local):
    """The call site that this thread is tracing a rule for, if any."""

    site: "CallSite | None" = None


_active = _ActiveSite()


class CallSite:
    """A Function with its tensors' types and its other arguments, which can repeat the call.

    It holds no tensors. Passes cache the rules that a site gave them, so a site is replaced by a
    new one once any Python state that those rules read has changed.
    """

    def __init__(self, call: FunctionCall, randomness: str) -> None:
        self.function, self.callback, self.randomness = call.function, call.callback, randomness
        self.differentiable_inputs = call.differentiable_inputs
        self.has_context = call.ctx is not None
        self.is_repeatable = not call.has_hidden_inputs
        self.input_types = list(map(Type.of, call.inputs))
        self.output_types = list(map(Type.of, call.outputs))
        self._snapshots: list[Snapshot] = []
        self._inner: set[CallSite] = set()  # the sites of the Functions that its rules call
        self._cache: dict[Any, Any] = {}

    def holds(self) -> bool:
        """Return whether the Python state that its rules and nested sites read is unchanged."""
        todo, seen = [self], {self}
        while todo:
            site = todo.pop()
            if not all(snapshot.holds() for snapshot in site._snapshots):
                return False
            todo += site._inner - seen
            seen |= site._inner
        return True

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Guard the Python state that the code in a block reads."""
        outer, _active.site = _active.site, self
        try:
            with CodeWatcher() as watcher:
                yield
        finally:
            _active.site = outer
        roots = [self.function, *self.callback.arguments.leaves]
        self._snapshots.append(Snapshot(roots, watcher.codes))

    def _cached(self, method: Callable[..., Any], *args: Any) -> Any:
        """Return `method(*args)`, cached and guarded."""
        if not self.is_repeatable:
            problem = (
                f"{self.callback.name} reaches tensors by other ways than its arguments, "
                "so plait cannot call it again for this rule."
            )
            raise NotImplementedError(
                located(problem, "Pass apply only tensors and plain values.", self.callback.source)
            )
        key = (method.__name__, *args)
        if key not in self._cache:
            if len(self._cache) >= 64:
                self._cache.clear()
            with self._guarded():
                self._cache[key] = method(*args)
        return self._cache[key]

    def rule(self, is_forward: bool, given: Flags, wanted: Flags) -> Rule | None:
        """Return the `jvp` or `backward` rule, or None if it cannot be traced.

        The caller then runs it on real tensors, which raises again any error that is the user's.
        """
        return (
            self._cached(self._trace_rule, is_forward, given, wanted) if self.has_context else None
        )

    def _trace_rule(self, is_forward: bool, given: Flags, wanted: Flags) -> Rule | None:
        """Call the Function again on placeholders, and return its rule with that call built in."""
        inputs, outputs = len(self.input_types), len(self.output_types)
        needs, rules = given if is_forward else wanted, []

        def repeat(*tensors: Tensor) -> Sequence[Tensor]:
            trace = tracing.trace
            assert trace is not None
            xs = [x.requires_grad_(flag).clone() for x, flag in zip(tensors, needs)]
            call = FunctionCall(self.function, *self.callback.arguments.fill(xs))
            call.forward(trace, needs)
            traced = trace_rule(trace, call, is_forward, given, wanted)
            rules.append(traced.rule)
            pools = {"input": call.originals, "output": tensors[inputs:]}
            operands = [pools.get(kind, traced.residuals)[i] for kind, i in traced.operands]
            program = Program(traced.rule.graph, traced.floats, None)
            return program(*operands, *tensors[inputs + outputs :])

        seeds = pick(self.input_types if is_forward else self.output_types, given)
        try:
            graph = trace_standalone(repeat, [*self.input_types, *self.output_types, *seeds])
        except Exception:
            return None
        slots = (*range(outputs, outputs + inputs), *range(-outputs, 0))
        return replace(rules[0], graph=graph, slots=slots)

    def map(self, inputs: Sequence[Value], batched: Flags, size: int) -> Sequence[Value] | None:
        """Emit the Function's `vmap` rule and return the outputs, or None if it cannot be used."""
        if not implements(self.function, "vmap"):
            return None
        rule = self._cached(self._trace_map, batched, size)
        return inline(rule, inputs) if isinstance(rule, Graph) else rule and rule.emit(*inputs)

    def _trace_map(self, batched: Flags, size: int) -> Graph | Foreign | None:
        """Return the `vmap` rule as a graph, or as a foreign op if it needs real tensors."""
        run = functools.partial(self._run_vmap, batched, size)
        try:
            return trace_standalone(run, stacked(self.input_types, batched, size))
        except Exception as error:
            if stems_from(error, RandomnessError):
                return None  # the traced forward has each example's numbers already
            if not isinstance(error, ConcretizationError) and not needs_real_tensors(error):
                raise
        _, skeleton = take_call_tensors(([torch.empty(0)] * len(batched), {}))
        return Foreign(Invocation(run, self.callback.name, skeleton), self._stacked_outputs(size))

    def _stacked_outputs(self, size: int) -> tuple[Type, ...]:
        return tuple(type.with_shape((size, *type.shape)) for type in self.output_types)

    def _run_vmap(self, batched: Flags, size: int, *tensors: Tensor) -> list[Tensor]:
        """Call the `vmap` rule, check its results, and return them with the batch axis first."""
        arguments = self.callback.arguments
        args, kwargs = arguments.fill([x.clone() for x in tensors])
        in_dims, _ = arguments.fill_only([0 if flag else None for flag in batched])
        with torch.no_grad():
            returned = self.function.vmap(VmapInfo(size, self.randomness), in_dims, *args, **kwargs)
        if not isinstance(returned, tuple) or len(returned) != 2:
            got = (
                f"{len(returned)} returns" if isinstance(returned, tuple) else f"a {type(returned)}"
            )
            raise self._vmap_error(
                f"to have two returns, an output and out_dims. Got {got} instead"
            )
        leaves, structure = _torch.flatten_tree(returned[0])
        dims = _torch.broadcast_over_tree(returned[1], structure)
        if dims is None:
            raise self._vmap_error(
                "to match out_dims to its output, but it returned an incompatible pair"
            )
        results = [
            y.expand(size, *y.shape) if dim is None else y.movedim(dim, 0)
            for y, dim in zip(leaves, dims)
            if isinstance(y, Tensor)
        ]
        got = ", ".join(str(Type.of(y)) for y in results)
        want = ", ".join(map(str, self._stacked_outputs(size)))
        if got != want:
            raise self._vmap_error(f"to return {want} as forward does, not {got}")
        return results

    def _vmap_error(self, expectation: str) -> RuntimeError:
        problem = f"{self.callback.name}: Expected the vmap staticmethod {expectation}."
        return RuntimeError(located(problem, source=self.callback.source))


_sites: dict[Any, CallSite] = {}
_lock = new_lock()


def site_of(trace: Trace, call: FunctionCall) -> CallSite:
    """Return the site for `call`. Equal calls share one, so that their graphs are equal."""
    batches = [level.options.batch for level in trace.lineage() if level.options.batch]
    inherited = _active.site.randomness if _active.site else "error"
    randomness = batches[0].randomness if batches else inherited
    key = (
        call.callback,
        randomness,
        call.ctx is None,
        call.has_hidden_inputs,
        *map(Type.of, call.inputs + call.outputs),
    )
    with _lock:
        site = _sites.pop(key, None)
        if site is None or not site.holds():
            site = CallSite(call, randomness)
        _sites[key] = site
        if len(_sites) > _MAX_SITES:
            del _sites[next(iter(_sites))]
    if _active.site is not None:
        _active.site._inner.add(site)
    trace.guard_state(site)  # a compiled graph has the rules built in
    return site
