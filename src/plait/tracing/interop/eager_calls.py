"""Functions and checkpoints on real tensors, under `functional_call` or the eager fallback.

Their backward pass may call a module again, after `functional_call` has given the module its own
state back. So the replaced state is put in place again while that backward pass runs.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge
from torch.utils.checkpoint import CheckpointFunction

from plait import _torch
from plait.ir.threads import Local

# A dictionary in a module, a key, and the value that it has for the time of a call.
Replacement = tuple[Any, Any, Any]

_ABSENT = object()
# A search that has met this many objects assumes that it would succeed.
_MOST_OBJECTS = 10_000


class _EagerCalls(Local):
    """What this thread is doing around the Functions that it applies to real tensors."""

    is_watched = False  # whether they go to `apply_eagerly`
    replacements: tuple[Replacement, ...] = ()  # of all active calls, outermost first
    edges: list[GradientEdge] | None = None  # see `recorded_functions`


eager_calls = _EagerCalls()


@contextlib.contextmanager
def _with(**settings: Any) -> Iterator[None]:
    previous = dict(vars(eager_calls))
    try:
        vars(eager_calls).update(settings)
        yield
    finally:
        vars(eager_calls).clear()
        vars(eager_calls).update(previous)


@contextlib.contextmanager
def swapped(replacements: Sequence[Replacement]) -> Iterator[None]:
    """Make the replacements for the time of a block."""
    originals = [(table, key, table.get(key, _ABSENT)) for table, key, _ in replacements]
    try:
        for table, key, value in replacements:
            table[key] = value
        yield
    finally:
        for table, key, original in originals:
            table.pop(key, None) if original is _ABSENT else table.__setitem__(key, original)


@contextlib.contextmanager
def swapped_for_backward_too(replacements: Sequence[Replacement]) -> Iterator[None]:
    """Like `swapped`, and again in the backward of each Function or checkpoint in the block."""
    active = (*eager_calls.replacements, *replacements)
    with swapped(replacements), _with(is_watched=True, replacements=active):
        yield


def reaches_replacements(roots: Sequence[Any]) -> bool:
    """Return whether `roots` refer to a module whose state is replaced at this moment.

    The search follows attributes, containers and closures, but not globals.
    """
    tables = {id(table) for table, _, _ in eager_calls.replacements}
    todo, seen = list(roots), set[int]()
    while todo:
        item = todo.pop()
        if id(item) in tables or len(seen) > _MOST_OBJECTS:
            return True
        if id(item) not in seen and not isinstance(item, Tensor | type | ModuleType):
            seen.add(id(item))
            is_function = isinstance(item, FunctionType)
            found = [item.__closure__, item.__defaults__] if is_function else gc.get_referents(item)
            todo += [x for x in found if not isinstance(x, int | float | str)]
    return False


def with_current_state(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, to be run with the replacements that are active at this moment."""
    if not (replacements := eager_calls.replacements):
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        with swapped_for_backward_too(replacements):
            return function(*args, **kwargs)

    return run


@contextlib.contextmanager
def recorded_functions() -> Iterator[list[GradientEdge]]:
    """Collect the inputs of the Functions in a block, which `autograd.grad` will differentiate.

    A reentrant checkpoint does not allow that, so in the block it is a plain call.
    """
    edges: list[GradientEdge] = []
    with _with(is_watched=True, edges=edges):
        yield edges


def apply_eagerly(function: Any, args: Any, kwargs: Any) -> Any:
    """Replace `Function.apply` on real tensors."""
    edges = eager_calls.edges
    if function is CheckpointFunction and edges is not None:
        return args[0](*args[2:])
    with _with(is_watched=False):
        result = _torch.native_apply(function, args, kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    nodes: set[Any] = {y.grad_fn for y in outputs if isinstance(y, Tensor)}
    for node in [x for x in nodes if isinstance(x, BackwardCFunction)]:
        if eager_calls.replacements:
            _torch.wrap_backward(node, with_current_state)
        if edges is not None and function.backward is not Function.backward:
            edges += [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]
    return result
