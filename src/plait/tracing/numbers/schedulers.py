"""Running a learning rate scheduler's `step` for real, after the graph, on every call.

A scheduler may compute in ways that no stand-in can follow, such as a lookup of the epoch in a
dict. That does not matter if it touches no tensor, and if the function does not read afterwards
what it changes. Otherwise the trace serves one call, and the next one records the arithmetic.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from plait.tracing.core.trace import tracing
from plait.tracing.guards.code_watcher import unwatched
from plait.tracing.guards.conditions import MISSING, NUMBERS, Difference, Substitute
from plait.tracing.guards.places import Scope, StatePlace
from plait.tracing.numbers.expressions import Expression
from plait.tracing.numbers.replay import Effect, Template
from plait.tracing.numbers.stand_ins import stand_in
from plait.tracing.numbers.state import State


def is_step(place: StatePlace, value: Any) -> bool:
    """Return whether `place` holds the `step` method of a class of schedulers."""
    kind = place.scope.kind
    is_scheduler = kind is not None and issubclass(kind, LRScheduler)
    # The key comes last, since some keys of other places raise when compared with a string.
    return is_scheduler and type(value) is types.FunctionType and place.key == "step"


class Deferrals:
    """The scheduler steps of one trace."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._stale: list[Expression] = []  # what they may change, as the function finds it later
        self._has_failed = self._is_running = False

    def step(self, method: Callable[..., Any], scheduler: Any, args: Any, kwargs: Any) -> Any:
        """Call `method` on real numbers, and record the call as an effect."""
        state, trace = self.state, tracing.trace
        if trace is not state.recorder.trace or trace is None or self._is_running:
            return method(scheduler, *args, **kwargs)
        if type(scheduler) is ReduceLROnPlateau and args and isinstance(args[0], Tensor):
            args = stand_in(state.recorder.item(args[0], float)), *args[1:]
        if (given := state.template((args, kwargs))) is None:
            return method(scheduler, *args, **kwargs)
        with unwatched():  # what it reads needs no guard
            return self._deferred(functools.partial(_call, method, scheduler), scheduler, given)

    def _deferred(self, call: Callable[[Any], Any], scheduler: Any, given: Template) -> Any:
        state, trace = self.state, self.state.recorder.trace
        substitutes, tables = state.settle(), _tables_of(scheduler)
        state.undo += [functools.partial(_restore, x, x.copy()) for x in tables]
        real, size = state.value_of(given), _size_of(trace)
        try:
            self._is_running = True
            result = call(real)
        finally:
            self._is_running = False
        self._has_failed |= result is not None or _size_of(trace) != size
        state.effects.append(Effect(call, None, given))
        for table in tables:
            scope = state.walk.scopes.get(id(table)) or Scope(table, "", table.copy())
            for key, value in table.items():
                if (stale := self._stand_in_for(value)) is not MISSING:
                    substitutes[StatePlace(scope, key)] = stale
        state.resume(substitutes)
        return result

    def _stand_in_for(self, value: Any) -> Any:
        if type(value) in (tuple, list) and value and NUMBERS.has_all(value):
            return type(value)(map(self._stand_in_for, value))
        if type(value) not in NUMBERS:
            return MISSING
        self._stale.append(stale := Expression(self.state.recorder, type(value), value))
        stale.is_pinned = True
        return stand_in(stale)

    def finish(self) -> None:
        """Keep the trace from being reused, if a step could not wait until the graph has run."""
        if self._has_failed or any(x.is_used for x in self._stale):
            self.state.history.defers_schedulers = False
            self.state.change = Difference("the learning rate", MISSING, MISSING)


class DeferredStep(Substitute):
    """Takes the place of a scheduler's `step` method while a function is traced."""

    def __init__(self, original: Callable[..., Any], deferrals: Deferrals) -> None:
        self.original, self._deferrals = original, deferrals

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        return self._deferrals.step(self.original, scheduler, args, kwargs)


def _call(method: Callable[..., Any], scheduler: Any, given: Any) -> Any:
    return method(scheduler, *given[0], **given[1])


def _size_of(trace: Any) -> tuple[int, int]:
    return len(trace.nodes), len(trace.bindings.operands)


def _tables_of(scheduler: Any) -> list[dict[str, Any]]:
    """Return the dicts that a step may change: the parameter groups, and the attributes."""
    values = vars(scheduler).values()
    inner = [y for x in values for y in (x if type(x) in (list, tuple) else [x])]
    tables = [y for x in inner if isinstance(x, LRScheduler) for y in _tables_of(x)]
    groups = getattr(vars(scheduler).get("optimizer"), "param_groups", ())
    return list({id(x): x for x in [vars(scheduler), *groups, *tables]}.values())


def _restore(table: dict[str, Any], saved: dict[str, Any]) -> None:
    table.clear()
    table.update(saved)
