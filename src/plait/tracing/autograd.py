"""Overrides for code that uses PyTorch's autograd inside a traced function.

Autograd records on tracers, so a backward pass is traced like any other code. These overrides deal
with histories and leaves from outside the trace, with batched gradients, and with hooks.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait._torch import autograd
from plait.ir import located
from plait.ops.foreign import history
from plait.tracing.accumulation import accumulate_directly, arguments_to_stop_at
from plait.tracing.core import gradients
from plait.tracing.core.modes import Recording, overrides, untraced
from plait.tracing.core.real_tensors import NeedsRealTensors, has_local_fallback
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.concretization import example_index
from plait.tracing.interop import data_parallel
from plait.tracing.interop.rule_state import check_rules
from plait.tracing.mapping import map_examples

_Tensor: Any = Tensor  # for its descriptors


def _call_traced(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `func` with the function mode on again, since it runs the user's backward code."""
    trace.require_tape()
    check_rules(trace)
    with Recording(trace):
        result = _torch.call_past_overrides(func, args, kwargs)
    if not kwargs.get("retain_graph") and not kwargs.get("create_graph"):
        trace.findings.rule_state = None  # what changes from here on, such as weights, comes after
    return result


def _as_list(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


@overrides(torch.autograd.grad)
def _grad(trace: Trace, func: Any, outputs: Any, inputs: Any, **options: Any) -> Any:
    if options.pop("is_grads_batched", False):
        return _batched_grad(trace, func, outputs, inputs, options)
    if not all(isinstance(y, Tracer) for y in outputs):
        _use_outer_history(trace, options)
    try:
        return _call_traced(trace, func, outputs, inputs, **options)
    except RuntimeError as error:
        if _torch.is_unused_input_error(error) and _is_batched(trace, inputs):
            problem = (
                "vmap: one of the differentiated Tensors appears to not have been used in the "
                "graph. Rows of tensors that were computed outside are not linked to each other."
            )
            advice = (
                "For d y[i] / d x[i], use plait.jacdiag(f)(x). Otherwise compute y inside the "
                "mapped function, or pass allow_unused=True."
            )
            raise RuntimeError(located(problem, advice)) from None
        raise


def _use_outer_history(trace: Trace, options: dict[str, Any]) -> None:
    """Prepare for a backward pass through an autograd graph that was made outside the trace.

    That graph belongs to this call alone. It must be retained, since each group of a split batch
    goes through it.
    """
    trace.mark_single_use()
    options["retain_graph"] = True


def _is_batched(trace: Trace, tensors: Sequence[Any]) -> bool:
    """Return whether one of `tensors` is a row of a batched operand, at any level."""
    storages = [x.traced_view.storage for x in tensors if isinstance(x, Tracer)]
    return any(
        operand.is_batched and operand.view.storage in storages
        for level in trace.lineage()
        for operand in level.bindings.operands
    )


def _batched_grad(trace: Trace, func: Any, outputs: Any, inputs: Any, options: Any) -> Any:
    """Implement `is_grads_batched=True` as a `vmap` over the seeds."""
    seeds = _as_list(options["grad_outputs"])
    options = {**options, "retain_graph": True}

    def one_row(*rows: Tensor) -> tuple[list[Tensor], _HasGradient]:
        rest = iter(rows)
        given = [None if seed is None else next(rest) for seed in seeds]
        grads = func(outputs, inputs, **{**options, "grad_outputs": given})
        return [g for g in grads if g is not None], _HasGradient(g is not None for g in grads)

    with Recording(trace):
        batches = [seed for seed in seeds if seed is not None]
        grads, found = map_examples(one_row, batches, "error", None)
    rest = iter(grads)
    return tuple(next(rest) if flag else None for flag in found)


class _HasGradient(tuple[bool, ...]):
    """Which inputs have a gradient, in the form of `mapping.Results`."""

    @property
    def unbatched(self) -> list[bool]:
        return [False] * sum(self)

    def agrees_with(self, other: Any) -> bool:
        return self == other


@overrides(Tensor.backward)
def _tensor_backward(
    trace: Trace, func: Any, x: Tensor, gradient: Any = None, **options: Any
) -> None:
    _backward(trace, torch.autograd.backward, (x,), grad_tensors=gradient, **options)


@overrides(torch.autograd.backward)
def _backward(trace: Trace, func: Any, tensors: Any, **options: Any) -> None:
    nodes, inputs = list(history(_as_list(tensors))), options.get("inputs")
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    leaves += [x for x in _as_list(tensors) if x.is_leaf and x.requires_grad]
    named = []
    if inputs is not None:
        inputs = [*inputs.values()] if isinstance(inputs, dict) else _as_list(inputs)
        named = [x for x in inputs if isinstance(x, Tensor)]
        options["inputs"] = [_as_input(x) for x in inputs]
    recorders = gradients.recorders_of(trace)
    is_direct = not any(map(autograd.is_reentrant_checkpoint, nodes))
    stops = []
    if len(recorders) == 1 and is_direct and inputs is None and not options.get("create_graph"):
        stops = arguments_to_stop_at(recorders[0], nodes)
        beyond = {*map(id, gradients.leaves_of([trace.bindings.operands[i].tensor for i in stops]))}
        leaves = [x for x in leaves if id(x) not in beyond]
    targets = leaves if inputs is None else [*map(_as_input, named)]
    wrappers = data_parallel.wrappers_of(trace, leaves)
    retaining = [x.tensor for x in trace.bindings.operands if x.tensor.retains_grad]
    if not (
        recorders
        and gradients.open_leaves(recorders, leaves + retaining)
        and all(gradients.open_slots(trace, x, is_accumulated=True) for x in named)
    ):
        if wrappers or stops:
            raise NeedsRealTensors("A sparse gradient")
        _accumulate_by_writes(trace, targets, options)
        return _call_traced(trace, func, tensors, **options)
    outermost = recorders[-1].trace.bindings.operands
    if not stops and not set(nodes).isdisjoint(x.tensor.grad_fn for x in outermost):
        _use_outer_history(trace, options)
    is_retained = options.get("retain_graph")
    if not (options.get("create_graph") if is_retained is None else is_retained):
        recorders[0].released.update(map(_torch.node_number, nodes))
    were_in_backward = [recorder.is_in_backward for recorder in recorders]
    try:
        for recorder in recorders:
            recorder.is_in_backward = True
        if not wrappers and not stops:
            return _call_traced(trace, func, tensors, **options)
        if not is_direct:
            raise NeedsRealTensors("A reentrant checkpoint under DistributedDataParallel")
        reached = accumulate_directly(recorders[0], _as_list(tensors), targets, stops, options)
        for wrapper in wrappers:
            data_parallel.average_gradients(trace, wrapper, reached)
    finally:
        for recorder, flag in zip(recorders, were_in_backward):
            recorder.is_in_backward = flag


def _as_input(x: Any) -> Any:
    """Return the leaf that an argument's tracer stands for, in which `backward` accumulates."""
    holder = gradients.holder_of(x) if isinstance(x, Tracer) and x.requires_grad else x
    return holder if holder is not x and holder.is_leaf and holder.requires_grad else x


def _accumulate_by_writes(trace: Trace, leaves: Sequence[Tensor], options: dict[str, Any]) -> None:
    """Prepare to accumulate into each leaf from outside by a write, which each example makes."""
    for leaf in leaves:
        home = leaf.traced_view.storage.trace if isinstance(leaf, Tracer) else None
        if home is trace or not leaf.is_leaf:
            continue
        if any(level.options.order < 0 for level in trace.lineage()):
            raise NeedsRealTensors("A rule that accumulates into .grad")
        _use_outer_history(trace, options)
        if home:
            gradients.open_slots(trace, leaf)
        if leaf.grad is None:
            with Recording(home) if home else untraced():
                leaf.grad = torch.zeros_like(leaf)
        for level in trace.lineage():
            if level is home:
                break
            if level.options.batch is not None:
                # `vmap` would make a write that is the same for all examples only once. So make
                # this one depend on the example.
                with torch.no_grad():
                    index = example_index(level, leaf.device)
                    leaf.grad.copy_(torch.where(index >= 0, leaf.grad, 0))


@overrides(Tensor.register_hook)
def _register_hook(trace: Trace, func: Any, x: Tensor, hook: Any) -> Any:
    _note_hook(x)
    return func(x, hook)


@overrides(_Tensor.requires_grad.__get__)
def _requires_grad(trace: Trace, func: Any, x: Tensor) -> bool:
    """Ask for the tape if a Function reads this flag, since it may skip gradients without it.

    Forward mode comes from the Function's `backward`, which expects autograd's flags.
    """
    flag = func(x)
    if not flag and has_local_fallback() and isinstance(x, Tracer):
        reader = sys._getframe(2).f_globals  # the caller of the mode's handler
        if not reader.get("__name__", "").startswith("plait."):
            trace.require_tape()
            _forbid_reuse_in_forward_mode(trace)
    return flag


def _forbid_reuse_in_forward_mode(trace: Trace) -> None:
    """Keep a compiled function inside forward mode from a cache hit, which asks for no tape."""
    inner: list[Trace] = []
    for level in trace.lineage():
        if level.options.is_forward:
            for compiled in inner:
                compiled.findings.is_single_use = True
        elif level.options.is_reused:
            inner.append(level)


@overrides(_Tensor.grad_fn.__get__)
def _grad_fn(trace: Trace, func: Any, x: Tensor) -> Any:
    """Assume a hook if the code that reads `grad_fn` also names a method that registers one.

    `Module.register_backward_hook` does so, and no mode sees a method of an autograd node.
    """
    reader = sys._getframe(2).f_code  # the caller of the mode's handler
    if not {"register_hook", "register_prehook"}.isdisjoint(reader.co_names):
        _note_hook(x)
    return func(x)


def _note_hook(x: Tensor) -> None:
    if isinstance(x, Tracer):
        x.traced_view.storage.trace.findings.has_hooks = True
