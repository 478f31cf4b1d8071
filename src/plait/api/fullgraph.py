"""A transform as one call in the graph of `torch.compile(fullgraph=True)`.

Dynamo does not trace the transform. plait traces it as `plait.compile` would, and gives Dynamo
a call that runs the graph, the tensors that the graph reads as that call's inputs, and the
trace's guards. This module is imported only while Dynamo is tracing.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from plait import _torch
from plait._torch.frames import DynamoFrame, Rebuilder, on_call
from plait.jit.entry import CacheEntry
from plait.tracing.capture import Traced, capture
from plait.tracing.core import trees
from plait.tracing.guards.snapshot import CodeWatcher, Snapshot, counting_writes
from plait.tracing.rng.draws import may_reseed
from plait.transforms.inputs_outputs import with_numbers

_CONSTANTS = (bool, int, float, complex, str, type(None))


@_torch.hidden_from_dynamo
def require_one_graph() -> None:
    """Cause a graph break unless `fullgraph=True`, since any function works between graphs."""


@_torch.hidden_from_dynamo
def as_one_call(thunk: Callable[[], Any]) -> Any:
    """Return `thunk()`. While Dynamo traces, `_add_call` handles this call in its place."""
    return thunk()


def _add_call(frame: DynamoFrame, thunk: Any) -> Any:
    """Trace `thunk`, add a call of the trace to Dynamo's graph, and return Dynamo's result."""
    frame.require_one_graph()
    if _torch.is_inside_torch_transform() or _torch.has_dual_level():
        frame.refuse("it is inside one of PyTorch's own transforms.")
    if not frame.is_real_state_current():
        frame.refuse("the compiled function has changed a Python object, or entered a mode.")
    placeholders: dict[int, tuple[Any, Tensor]] = {}
    entry = _traced_entry(frame, lambda: Rebuilder(frame, placeholders)(thunk))
    variables = {id(tensor): variable for variable, tensor in placeholders.values()}
    captured = [x for x in entry.captured if id(x) not in variables]
    for tensor, variable in zip(captured, frame.inputs_for(captured)):
        frame.placeholder(variable)  # this specializes Dynamo's graph on the tensor's sizes
        variables[id(tensor)] = variable
    inputs = [variables[id(x)] for x in entry.captured]
    frame.guard(entry.snapshot.holds)
    entry.captured = []  # Dynamo passes them as arguments

    def plait_transform(*tensors: Tensor) -> tuple[Tensor, ...]:
        if entry.writes_to_an_alias(tensors):
            raise RuntimeError("The transform writes to a tensor that it also reads by an alias.")
        return tuple(entry.run(tensors))

    return frame.build(entry.static.fill(frame.call(plait_transform, inputs)))


def _traced_entry(frame: DynamoFrame, rebuild: Callable[[], Any]) -> CacheEntry:
    """Trace the function that `rebuild` makes, and raise if a graph cannot stand in for it.

    It is traced twice: first to find what it reads, and then to find what it changes.
    """
    first, second = rebuild(), rebuild()
    with CodeWatcher() as watcher:
        trial = _trace(frame, first)
    snapshot = Snapshot([second], counting_writes(watcher.codes), trial.guarded_state)
    traced = _trace(frame, second)
    is_repeated = (trial.graph, repr(trial.floats)) == (traced.graph, repr(traced.floats))
    if trial.escaped or traced.escaped or not is_repeated or not snapshot.holds():
        frame.refuse("the function changes Python state.")
    reads_memory = any(isinstance(x, Tensor | np.ndarray) for x in traced.guarded_state)
    reads_memory |= bool(traced.gradients.slots)
    if traced.has_guards or traced.is_single_use or traced.read_versions or reads_memory:
        frame.refuse("the function reads the values of a tensor, of its .grad or of an array.")
    if traced.draws and may_reseed(watcher.codes):
        frame.refuse("the function seeds a random generator.")
    if not all(isinstance(leaf, _CONSTANTS) for leaf in traced.static.leaves):
        frame.refuse("the function returns an object that is neither a tensor nor a constant.")
    if trees.without_classes(traced.static.structure) != traced.static.structure:
        frame.refuse("the function returns a tensor of a subclass, or one with attributes.")
    # Inline the floats. As inputs, Dynamo's back ends would see real tensors among fake ones.
    graph = with_numbers(traced.graph, dict(enumerate(traced.floats)))
    return CacheEntry(replace(traced, graph=graph, floats=(), backend=None), (), snapshot)


def _trace(frame: DynamoFrame, thunk: Callable[[], Any]) -> Traced:
    try:
        return capture(lambda: trees.take_tensors(thunk()), (), is_reused=True)
    except Exception as error:
        frame.refuse(f"on tensors without values it raises {type(error).__name__}: {error}")


on_call(require_one_graph, DynamoFrame.require_one_graph)
on_call(as_one_call, _add_call)
