"""Tensors in Python state that the caller keeps replacing, as in `self.points = resample()`.

A guard on such a tensor's identity would fail on every call. So once it has been replaced twice,
each call reads it from its place, and passes it to the graph as a hidden argument. A tensor that
the function itself reads and then replaces, such as a recurrent state, is one from the next call.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer
from plait.tracing.guards.conditions import attempt
from plait.tracing.guards.places import StatePlace

_MOST_PLACES = 16
_MOST_RECORDS = 4096


class _Origin(NamedTuple):
    owner: Any
    read: Callable[[Any], Any]
    seen: int  # the `id` of the value in the latest trace


def _parts_of(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def is_data(value: Any, kind: type[Tensor] = Tensor) -> bool:
    """Return whether `value` is a plain tensor that requires no grad, or a tuple of such."""
    parts = _parts_of(value)
    is_plain = all(type(x) is kind and not x.requires_grad and not vars(x) for x in parts)
    return is_plain and 0 < len(parts) <= _MOST_PLACES


def key_of(place: StatePlace) -> Hashable:
    """Return what identifies a place across traces."""
    return id(place.scope.owner), place.key


class OuterTensors:
    """The places in which one compiled function has found such tensors."""

    def __init__(self) -> None:
        self._first: dict[Hashable, int] = {}
        self._replaced: dict[Hashable, _Origin] = {}  # at least once
        self._hidden: set[Hashable] = set()  # at least twice
        self._assigned: set[Hashable] = set()  # by the function itself

    def values(self) -> dict[Hashable, Any]:
        """Return the hidden arguments for a call that starts now."""
        found = {}
        for key, (owner, read, seen) in self._replaced.items():
            if is_data(value := attempt(read, owner)) and (
                id(value) != seen or key in self._hidden
            ):
                self._hidden.add(key)
                found[key] = value
        return found

    def note(self, trace: Trace, read: dict[StatePlace, Any], stored: set[int]) -> None:
        """Record the values that a trace has read. `stored` has the `id`s of repeated stores."""
        replaced = dict(self._replaced)
        if len(self._first) >= _MOST_RECORDS:
            self._first, self._assigned = {}, set()
        for place, value in read.items():
            key, is_used = key_of(place), any(map(trace.captures, _parts_of(value)))
            is_new = self._first.setdefault(key, id(value)) != id(value)
            if stored.issuperset(map(id, _parts_of(new := place.get()))) and is_data(new, Tracer):
                if is_used and len(replaced) < _MOST_RECORDS:
                    replaced[key] = _Origin(place.scope.owner, place.reader(), 0)
            elif new is not value:
                self._assigned.add(key)
                replaced.pop(key, None)
            elif is_used and is_new and key not in self._assigned and len(replaced) < _MOST_PLACES:
                replaced[key] = _Origin(place.scope.owner, place.reader(), id(value))
        self._replaced = replaced  # another thread may be reading the old one
