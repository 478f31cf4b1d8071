"""Deciding which of a compiled function's numbers get stand-ins, from the values that they had."""

import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from plait.ir.sizes import SMALLEST
from plait.tracing.guards.conditions import INTEGERS, is_same
from plait.tracing.guards.places import StatePlace
from plait.tracing.guards.snapshot import Snapshot
from plait.tracing.numbers.outer_tensors import OuterTensors, key_of

LARGEST_SIZE = 2**31
_MOST_FORMS = 64
_MOST_CALLS = 64
_MOST_PLACES = 20_000


class NumberRole(Enum):
    """How a call treats one of the numbers among its arguments."""

    CONSTANT = auto()  # its value is in the cache key
    SIZE = auto()  # the function gets a symbolic size, which is an axis of a hidden argument
    STAND_IN = auto()
    # Both in the key and a stand-in. If each trace guards the value, as one does that passes it to
    # `range`, a key finds the right one faster than their guards do.
    ON_TRIAL = auto()


@dataclass
class _Form:
    """What is known of the numbers in calls whose arguments have one structure, by position."""

    first: Sequence[Any]
    changing: set[int] = field(default_factory=set)
    # For each role that has been tried, whether some trace had no guard on the number's value.
    is_free: dict[tuple[int, NumberRole], bool] = field(default_factory=dict)
    # The roles in the calls that were traced, by the `repr` of their numbers.
    roles: dict[str, tuple[NumberRole, ...]] = field(default_factory=dict)

    def role(self, i: int, number: Any, may_stand_in: bool) -> NumberRole:
        if i not in self.changing:
            return NumberRole.CONSTANT
        is_size = type(number) is int and SMALLEST <= number < LARGEST_SIZE
        roles = [NumberRole.SIZE] * is_size + [NumberRole.STAND_IN] * may_stand_in
        proven = [role for role in roles if self.is_free.get((i, role))]
        untried = [role for role in roles if (i, role) not in self.is_free]
        return [*proven, *untried, NumberRole.ON_TRIAL if may_stand_in else NumberRole.CONSTANT][0]


class NumberHistory:
    """What the traces of one compiled function have shown of its numbers."""

    def __init__(self, dynamic: bool | None, is_checked: bool = False) -> None:
        self.dynamic, self.is_checked = dynamic, is_checked
        self._choices: tuple[Any, ...] = ()
        self.call = threading.local()  # its `arguments` are the numbers among those of the call
        self.is_enabled = True  # until some code refuses a stand-in
        self.follows_ints = dynamic is not False  # the same, for an int that is only read
        self.follows_items = True  # until one is left where no replay can put it
        self.defers_schedulers = dynamic is not False  # until the function reads what one changes
        self.stores_tensors = True  # until replacing one would make the guards start afresh
        self.has_traces = False
        # The guards of each trace, and the keys of the places that held its inputs.
        self._snapshots: weakref.WeakKeyDictionary[Snapshot, set[Hashable]]
        self._snapshots = weakref.WeakKeyDictionary()
        self.stored: dict[int, set[Any]] = {}  # the keys that traces assigned, by the owner's `id`
        self.changing: set[str] = set()  # the names of places
        self.outer_tensors = OuterTensors()
        self._forms: dict[Hashable, _Form] = {}
        self._values: dict[Hashable, Any] = {}

    def roles(self, form: Hashable, numbers: Sequence[Any]) -> tuple[NumberRole, ...]:
        """Record the numbers among a call's arguments, and return their roles."""
        if self.dynamic is False or not self.is_enabled:
            return (NumberRole.CONSTANT,) * len(numbers)
        if (known := self._forms.get(form)) is None:
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            known = self._forms[form] = _Form(numbers)
        if (roles := known.roles.get(repr(numbers))) is not None:
            return roles
        for i, (old, new) in enumerate(zip(known.first, numbers)):
            if not is_same(old, new) or (self.dynamic and type(new) not in INTEGERS):
                known.changing.add(i)
        return tuple([known.role(i, x, self.follows(x)) for i, x in enumerate(numbers)])

    def follows(self, number: Any) -> bool:
        """Return whether a number of this type may get a stand-in."""
        return self.follows_ints if type(number) in INTEGERS else self.dynamic is not False

    def refuse(self, kind: type | None) -> None:
        """Give no more stand-ins to ints, or with no `kind` to any numbers."""
        self.follows_ints = False
        for form in list(self._forms.values()):
            form.roles.clear()
        self.is_enabled &= kind is int

    def note_trace(
        self,
        form: Hashable,
        numbers: Sequence[Any],
        roles: Sequence[NumberRole],
        pinned: dict[int, bool],
    ) -> None:
        """Record a trace, and for each symbolic argument whether the trace guards its value."""
        if (known := self._forms.get(form)) is not None:
            if len(known.roles) >= _MOST_CALLS:
                known.roles.clear()
            known.roles[repr(numbers)] = tuple(roles)
            for i, is_pinned in pinned.items():
                key = i, NumberRole.STAND_IN if roles[i] is NumberRole.ON_TRIAL else roles[i]
                known.is_free[key] = known.is_free.get(key, False) or not is_pinned

    def is_changing(self, place: StatePlace, value: Any) -> bool:
        """Record a number that a trace reads from Python state. Return whether it needs a stand-in.

        That goes by its name, so that it stays so when a checkpoint replaces the object around it.
        """
        if self.dynamic and type(value) not in INTEGERS:
            return True
        if len(self._values) >= _MOST_PLACES:
            self._values.clear()
        if not is_same(self._values.setdefault((id(place.scope.owner), place.key), value), value):
            self.changing.add(place.name)
        return self.follows(value) and place.name in self.changing

    def add(self, snapshot: Snapshot, inputs: Iterable[StatePlace]) -> None:
        """Record the guards of a new trace, and the places from which it reads inputs."""
        choices = len(self.changing), self.follows_items, self.defers_schedulers, self.follows_ints
        # `check=True` compares each call's trace with an earlier one, so both need the same inputs.
        for earlier in (
            list(self._snapshots) if self.is_checked and choices != self._choices else ()
        ):
            earlier.expire("which numbers are inputs")
        self._choices, self.has_traces = choices, True
        self._snapshots[snapshot] = set(map(key_of, inputs))

    def note_store(self, place: StatePlace) -> None:
        """Record that a trace has assigned another value to `place`.

        Earlier traces may have assigned the value that it had, which leaves no mark. So they end,
        unless they had a stand-in there.
        """
        if len(self.stored) >= _MOST_PLACES:
            self.stored.clear()
        if place.key not in (keys := self.stored.setdefault(id(place.scope.owner), set())):
            keys.add(place.key)
            for snapshot, inputs in list(self._snapshots.items()):
                if key_of(place) not in inputs:
                    snapshot.expire(place.name)
