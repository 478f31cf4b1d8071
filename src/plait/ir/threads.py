"""State and locks that stay usable after an interrupt, and in the child of a `fork`."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

T = TypeVar("T")


class Local(threading.local):
    """What a thread is in the middle of. Subclasses give the defaults, and have one instance."""

    _all: ClassVar[dict[type, "Local"]] = {}

    def __init__(self) -> None:
        self._all[type(self)] = self

    @classmethod
    def states(cls) -> dict[type, dict[str, Any]]:
        return {kind: vars(local).copy() for kind, local in cls._all.items()}

    @classmethod
    def restore(cls, states: dict[type, dict[str, Any]]) -> None:
        for kind, local in cls._all.items():
            vars(local).clear()
            vars(local).update(states.get(kind, {}))


# A WeakSet removes its items in Python, where an interrupt would be swallowed.
_locks: set[weakref.ref[Any]] = set()


def new_lock() -> "threading.RLock":
    """A lock that a forked child finds open, though another thread of its parent held it."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _open_locks() -> None:
    for lock in filter(None, [reference() for reference in list(_locks)]):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_locks)


class cached_property(Generic[T]):
    """Python 3.11's own has one lock for all instances, which a `fork` can leave shut for ever."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.compute.__name__, self.compute(instance))
