"""Thread-local state and locks that stay usable after an interrupt, and in a forked child."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

T = TypeVar("T")
_PF_FORKNOEXEC = 0x40


class Local(threading.local):
    """Thread-local state that can be saved and restored, to recover from a `KeyboardInterrupt`.

    Each subclass has one instance, and gives its defaults as class attributes.
    """

    _all: ClassVar[dict[type, "Local"]] = {}

    def __init__(self) -> None:
        self._all[type(self)] = self

    @classmethod
    def states(cls) -> dict[type, dict[str, Any]]:
        """Return a snapshot of this thread's state in every `Local`."""
        return {kind: vars(local).copy() for kind, local in cls._all.items()}

    @classmethod
    def restore(cls, states: dict[type, dict[str, Any]]) -> None:
        """Reset every `Local` of this thread to a snapshot from `states`."""
        for kind, local in cls._all.items():
            vars(local).clear()
            vars(local).update(states.get(kind, {}))


# Not a `WeakSet`: its removal callback is Python code, and a `KeyboardInterrupt` raised inside a
# weak reference's callback is lost.
_locks: set[weakref.ref[Any]] = set()


def new_lock() -> "threading.RLock":
    """Return a reentrant lock that is released in a forked child if another thread held it."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _release_locks_after_fork() -> None:
    for lock in filter(None, [reference() for reference in list(_locks)]):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


def _began_as_fork() -> bool:
    """Return whether Linux says that this process was forked, and has started no new program."""
    try:
        with open("/proc/self/stat", "rb") as status:
            return bool(int(status.read().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)
    except (OSError, IndexError, ValueError):
        return False


# Not empty in a forked child, whether plait was imported before the fork or after it.
forks = [True] if _began_as_fork() else []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_locks_after_fork)
    os.register_at_fork(after_in_child=lambda: forks.append(True))


class cached_property(Generic[T]):
    """Like `functools.cached_property`, but without a lock.

    In Python 3.11 that class has one lock for all instances, which stays locked in a forked child
    if another thread held it.
    """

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
