"""Guards on Python state: detecting that something which a traced function read has changed.

A `CodeWatcher` reports what each line reads (`bytecode.py`). A `StateWalk` follows those names from
the function, and makes a condition on each place that it reaches (`conditions.py`). A `Snapshot`
checks these on each later call.
"""

import gc
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter, is_
from typing import Any, Self

import numpy as np
from torch import Tensor

from plait import _torch
from plait._torch.python_state import has_dict_version
from plait.ir.threads import Local
from plait.tracing.core.modes import apply_patches
from plait.tracing.guards.bytecode import Access
from plait.tracing.guards.code_watcher import CodeWatcher, Reads
from plait.tracing.guards.conditions import (
    ATOMS,
    MISSING,
    Condition,
    Difference,
    SameEntries,
    SameInstance,
    SameItems,
    SameMemory,
    SameObject,
    SameValue,
    attempt,
    class_attribute,
    memory_of,
    tensors_near,
)
from plait.tracing.guards.readers import definition_of, layout_of, read_cell
from plait.tracing.guards.renewal import Renewal
from plait.tracing.guards.state_walk import StateWalk, walk_of

__all__ = ["CodeWatcher", "Snapshot", "WatchedCall", "counting_writes"]

# A condition whose quick test has raised this many false alarms is checked in full from then on.
_MOST_FALSE_ALARMS = 3
_SEPARATOR = (MISSING,)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)


class Snapshot:
    """The state that `codes` read, starting from `roots` and their globals, as it is now.

    `watched` adds arrays, tensors of which `.grad` is guarded, and objects with a `holds` method.
    """

    numbers: Any = None  # the guards on the numbers that are inputs. See `numbers.replay`.

    def __init__(self, roots: Sequence[Any], codes: Reads, watched: Sequence[Any] = ()) -> None:
        walk = walk_of(roots, codes)
        walk.finish()
        self._renewal: Renewal | None = None
        self._adopt(roots, walk, watched, ())

    @classmethod
    def of_walk(
        cls,
        roots: Sequence[Any],
        walk: StateWalk,
        watched: Sequence[Any],
        known: Collection[int],
        renewal: Renewal | None,
    ) -> Self:
        """Return the snapshot of a finished walk, without the tensors whose `id` is `known`."""
        snapshot = cls.__new__(cls)
        snapshot._renewal = renewal
        snapshot._adopt(roots, walk, watched, known)
        return snapshot

    def _adopt(
        self, roots: Sequence[Any], walk: StateWalk, watched: Sequence[Any], known: Collection[int]
    ) -> None:
        self._roots = roots  # a cache key may have their ids
        self._watched, self._known = watched, known
        conditions = [*walk.conditions, *map(_watch, {id(x): x for x in watched}.values())]
        for name, tensor in (pair for key, pair in walk.tensors.items() if key not in known):
            conditions.append(SameValue(name, tensor, attempt(layout_of, tensor), layout_of))
        self._conditions = conditions
        self._false_alarms: Counter[Condition] = Counter()
        self._quick: _QuickTest | None = None
        self._failed: Condition | None = None

    def holds(self) -> bool:
        """Return whether every place still has its expected contents."""
        if self.numbers is not None and not self.numbers.holds():
            return False
        if (failed := self._failed) is not None and not failed.holds():
            return False
        if (quick := self._quick) is not None and quick.passes():
            return True
        suspects = self._conditions if quick is None else quick.alarms()
        if quick is None or suspects:
            self._false_alarms.update(suspects if quick else ())
            noisy = {x for x, n in self._false_alarms.items() if n >= _MOST_FALSE_ALARMS}
            renewed = _QuickTest(self._conditions, noisy)
            # Look again, so that a change that another thread made meanwhile is not missed.
            suspects = suspects if quick is None else quick.alarms()
        else:
            renewed = quick
        suspects = [*suspects, *renewed.others]
        self._failed = failed = next((x for x in suspects if not x.holds()), None)
        if failed is None:
            self._quick = renewed
        return failed is None or (self._renewal is not None and self._renew(self._renewal))

    def _renew(self, renewal: Renewal) -> bool:
        """Take the snapshot again, if another run has only replaced what each call replaces."""
        lasting, walk = renewal.follow(self._conditions)
        self._failed = None if lasting is None else lasting[0]
        if walk is not None:
            self._adopt(self._roots, walk, self._watched, self._known)
        return lasting is None

    @property
    def is_outdated(self) -> bool:
        """Whether the state had changed at the last check, apart from numbers that are inputs."""
        return self._failed is not None

    def expire(self, name: str) -> None:
        """Make the snapshot fail from now on, and blame `name`."""
        self._failed, self._renewal = SameValue(name, None, MISSING, bool), None
        self._conditions = [self._failed]

    def change(self) -> str:
        """Return, for `explain`, why the snapshot does not hold."""
        difference = next(_differences(self._conditions), None)
        if difference is None and self.numbers and (number := self.numbers.difference()):
            text = _describe(number) if number.name else _describe(number._replace(name="_"))
            text = text if number.name else text.replace("'_'", "a number in the arguments", 1)
            return f"{text}, and Python depends on its value"
        return "Python state changed" if difference is None else _describe(difference)


def _describe(difference: Difference) -> str:
    """Return a clause that says what has changed."""
    name, old, new = difference
    if type(old) in ATOMS and type(new) in ATOMS and len(text := f"{old!r} to {new!r}") < 80:
        return f"{name!r} went from {text}"
    return f"{name!r} " + ("changed" if old is MISSING or type(old) is tuple else "was replaced")


def counting_writes(codes: Reads) -> Reads:
    """Return `codes`, as if they read in full everything that they only write to."""
    return {code: [x._replace(use=Access.ANY) for x in reads] for code, reads in codes.items()}


def _differences(conditions: Sequence[Condition]) -> Iterator[Difference]:
    return (x for condition in conditions for x in condition.differences())


def _watch(item: Any) -> Condition:
    if isinstance(item, Tensor):
        return SameObject("grad", item, item.grad, attrgetter("grad"))
    if isinstance(item, np.ndarray):
        return SameMemory("an array", item, memory_of(item), memory_of)
    return SameValue("what a Function's rule reads", item, True, type(item).holds)


class _QuickTest:
    """A test of many conditions at once. If it passes, they hold if they held when it was made.

    It compares identities, and the versions of dicts, which costs the same for a dict of any size.
    So it can fail although they hold, as when an attribute that no code reads is assigned. The
    `noisy` conditions, and those that have no such test, are checked in full.
    """

    def __init__(self, conditions: Sequence[Condition], noisy: Collection[Condition]) -> None:
        self.parts: dict[str, list[Condition]] = {}
        for x in conditions:
            for part in ["other"] if x in noisy else _parts_for(x):
                self.parts.setdefault(part, []).append(x)
        self.versions = {x: _torch.dict_version(x.owner) for x in self.parts.get("dict", ())}
        tables = {id(x.owner): (x.owner, version) for x, version in self.versions.items()}
        self.tables = [table for table, _ in tables.values()]
        self.total = sum(version for _, version in tables.values())  # they can only grow
        self.empty = self._owners("empty")
        self.instances = [(x.owner, *x.expected) for x in self.parts.get("instance", ())]
        self.functions = [(x.owner, *x.expected) for x in self.parts.get("function", ())]
        self.cells = [(x.owner, x.expected) for x in self.parts.get("cell", ())]
        self.places = [(x.read, x.owner, x.expected) for x in self.parts.get("place", ())]  # type: ignore[attr-defined]
        self.containers = [y for x in self._owners("container") for y in (x, _SEPARATOR)]
        self.items = gc.get_referents(*self.containers)
        self.tensors = self._owners("tensor")
        self.are_alike = _torch.likeness_test(self.tensors) if self.tensors else None
        self.others = self.parts.get("other", [])
        if self.are_alike is None:
            self.others = self.others + self.parts.pop("tensor", [])

    def _owners(self, part: str) -> list[Any]:
        return [x.owner for x in self.parts.get(part, ())]

    def passes(self) -> bool:
        if sum(map(_torch.dict_version, self.tables)) != self.total or any(self.empty):
            return False
        try:
            for item, kind, table in self.instances:
                if type(item) is not kind or item.__dict__ is not table:
                    return False
            for f, code, defaults, named in self.functions:
                if f.__code__ is not code or f.__defaults__ is not defaults:
                    return False
                if f.__kwdefaults__ is not named:
                    return False
            for cell, value in self.cells:
                if cell.cell_contents is not value:
                    return False
            for read, owner, value in self.places:
                if read(owner) is not value:
                    return False
        except (AttributeError, LookupError, ValueError):
            return False
        if self.containers and not self._has_same_items():
            return False
        for condition in self.others:
            if not condition.holds():
                return False
        return self.are_alike is None or self.are_alike(*self.tensors)

    def _has_same_items(self) -> bool:
        items = gc.get_referents(*self.containers)
        return len(items) == len(self.items) and all(map(is_, items, self.items))

    def alarms(self) -> list[Condition]:
        """Return the conditions whose quick test fails."""
        found = [
            x for x, version in self.versions.items() if _torch.dict_version(x.owner) != version
        ]
        found += [x for x in self.parts.get("empty", ()) if x.owner]
        found += [x for x in self.parts.get("instance", ()) if not x.holds()]
        for part in "function", "cell", "place":
            found += [x for x in self.parts.get(part, ()) if not _is_identical(x)]
        if not self._has_same_items():
            found += self.parts["container"]
        if self.are_alike is not None and not self.are_alike(*self.tensors):
            found += self.parts["tensor"]
        return found


def _is_identical(condition: Any) -> bool:
    """Return whether a condition holds without an equal value standing in for the expected one."""
    now = attempt(condition.read, condition.owner)
    if condition.read is definition_of:
        return all(map(is_, now, condition.expected))
    return now is condition.expected


def _parts_for(condition: Condition) -> list[str]:
    """Return the parts of the quick test that cover `condition`."""
    owner, kind = condition.owner, type(condition.owner)
    if isinstance(condition, SameItems) and condition.free:
        return ["other"]
    if isinstance(condition, SameEntries | SameItems):
        if kind in (dict, OrderedDict, list, deque, set) and not owner:
            return ["empty"]  # most are a module's tables of hooks
        if issubclass(kind, dict) and not has_dict_version(owner):
            return ["other"]
        if isinstance(condition, SameEntries):
            return ["dict"]
        if issubclass(kind, dict):  # `move_to_end` leaves the version as it is
            return ["dict", "container"] if issubclass(kind, OrderedDict) else ["dict"]
        return ["container"]
    if isinstance(condition, SameInstance):
        has_plain_dict = type(class_attribute(kind, "__dict__")) in _DESCRIPTORS
        is_plain = type(class_attribute(kind, "__getattribute__")) is types.WrapperDescriptorType
        return ["instance"] if has_plain_dict and is_plain else ["other"]
    assert isinstance(condition, SameValue)
    if isinstance(condition, SameObject) and condition.expected is not MISSING:
        return ["cell"] if condition.read is read_cell else ["place"]
    if condition.read is definition_of:
        return ["function"]
    return ["tensor"] if condition.read is layout_of else ["other"]


class _Watching(Local):
    call: "WatchedCall | None" = None  # the innermost one


watching = _Watching()


class WatchedCall:
    """A context that finds which state a call reads, and whether the call changes that state.

    The `expected` reads, such as those of an earlier call, are followed before the call starts.
    """

    def __init__(self, roots: Sequence[Any], expected: Reads) -> None:
        apply_patches()  # they change PyTorch's classes, which must not count as the call's doing
        self.roots, self.walk = roots, walk_of(roots, expected)
        self._watcher = CodeWatcher(self.walk.add, self.walk.has_reached)
        self.codes, self.reports = self._watcher.codes, self._watcher.reports
        self.inspected = self._watcher.inspected
        self.repeated: set[int] = set()  # the `id`s of the tracers that later calls store too
        self.numbers: Any = None  # what has given the call stand-ins. See `numbers.calls`.

    def __enter__(self) -> Self:
        self._outer, watching.call = watching.call, self
        self._watcher.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._watcher.__exit__()
        watching.call = self._outer

    def finish(self, used: Sequence[Tensor], watched: Sequence[Any]) -> "CallFindings":
        """Return the findings, given the tensors whose values the call has `used`."""
        walk, ids = self.walk, set(map(id, used))
        walk.finish()
        renewal = Renewal(self.roots, self.codes, [*used, *watched], self.inspected, walk)
        lasting, after = renewal.follow(walk.during_call + walk.conditions)
        walk, change = after or walk, None if lasting is None else lasting[1]
        snapshot = Snapshot.of_walk(self.roots, walk, watched, ids, renewal if after else None)
        if (numbers := self.numbers) is not None:
            renewed = renewal.names if after else set()
            self.numbers, unrepeatable = None, numbers.conclude(snapshot, renewed, ids)
            change = change or unrepeatable
        return CallFindings(snapshot, change, self._watcher.is_complete, walk, self.repeated)


class CallFindings:
    """What a `WatchedCall` has found."""

    def __init__(
        self,
        snapshot: Snapshot,
        change: Difference | None,
        is_complete: bool,
        walk: StateWalk,
        repeated: set[int],
    ) -> None:
        self.snapshot = snapshot
        self.change = change  # one that the call made to the state that it read
        # Whether a call that finds the snapshot intact would do what this one did.
        self.is_repeatable = is_complete and change is None
        self.unguarded, self.slow = list(walk.unguarded), list(walk.slow)
        self._walk, self._repeated = walk, repeated

    def unrepeated(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return those `tensors` that later calls will not store where this one did."""
        return [x for x in tensors if id(x) not in self._repeated]

    def stored(self, tensors: Sequence[Tensor]) -> list[int]:
        """Return the positions of those `tensors` that the state holds, also in new objects."""
        if not tensors:
            return []
        new = [
            x
            for scope in self._walk.scopes.values()
            if not scope.is_foreign
            for x in scope.additions()
        ]
        held = {*map(id, gc.get_referents(*self._walk.holders())), *tensors_near(new)}
        return [i for i, x in enumerate(tensors) if id(x) in held]
