"""The conditions on Python objects of which a snapshot consists.

Each knows what it expects, and lists what differs. None calls a method that the user has defined,
apart from the `__hash__` of a dict's key.
"""

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from operator import is_
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

MISSING: Any = object()  # stands for a name, a key or an item that does not exist
_DEEPEST, _WIDEST = 5, 5000  # the limits of a search through references


class TypeSet:
    """A set of classes, by identity. A metaclass may define `__eq__`, and have no `__hash__`."""

    def __init__(self, kinds: Iterable[type]) -> None:
        self._kinds = {id(kind): kind for kind in kinds}

    def __contains__(self, kind: type) -> bool:
        return id(kind) in self._kinds

    def __iter__(self) -> Iterator[type]:
        return iter(self._kinds.values())

    def has_all(self, items: Iterable[Any]) -> bool:
        """Return whether the class of each item is in the set."""
        return self._kinds.keys() >= set(map(id, map(type, items)))


_PLAIN = {bool, int, str, bytes, range, type(None), torch.dtype, torch.device, torch.layout}
# Immutable values, which have nothing inside them to guard.
ATOMS = TypeSet({*_PLAIN, float, complex, *np.sctypeDict.values()} - {np.void})
INTEGERS = TypeSet({int, *(x for x in ATOMS if issubclass(x, np.integer))} - {np.timedelta64})
NUMBERS = TypeSet({*INTEGERS, float, np.float16, np.float32, np.float64})


class Substitute:
    """An object that takes the place of `original` in Python state, while a function is traced."""

    __slots__ = ()
    original: Any


def without_substitutes(value: Any) -> Any:
    """Return a substitute, or a tuple of them, as it is outside the trace."""
    if type(value) is tuple and value and issubclass(type(value[0]), Substitute):
        return tuple(map(without_substitutes, value))
    return value.original if issubclass(type(value), Substitute) else value


def tensors_near(items: list[Any]) -> dict[int, torch.Tensor]:
    """Return the tensors among `items`, or in data a few references away, by their `id`s."""
    found: dict[int, torch.Tensor] = {}
    code = type | FunctionType | ModuleType
    for _ in range(_DEEPEST):
        found |= {id(x): x for x in items if issubclass(type(x), torch.Tensor)}
        items = [x for x in items if not issubclass(type(x), code | torch.Tensor | Substitute)]
        items = gc.get_referents(*items[:_WIDEST])
    return found


mro_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
class_dict: Callable[[type], Any] = vars(type)["__dict__"].__get__


def class_attribute(kind: type, name: str) -> Any:
    """Return what `kind` or a base defines under `name`, or `MISSING`."""
    for base in mro_of(kind):
        if name in (table := class_dict(base)):
            return table[name]
    return MISSING


def dict_getter(kind: type) -> Callable[[Any], dict[str, Any]] | None:
    """Return the function that gives the `__dict__` of an instance of `kind`, if it has one."""
    for base in mro_of(kind):
        found = class_dict(base).get("__dict__")
        if type(found) is GetSetDescriptorType or type(found) is MemberDescriptorType:
            return found.__get__
    return None


def instance_dict(item: Any) -> dict[str, Any] | None:
    """Return the dict that holds the attributes of `item`, which is not a class."""
    getter = dict_getter(type(item))
    return None if getter is None else getter(item)


def is_same(a: Any, b: Any) -> bool:
    """Return whether `a` and `b` are one object, or equal atoms, or tuples of such."""
    if a is b:
        return True
    if (kind := type(a)) is float and type(b) is float and a and b:
        return a == b or (a != a and b != b)
    if kind is not type(b):
        is_substituted = issubclass(kind, Substitute) or issubclass(type(b), Substitute)
        return is_substituted and is_same(without_substitutes(a), without_substitutes(b))
    if kind is int or kind is str:
        return a == b
    if kind is tuple or kind is torch.Size:
        return len(a) == len(b) and all(map(is_same, a, b))
    return kind in ATOMS and (a == b if kind in _PLAIN else repr(a) == repr(b))


def contents(item: Any) -> Any:
    """Return a shallow copy of a dict, or a list of the objects that anything else refers to."""
    kind = type(item)
    if kind is dict:
        return item.copy()
    if issubclass(kind, dict):
        return dict(dict.items(item))
    for base in list, tuple, deque, set, frozenset:
        if issubclass(kind, base):
            return list(base.__iter__(item))
    own = instance_dict(item)
    return [x for x in gc.get_referents(item) if x is not kind and x is not own]


def items_in_order(item: Any) -> list[Any]:
    """Return the `contents` of `item` as a list. A dict gives its keys and then its values."""
    if not issubclass(type(item), dict):
        return contents(item)
    keys = OrderedDict.__iter__(item) if issubclass(type(item), OrderedDict) else dict.keys(item)
    return [*keys, *dict.values(item)]


def memory_of(item: Any) -> tuple[Any, ...]:
    """Return the type and the bytes of an array, or of any object that has a buffer."""
    if issubclass(type(item), np.ndarray):
        return array_type(item), np.ndarray.tobytes(item)
    with memoryview(item) as view:
        return view.format, view.shape, view.tobytes()


def array_type(array: Any) -> tuple[Any, ...]:
    """Return the shape and the dtype of an array."""
    plain = array if type(array) is np.ndarray else np.ndarray.view(array, np.ndarray)
    return plain.shape, plain.dtype.str, plain.dtype.names


def attempt(read: Callable[[Any], Any], owner: Any) -> Any:
    """Return `read(owner)`, or `MISSING` if the slot, cell, item or property has no value."""
    try:
        return read(owner)
    except (AttributeError, LookupError, ValueError, RuntimeError):
        return MISSING


class Difference(NamedTuple):
    """A value that is not the expected one. `name` is the variable or attribute that led to it."""

    name: str
    old: Any
    new: Any


@dataclass(slots=True, eq=False)
class Condition:
    """A condition on the object `owner`."""

    name: str
    owner: Any
    expected: Any

    def differences(self) -> Iterator[Difference]:
        raise NotImplementedError

    def holds(self) -> bool:
        return next(self.differences(), None) is None


@dataclass(slots=True, eq=False)
class SameValue(Condition):
    """`read(owner)` gives the expected value."""

    read: Callable[[Any], Any]

    def differences(self) -> Iterator[Difference]:
        if not is_same(now := attempt(self.read, self.owner), self.expected):
            yield Difference(self.name, self.expected, now)

    def holds(self) -> bool:
        return is_same(attempt(self.read, self.owner), self.expected)


@dataclass(slots=True, eq=False)
class SameObject(SameValue):
    """A `SameValue` whose `read` returns a stored object, so that `is` usually settles it."""


@dataclass(slots=True, eq=False)
class SameMemory(SameValue):
    """A `SameValue` whose `read` is `memory_of`. It compares an array without copying it."""

    def holds(self) -> bool:
        array = self.owner
        if type(array) is not np.ndarray or not array.flags.c_contiguous or array.dtype.hasobject:
            return SameValue.holds(self)
        kind, data = self.expected
        return array_type(array) == kind and data.startswith(array.reshape(-1).view(np.uint8).data)


@dataclass(slots=True, eq=False)
class SameInstance(Condition):
    """An object has the expected class and `__dict__`, as a pair."""

    def differences(self) -> Iterator[Difference]:
        if not is_same((type(self.owner), instance_dict(self.owner)), self.expected):
            yield Difference(f"{self.name}.__class__", MISSING, type(self.owner))


@dataclass(slots=True, eq=False)
class SameItems(Condition):
    """A container has the expected `items_in_order`, apart from those at the `free` positions."""

    free: Sequence[int] = ()

    def differences(self) -> Iterator[Difference]:
        now = items_in_order(self.owner)
        if len(now) != len(self.expected):
            yield Difference(self.name, MISSING, self.owner)
        elif not self._are_identical(now):
            pairs = zip(self.expected, now)
            yield from (Difference(self.name, a, b) for a, b in pairs if not is_same(a, b))

    def holds(self) -> bool:
        owner = self.owner
        now = [*owner, *owner.values()] if type(owner) is dict else items_in_order(owner)
        is_intact = len(now) == len(self.expected) and self._are_identical(now)
        return is_intact or Condition.holds(self)

    def _are_identical(self, now: list[Any]) -> bool:
        for i in self.free:
            now[i] = self.expected[i]
        return all(map(is_, now, self.expected))


@dataclass(slots=True, eq=False)
class SameEntries(Condition):
    """A dict has the expected values under some keys, and has gained no key that code reads."""

    names: Set[Any] = frozenset()  # the keys that code reads, whether or not the dict has them
    known: Set[Any] = frozenset()  # those of them that it had
    # Whether code would read this key's new value.
    matters: Callable[[Any, Any], bool] = lambda key, value: True

    def differences(self) -> Iterator[Difference]:
        table = self.owner
        for key, old in self.expected.items():
            if not is_same(new := dict.get(table, key, MISSING), old):
                yield Difference(str(key), old, new)
        for key in (dict.keys(table) & self.names).difference(self.known):
            if self.matters(key, new := dict.get(table, key)):
                yield Difference(str(key), MISSING, new)

    def holds(self) -> bool:
        table = self.owner
        for key, old in self.expected.items():
            if (new := dict.get(table, key, MISSING)) is not old and not is_same(new, old):
                return False
        return dict.keys(table) & self.names == self.known or Condition.holds(self)
