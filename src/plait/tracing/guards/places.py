"""The variables, attributes and items that a walk has reached, with ways to read and write them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple, Protocol

from plait.tracing.guards.conditions import MISSING, attempt, contents


@dataclass(slots=True, eq=False)
class Scope:
    """A dict, a list, a cell, or an object with slots. `before` is what it held when reached."""

    owner: Any
    name: str
    before: Any
    # For a cell or slots, the bound `__get__` of each name's descriptor.
    readers: dict[str, Any] | None = None
    kind: type | None = None  # the class whose dict `owner` is
    is_foreign: bool = False  # whether it is a library's own state
    is_read: bool = False  # whether a condition guards this very object
    is_updated: bool = False  # whether code does `owner[key] += ...` with a computed key
    has_attributes: bool = False  # whether it holds an object's attributes, and not items
    # Where code finds it, only to write to it.
    parents: list["StatePlace"] = field(default_factory=list)

    def contents(self) -> Any:
        """Return what it holds now, in the form of `before`."""
        if self.readers is None:
            return contents(self.owner)
        return {name: attempt(read, self.owner) for name, read in self.readers.items()}

    def additions(self) -> list[Any]:
        """Return the objects that it holds now, and did not hold when it was reached."""
        old, new = (
            [*x, *x.values()] if type(x) is dict else x for x in (self.before, self.contents())
        )
        known = set(map(id, old))
        return [x for x in new if id(x) not in known]


class StatePlace(NamedTuple):
    """One variable, attribute or item."""

    scope: Scope
    key: Any

    @property
    def name(self) -> str:
        return self.key if type(self.key) is str else self.scope.name

    def bare(self) -> "StatePlace":
        """Return a place with the same name, that keeps no object alive."""
        return StatePlace(Scope(None, self.scope.name, {}), self.key)

    def reader(self) -> Callable[[Any], Any]:
        """Return a function that reads this key from an owner like the scope's."""
        if self.scope.readers is not None:
            return self.scope.readers[self.key]
        if type(self.scope.before) is dict:
            return operator.methodcaller("get", self.key, MISSING)
        return operator.itemgetter(self.key)

    def writer(self) -> Callable[[Any, Any], None]:
        """Return a function that assigns to this key of an owner like the scope's."""
        key, kind = self.key, self.scope.kind
        if self.scope.readers is not None:
            return self.scope.readers[key].__self__.__set__
        if kind is not None:  # Python caches a class's attributes, so its dict must not be written
            return lambda owner, value: type.__setattr__(kind, key, value)
        return lambda owner, value: operator.setitem(owner, key, value)

    def get(self) -> Any:
        """Return the present value, or `MISSING`."""
        return attempt(self.reader(), self.scope.owner)

    def put(self, value: Any) -> None:
        """Assign `value`."""
        self.writer()(self.scope.owner, value)


class Listener(Protocol):
    """What a walk tells of the places that it finds, before the code can use them."""

    def reach(self, scope: Scope) -> None:
        """The code may assign to this scope."""

    def touch(self, place: StatePlace, value: Any, contact: "Contact") -> None:
        """The code may use this place, which held `value` when it was reached."""

    def run(self, code: CodeType, scope: Scope) -> None:
        """This code, which may compute with numbers, starts, with these globals."""


class Contact(Enum):
    """How a line that is about to run may use a place."""

    READ = auto()
    UPDATE = auto()  # as in `x.count += 1`, which tells the code nothing about the old value
