"""Matching the names that code reads with the objects that have them.

Bytecode names an attribute, but not its object. So a read of `.rate` counts for every object that
has a `rate`, apart from those whose every use is known.
"""

import functools
import os
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait import _torch
from plait._torch import python_state
from plait.tracing.guards.authors import author_of_function
from plait.tracing.guards.bytecode import (
    ALL_ATTRIBUTES,
    Access,
    Member,
    Subscript,
    Use,
    last_use,
    receiver_uses,
)
from plait.tracing.guards.conditions import (
    ATOMS,
    MISSING,
    Condition,
    SameEntries,
    TypeSet,
    attempt,
    class_attribute,
)
from plait.tracing.guards.hidden_state import is_opaque_iterator
from plait.tracing.guards.places import Scope

_MOST_INDEXED_NAMES = 500
DICTS = TypeSet({dict, OrderedDict, defaultdict, Counter})
# The types whose methods are known. A subclass may override them.
BUILT_IN_CONTAINERS = TypeSet({*DICTS, list, tuple, deque, set})
# These are caches, or lead to the whole interpreter. They count only if the user's code names them.
_MACHINERY = frozenset({
    "__builtins__", "__closure__", "__globals__", "__loader__", "__spec__", "__warningregistry__",
    *python_state.OPERATOR_CACHES,
})  # fmt: skip
# The descriptors that hand their instance to no other code.
_HARMLESS_DESCRIPTORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    staticmethod,
    classmethod,
)


class Route(NamedTuple):
    """How an object was reached."""

    name: str  # of the last variable or attribute on the way
    data: str | None = None  # the name of a long container on the way


@dataclass(slots=True)
class Visibility:
    """Which reads count for the names of one object."""

    is_library: bool = False  # whether it is a module or class of Python's or PyTorch's
    is_class: bool = False
    # The only names that code can read, if it uses the object only as in `x.name`.
    names: set[str] | None = None

    def counts(self, name: Any, value: Any, use: Use, is_users: bool) -> bool:
        """Return whether this use of a name makes the code depend on `value`."""
        if self.names is not None and name not in self.names:
            return False
        if use is Access.RELOAD:
            return self.is_class  # it may be a property
        if not is_users and (
            name in _MACHINERY or (self.is_library and not _is_setting(name, value))
        ):
            return False
        return not is_only_written(value, use)


@dataclass(slots=True, eq=False)
class Holder:
    """Values under names, such as an object's attributes, as they were when first reached."""

    before: dict[Any, Any]
    route: Route
    # What has them now: a dict, or else an object, with a function that reads each name from it.
    owner: Any
    readers: dict[str, Callable[[Any], Any]] | None = None
    visibility: Visibility = field(default_factory=Visibility)
    is_installed: bool = False  # whether its state is an installed package's own
    read: dict[Any, Any] = field(default_factory=dict)  # the part of `before` that code reads
    scope: Scope | None = None  # if its names can be assigned


# A value under a name, and a use of that name that may be of this value.
Match = tuple[Holder, Any, Use, bool]


class Namespace:
    """The uses of one kind of name, such as attributes, and the holders that have such names."""

    def __init__(self) -> None:
        self.uses: dict[Any, set[tuple[Use, bool]]] = {}  # with whether the user's code made them
        self.holders: list[Holder] = []
        self._by_name: dict[Any, list[Holder]] = {}
        self._large: list[Holder] = []  # these take too long to index

    def add_use(self, name: Any, use: Use, is_users: bool) -> list[Match]:
        """Add a use of a name, and return the new matches."""
        if (use, is_users) in (uses := self.uses.setdefault(name, set())):
            return []
        uses.add((use, is_users))
        holders = [*self._by_name.get(name, ()), *(x for x in self._large if name in x.before)]
        return [(holder, name, use, is_users) for holder in holders]

    def add_holder(self, holder: Holder) -> list[Match]:
        """Add a holder, and return its matches."""
        self.holders.append(holder)
        if len(holder.before) > _MOST_INDEXED_NAMES:
            self._large.append(holder)
        else:
            for name in holder.before:
                self._by_name.setdefault(name, []).append(holder)
        return self.matches(holder)

    def matches(self, holder: Holder) -> list[Match]:
        """Return the matches of a holder with the uses so far."""
        names = holder.before.keys() & self.uses.keys()
        return [(holder, name, *use) for name in sorted(names, key=str) for use in self.uses[name]]

    def conditions(self) -> Iterator[Condition]:
        """Yield a condition for each dict, once all the uses are known."""
        names = self.uses.keys()
        for holder in self.holders:
            if holder.readers is None:
                matters = functools.partial(_is_read, self.uses, holder.visibility)
                known = holder.before.keys() & names
                yield SameEntries(
                    holder.route.name, holder.owner, holder.read, names, known, matters
                )


def _is_read(uses: dict[Any, Any], visibility: Visibility, name: Any, value: Any) -> bool:
    return any(visibility.counts(name, value, *use) for use in uses[name])


def _is_setting(name: Any, value: Any) -> bool:
    """Return whether a library's own variable is one that users change, and not bookkeeping."""
    is_code = callable(value) or issubclass(type(value), types.ModuleType | property | classmethod)
    return (
        is_code
        or type(value) is bool
        or value is os.environ
        or _torch.is_global_hook_table(str(name))
    )


def is_only_written(value: Any, use: Use) -> bool:
    """Return whether code that uses `value` in this way learns nothing about it.

    That is never so of an array, since a tensor may share its memory.
    """
    kind, last = type(value), last_use(use)
    if last is not Access.WRITE or value is MISSING:
        return last is Access.WRITE
    if not isinstance(use, Subscript):
        return kind in ATOMS or kind in BUILT_IN_CONTAINERS or is_opaque_iterator(value)
    if kind in DICTS:
        items = dict.values(value) if use.key is ... else [dict.get(value, use.key, MISSING)]
    elif (kind is list or kind is tuple) and type(use.key) is not str:
        items = value if use.key is ... else [attempt(value.__getitem__, use.key)]
    else:
        return False
    return all(is_only_written(item, use.use) for item in items)


def members_read(kind: type, uses: Iterable[Use]) -> set[str] | None:
    """Return the attributes that code can read if it uses an instance of `kind` in these ways.

    This includes what the methods read that it calls. Returns None if they can pass the object on.
    """
    names: set[str] = set()
    hooks = ("__getattr__", "__getattribute__", "__setattr__")
    todo = [*uses, *(Member(x) for x in hooks if author_of_function(class_attribute(kind, x)))]
    while todo:
        use = todo.pop()
        if not isinstance(use, Member) or use.name in ALL_ATTRIBUTES:
            return None
        if use.name not in names:
            names.add(use.name)
            found = class_attribute(kind, use.name)
            methods: Any = (found.fget, found.fset) if type(found) is property else [found]
            for method in methods:
                if author_of_function(method) is not None:
                    todo += receiver_uses(method.__code__)
                elif type(method) not in _HARMLESS_DESCRIPTORS and _is_descriptor(method):
                    return None
    return names


def _is_descriptor(value: Any) -> bool:
    return class_attribute(type(value), "__get__") is not MISSING
